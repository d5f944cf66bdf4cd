"""The speed of hybrids and newer mixtures at their real layer sizes, with random weights.

stream   one stream's reads of the weights, as a share of the memory's bandwidth, with as many layers as fit
prefill  a prompt against llama.cpp, on a checkpoint with one period of the model's layers
length   a Mamba-2's decode speed after a long prompt, as a ratio to that after a short one
"""

import bisect
import gc
import json
import random
import statistics
import time
from pathlib import Path
from typing import Any

import peers
import roofline
import tokenizers
import torch
import transformers
from families import runner
from harness import SMOLLM2, Job, compare, fastest, run_parts
from safetensors.torch import save_file

from tune.engine import LLM
from tune.engine.config.schema import EngineConfig
from tune.engine.models import families
from tune.engine.models.footprint import Footprint
from tune.engine.models.spec.shard import Shard
from tune.engine.protocol import NewRequest, Sampling
from tune.kernels import host
from tune.tuner.recipe import files

# By recipe: the layers after which its kinds of layer repeat.
PERIODS = {"qwen3.5-27b": 4, "qwen3.5-35b-a3b": 4, "gemma4-26b-a4b": 6, "gpt-oss-20b": 2}
SHARE_OF_MEMORY = 0.65  # for the weights
PROMPT = Job(requests=1, at_once=1, input_len=512, output_len=1)
SMALL_VOCAB = 49152  # SmolLM2's, whose tokenizer llama.cpp knows. A prompt hardly uses the head.
MAMBA_2_130M = {"model_type": "mamba2", "dtype": "bfloat16", "vocab_size": 50288, "hidden_size": 768}
MAMBA_2_130M |= {"num_hidden_layers": 24, "num_heads": 24, "n_groups": 1, "tie_word_embeddings": True}
ENGINE = {"cache_memory": "1GiB", "max_num_seqs": 4, "max_num_batched_tokens": 512}


def footprint_of(config: dict[str, Any]) -> Footprint:
    return Footprint(config=EngineConfig.of("none", {}), spec=families.read(config))


def with_layers(recipe: str, count: int | None = None) -> dict[str, Any]:
    """Returns a recipe's config with so many layers; by default, with as many whole periods as fit."""
    config = dict(files.load([recipe]).recipe.model.config)
    if count is None:
        counts = range(PERIODS[recipe], config["num_hidden_layers"] + 1, PERIODS[recipe])
        room = SHARE_OF_MEMORY * host.available_memory_bytes()
        fitting = bisect.bisect(counts, room, key=lambda each: footprint_of(with_layers(recipe, each)).weight_bytes)
        count = counts[max(fitting - 1, 0)]
    return config | {"num_hidden_layers": count}


def bytes_for_a_token(config: dict[str, Any]) -> float:
    """Counts the head and the layers' matrices, with only the chosen experts. It leaves out states and keys."""
    footprint = footprint_of(config)
    spec = footprint.spec
    moe = spec.layers[-1].moe
    bfloat16_bytes = roofline.bfloat16_bytes()
    total = 0.0
    for each in spec.matrices_on(Shard()):
        format = spec.quantization.format_of(f"{each.name}.weight") if spec.quantization else None
        share = moe.router.experts_per_token / moe.experts if moe and ".experts." in each.name else 1
        if each.name != "model.embed_tokens" or spec.tied:
            is_quantized = format and not each.is_precise
            total += share * each.weights * (format.bits_per_weight / 8 if is_quantized else bfloat16_bytes)
    return total


def started(llm: LLM, name: str, prompt_len: int) -> None:
    """Adds a request that samples without end, and runs until it has its first token."""
    prompt = random.choices(range(llm.info.vocab_size), k=prompt_len)
    request = llm.core.scheduler.add(
        NewRequest(name, prompt, llm.info.max_model_len - prompt_len, Sampling(temperature=1.0))
    )
    while not request.num_produced:
        llm.core.step()


def seconds_for_a_token(llm: LLM, steps: int) -> float:
    start = time.perf_counter()
    for _ in range(steps):
        llm.core.step()
    return (time.perf_counter() - start) / steps


