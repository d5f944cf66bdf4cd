"""Runs a tiny random model of each causal language model in transformers with `model.implementation: transformers`.

Each must give transformers' float32 logits in chunks, in a batch and from a cache hit, or else be refused. It exits
with 1 if any does neither.

    python benchmarks/fallback_sweep.py [MODEL_TYPE ...]
"""

import contextlib
import json
import random
import sys
import tempfile
import warnings
from collections import Counter
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from tune.engine import LLM, ConfigError, SamplingParams
from tune.engine.config.model import ModelConfig
from tune.engine.models import families
from tune.engine.models.loading import hub

TOLERANCE = 2e-3
VOCAB_SIZE = 300
MOST_PARAMETERS = 30_000_000
# Each size, with the names under which configs have it.
SIZES = {
    VOCAB_SIZE: "vocab_size vocab_size_per_layer_input",
    256: "max_position_embeddings n_positions",
    96: "hidden_size n_embd d_model word_embed_proj_dim embedding_size",
    48: "intermediate_size ffn_dim n_inner dff moe_intermediate_size shared_expert_intermediate_size "
    "shared_intermediate_size ffn_hidden_size expert_ffn_hidden_size dense_intermediate_size",
    24: "head_dim sliding_window qk_head_dim global_head_dim",
    16: "kv_lora_rank q_lora_rank qk_nope_head_dim v_head_dim hidden_size_per_layer_input",
    8: "qk_rope_head_dim rotary_dim num_experts num_local_experts n_routed_experts moe_num_experts",
    4: "num_hidden_layers n_layer n_layers num_layers num_attention_heads n_head n_heads attention_heads",
    2: "num_key_value_heads num_experts_per_tok moe_k moe_topk",
    1: "n_group topk_group first_k_dense_replace",
    0: "num_kv_shared_layers",
}
TINY = {name: size for size, names in SIZES.items() for name in names.split()}


def tiny_settings(config_class: Any) -> dict[str, Any]:
    """Returns small values for those sizes that a class of config has."""
    defaults = config_class().to_dict()
    settings: dict[str, Any] = {name: size for name, size in TINY.items() if name in defaults}
    if "kv_lora_rank" in settings:  # latent attention has a key for each head, and rotates only a part of it
        settings |= {"num_key_value_heads": 4, "head_dim": TINY["qk_rope_head_dim"]}
    settings |= {name: 0 for name in ("pad_token_id", "bos_token_id", "eos_token_id") if defaults.get(name)}
    if "ngpt_alpha_init" in defaults:  # its gains are divided by this, and would magnify rounding a thousandfold
        settings["initializer_range"] = 0.5
    if "is_decoder" in defaults:
        settings["is_decoder"] = True
    for name, part in config_class.sub_configs.items():
        if isinstance(defaults.get(name), dict):
            part_class = type(getattr(config_class(), name)) if part is transformers.AutoConfig else part
            settings[name] = tiny_settings(part_class) | {"model_type": part_class.model_type}
    return settings


def save_tiny(folder: Path, model_type: str, **changes: object) -> Any:
    """Saves a model whose weights are large enough that a wrong mask or position shows, and returns it."""
    config_class = transformers.CONFIG_MAPPING[model_type]
    settings = tiny_settings(config_class) | changes
    with torch.device("meta"):
        size = transformers.AutoModelForCausalLM.from_config(config_class(**settings)).num_parameters()
    if size > MOST_PARAMETERS:
        raise ValueError(f"it still has {size} parameters")
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(
        config_class(**settings), attn_implementation="eager", dtype=torch.float32
    )
    for parameter in model.eval().requires_grad_(False).parameters():
        parameter += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    return model


def worst_error(llm: LLM, model: Any) -> float:
    """Compares log-probabilities: of two prompts in one batch, and then of an answer after a cache hit."""
    generator = random.Random(0)
    prompts = [[generator.randrange(3, VOCAB_SIZE) for _ in range(length)] for length in (70, 21)]
    options: dict[str, Any] = {"temperature": 0, "max_tokens": 3, "ignore_eos": True, "logprobs": 5}
    outputs = llm.generate(prompts, SamplingParams(prompt_logprobs=5, **options), use_tqdm=False)
    outputs += llm.generate([[*prompts[0], 5, 6]], SamplingParams(**options), use_tqdm=False)
    if not outputs[-1].num_cached_tokens:
        raise AssertionError("the prompt was not found in the cache")
    errors = []
    for output in outputs:
        answer = output.outputs[0]
        token_ids = torch.tensor([output.prompt_token_ids + answer.token_ids[:-1]])
        expected = model(token_ids, use_cache=False).logits[0].log_softmax(1)
        found = [*(output.prompt_logprobs or [None])[1:], *answer.logprobs]
        for scores, row in zip(found, expected[-len(found) :], strict=True):
            errors += [abs(score.logprob - row[token]) for token, score in scores.items()]
    return float(torch.stack(errors).max())


def outcome_of(model_type: str, folder: Path) -> tuple[str, str]:
    """Returns what became of a type of model, and the details. Where no tiny one can be made, it has its own sizes."""
    model = None
    try:
        model = save_tiny(folder, model_type)
    except Exception as error:
        unbuilt = f"{type(error).__name__}: {error}"
        (folder / "config.json").write_text(json.dumps({"model_type": model_type}))
    try:
        spec = hub.model_spec(ModelConfig(name=model_type, implementation="transformers"), folder)
    except ConfigError as error:
        return "refused by its config", str(error).partition("transformers: ")[2]
    if model is None:
        return "not tried", unbuilt
    try:
        llm = LLM(folder, implementation="transformers", cache_memory="8MiB", max_num_batched_tokens=29, threads=1)
    except ConfigError as error:
        return "refused at the start", str(error)
    worst = worst_error(llm, model)
    is_right = worst < TOLERANCE and spec.parameters == model.num_parameters()
    return "matches" if is_right else "WRONG", f"{worst:.1e}"


def main() -> None:
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(1)
    counts: Counter[str] = Counter()
    for model_type in sys.argv[1:] or MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(sys.stderr):
            try:
                outcome, details = outcome_of(model_type, Path(folder))
            except Exception as error:
                outcome, details = "FAILED", f"{type(error).__name__}: {error}"
        if outcome == "matches" and model_type in families.FAMILIES:
            outcome = "matches, and is native"
        counts[outcome] += 1
        print(f"{model_type:26} {outcome:23} {' '.join(details.split()):.170}", flush=True)
    print(dict(counts))
    sys.exit(1 if counts["WRONG"] or counts["FAILED"] else 0)


if __name__ == "__main__":
    main()
