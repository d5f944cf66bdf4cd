"""What draft heads cost while they do not draft, as a ratio to the time without speculation.

The engines take turns step by step, as in speculative.py. The heads are EAGLE-3's, with random weights, and are told
that no draft pays. Each answer is long enough that the time includes their catching up.
"""

import argparse
import json
import tempfile
from pathlib import Path

import torch
from harness import SMOLLM2, machine
from safetensors.torch import save_file
from speculative import TRAINING, race

from tune.engine import LLM, SamplingParams
from tune.engine.config.model import ModelConfig
from tune.engine.core.draft_lengths import DraftLengths, StepTimes
from tune.engine.models.loading import hub
from tune.tuner.distil.layer_config import layer_config

DRAFT_VOCABULARY = 1024
NEVER_PAYS = StepTimes([1], [1.0])  # as if a step of one token were already bound by arithmetic


def write_heads(model: str, folder: Path) -> None:
    settings = ModelConfig(name=model)
    path = hub.locate(settings)
    config = layer_config(hub.read_config(settings, path), hub.model_spec(settings, path))
    size = config["hidden_size"]
    inner = config["intermediate_size"]
    head_size = config.get("head_dim") or size // config["num_attention_heads"]
    queries = config["num_attention_heads"] * head_size
    keys = config["num_key_value_heads"] * head_size
    layer = {
        "self_attn.q_proj": (queries, 2 * size),
        "self_attn.k_proj": (keys, 2 * size),
        "self_attn.v_proj": (keys, 2 * size),
        "self_attn.o_proj": (size, queries),
        "mlp.gate_proj": (inner, size),
        "mlp.up_proj": (inner, size),
        "mlp.down_proj": (size, inner),
    }
    layer |= dict.fromkeys(("input_layernorm", "hidden_norm", "post_attention_layernorm"), (size,))
    shapes = {f"midlayer.{name}": shape for name, shape in layer.items()}
    shapes |= {"fc": (size, 3 * size), "norm": (size,), "lm_head": (DRAFT_VOCABULARY, size)}
    tensors = {f"{name}.weight": torch.randn(shape) / size for name, shape in shapes.items()}
    save_file(tensors | {"d2t": torch.zeros(DRAFT_VOCABULARY, dtype=torch.long)}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config | {"draft_vocab_size": DRAFT_VOCABULARY}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOLLM2)
    parser.add_argument("--streams", type=int, nargs="+", default=[1, 8, 32])
    parser.add_argument("--tokens", type=int, default=600, help="of each answer")
    given = parser.parse_args()

    torch.set_num_threads(1)  # as in a server
    knobs = {"cache_memory": "1GiB", "max_model_len": 2048, "prefix_caching": False}
    with tempfile.TemporaryDirectory() as folder:
        write_heads(given.model, Path(folder))
        heads = {"method": "eagle", "model": folder, "adaptive": False}
        engines = {"plain": LLM(given.model, **knobs), "idle": LLM(given.model, speculative_config=heads, **knobs)}
    engines["idle"].core._speculation._lengths = DraftLengths(NEVER_PAYS)
    print(f"{given.model} on {machine()}, {engines['plain'].info.backend}")
    params = SamplingParams(temperature=0, max_tokens=given.tokens, ignore_eos=True)
    for streams in given.streams:
        plain, idle = race(engines, [TRAINING[:streams]], params).values()
        assert idle.tokens == plain.tokens and not engines["idle"].core.scheduler.num_drafts
        print(
            f"{streams} at once: {plain.count / plain.seconds:.1f} tokens/s without heads, and idle ones take "
            f"{idle.seconds / plain.seconds:.3f}× the time",
            flush=True,
        )


if __name__ == "__main__":
    main()