def stream(rounds: int) -> None:
    for recipe in PERIODS:
        config = with_layers(recipe)
        llm = LLM("none", load_format="dummy", config=config, max_model_len=1024, **ENGINE)
        started(llm, "stream", 32)
        shares = []
        for _ in range(rounds):
            seconds = seconds_for_a_token(llm, 16)
            bandwidth = roofline.measure().bandwidth
            shares.append(bytes_for_a_token(config) / seconds / bandwidth)
        print(
            f"  {recipe}, {config['num_hidden_layers']} layers: {statistics.median(shares):.0%} "
            f"({min(shares):.0%} to {max(shares):.0%}) of {bandwidth / 1e9:.1f} GB/s; {1 / seconds:.1f} tokens/s",
            flush=True,
        )
        del llm
        gc.collect()


def prefill(rounds: int) -> None:
    for recipe, period in PERIODS.items():
        folder = peers.HOME / "random" / recipe
        if not (folder / "config.json").exists():
            save_checkpoint(with_layers(recipe, period) | {"vocab_size": SMALL_VOCAB}, folder)
        flags = ["--no-mtp"] if recipe.startswith("qwen") else []  # or its converter demands those layers
        peer = peers.Peers(peers.HOME, folder, host.usable_cores(), flags)
        _, theirs = fastest(peer.llama_cpp(["bf16"]), PROMPT)
        ours = runner(LLM(folder, max_model_len=1024, **ENGINE))
        ours(PROMPT)
        compare({"llama.cpp": theirs, "tune": ours}, {recipe: PROMPT}, rounds)
        del ours
        gc.collect()


def length(rounds: int) -> None:
    engines = {}
    for prompt_len in (100, 16_000):
        engines[prompt_len] = LLM("none", load_format="dummy", config=MAMBA_2_130M, **ENGINE)
        started(engines[prompt_len], "stream", prompt_len)
    ratios = [
        seconds_for_a_token(engines[100], 16) / seconds_for_a_token(engines[16_000], 16) for _ in range(4 * rounds)
    ]
    spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
    print(f"  at 16,000 tokens: {statistics.median(ratios):.2f}× ({spread}) the speed at 100")


def save_checkpoint(values: dict[str, Any], folder: Path) -> None:
    """Writes random weights under transformers' names. gpt-oss's experts get MXFP4, as the published ones have."""
    folder.mkdir(parents=True, exist_ok=True)
    values = values | {"eos_token_id": 1, "mtp_num_hidden_layers": 0, "vocab_size_per_layer_input": SMALL_VOCAB}
    config = transformers.AutoConfig.for_model(**values)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    noise = (0.02 * torch.randn(10_000_019)).bfloat16()  # a prime length, so that no two rows are alike
    tensors = {}
    for name, empty in model.state_dict().items():
        if name == "lm_head.weight" and config.tie_word_embeddings:
            continue
        if "quantization_config" in values and name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            experts, inputs, outputs = empty.shape
            groups = (experts, outputs, inputs // 32)
            tensors[f"{name}_blocks"] = torch.randint(256, (*groups, 16), dtype=torch.uint8)
            tensors[f"{name}_scales"] = torch.randint(119, 121, groups, dtype=torch.uint8)
            continue
        values_needed = empty.numel()
        repeated = noise.roll(random.randrange(len(noise))).repeat(-(-values_needed // len(noise)))
        is_gain = empty.dim() == 1 and name.endswith(("weight", "scale", "scalar"))
        tensors[name] = repeated[:values_needed].view(empty.shape) + is_gain
    save_file(tensors, folder / "model.safetensors")
    save_tokenizer(folder, is_gemma=config.model_type.startswith("gemma"))
    published = {"architectures": [type(model).__name__]} | values
    (folder / "config.json").write_text(json.dumps(json.loads(config.to_json_string()) | published))


def save_tokenizer(folder: Path, is_gemma: bool) -> None:
    """llama.cpp's converter wants a kind of tokenizer that it knows. Neither side uses it here."""
    if not is_gemma:
        transformers.AutoTokenizer.from_pretrained(SMOLLM2).save_pretrained(folder)
        return
    tokens = ["<pad>", "<eos>", "<bos>", "<unk>", "a", "b", "ab", "\n", *(f"<0x{byte:02X}>" for byte in range(256))]
    tokens += [f"t{index}" for index in range(SMALL_VOCAB - len(tokens))]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    inner = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [("a", "b")], byte_fallback=True))
    inner.decoder = tokenizers.decoders.Sequence([tokenizers.decoders.ByteFallback()])
    transformers.PreTrainedTokenizerFast(tokenizer_object=inner, bos_token="<bos>", eos_token="<eos>").save_pretrained(
        folder
    )


if __name__ == "__main__":
    run_parts(__doc__, [stream, prefill, length], default_rounds=5)
