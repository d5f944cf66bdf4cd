"""What windows, experts and adapters cost, how fast MiniLM embeds, and the memory that loading takes."""

import json
import random
import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path

import roofline
import torch
import transformers
from harness import QUICK_JOBS, SMOLLM2, Job, Runner, compare, run_parts, tune_over_http, with_spread
from loading import load

from tune.engine import LLM, SamplingParams
from tune.engine.models import families
from tune.engine.protocol import NewRequest, Sampling
from tune.kernels import host

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
# For small differences: a shared machine's speed drifts less between short turns.
SHORT_JOBS = {f"{count} at once": Job(count, count, 2, 8) for count in (1, 4, 32)} | {"prefill": Job(1, 1, 128, 1)}
# Four layers of Qwen3-30B-A3B, with a quarter of its experts and a small vocabulary.
MOE_CONFIG = {"model_type": "qwen3_moe", "dtype": "bfloat16", "vocab_size": 1000, "hidden_size": 2048, "head_dim": 128}
MOE_CONFIG |= {"num_hidden_layers": 4, "num_experts": 32, "num_experts_per_tok": 8, "moe_intermediate_size": 768}


def runner(llm: LLM, adapters: tuple[str | None, ...] = (None,)) -> Runner:
    """Returns a runner whose requests take the adapters in turn. None is the base model."""

    def run(job: Job) -> float:
        params = SamplingParams(temperature=0, max_tokens=job.output_len, ignore_eos=True)
        names = [adapters[i % len(adapters)] for i in range(job.requests)]
        prompts = job.prompts(llm.info.vocab_size)
        start = time.perf_counter()
        llm.generate(prompts, params, use_tqdm=False, lora_request=names)
        return time.perf_counter() - start

    return run


def dummy(config: Mapping[str, object]) -> Runner:
    return runner(LLM("none", load_format="dummy", config=config, cache_memory="512MiB", max_model_len=8192))


def adapters(rounds: int) -> None:
    import peft

    with tempfile.TemporaryDirectory() as folder:
        for name in "abcd":
            settings = peft.LoraConfig(r=16, target_modules="all-linear", init_lora_weights=False)
            model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM2)
            peft.get_peft_model(model, settings).save_pretrained(f"{folder}/{name}")
        llm = LLM(SMOLLM2, cache_memory="512MiB", adapters={name: f"{folder}/{name}" for name in "abcd"})
        plain = runner(LLM(SMOLLM2, cache_memory="512MiB"))
        runners = {"plain": plain, "unused": runner(llm), "four of rank 16": runner(llm, tuple("abcd"))}
        compare(runners, SHORT_JOBS, 3 * rounds)


def experts(rounds: int) -> None:
    dense = MOE_CONFIG | {"mlp_only_layers": [0, 1, 2, 3], "intermediate_size": 8 * 768}
    compare({"dense, as wide as the chosen": dummy(dense), "mixture": dummy(MOE_CONFIG)}, QUICK_JOBS, rounds)


def experts_roofline(rounds: int) -> None:
    """32 streams sample, so that they choose different experts, and together nearly all of them."""
    llm = LLM("none", load_format="dummy", config=MOE_CONFIG, cache_memory="512MiB", max_model_len=1024)
    spec = families.read(MOE_CONFIG)
    for index in range(32):
        prompt = random.choices(range(spec.vocab_size), k=8)
        llm.core.scheduler.add(NewRequest(str(index), prompt, 1000, Sampling(temperature=1.0, seed=index)))
    llm.core.step()
    head = spec.vocab_size * spec.hidden_size
    shares = []
    for _ in range(rounds):
        start = time.perf_counter()
        for _ in range(16):
            llm.core.step()
        seconds = (time.perf_counter() - start) / 16
        limits = roofline.measure()
        reading_s = (spec.layer_weights(32) + head) * roofline.bfloat16_bytes() / limits.bandwidth
        arithmetic_s = 2 * 32 * (spec.layer_weights(1) + head) / limits.float_peak
        shares.append(100 * max(reading_s, arithmetic_s) / seconds)
    print(f"  {with_spread(shares)}% of the roofline, which is {limits}")


def expert_parallel(rounds: int) -> None:
    common = [
        "none/none",
        "model.load_format=dummy",
        f"model.config={json.dumps(MOE_CONFIG)}",
        "model.max_model_len=1024",
    ]
    common += ["cache.memory=128MiB", "parallel.data=2"]
    with tune_over_http(*common) as whole, tune_over_http(*common, "parallel.expert=true") as shared:
        compare({"two whole replicas": whole, "with shared experts": shared}, QUICK_JOBS, rounds)


def windows(rounds: int) -> None:
    model = {"model_type": "mistral", "dtype": "bfloat16", "vocab_size": 1000, "hidden_size": 576}
    model |= {"intermediate_size": 1536, "num_hidden_layers": 4, "num_attention_heads": 9, "num_key_value_heads": 3}
    runners = {
        "full": dummy(model | {"sliding_window": None}),
        "a window of 512": dummy(model | {"sliding_window": 512}),
    }
    compare(runners, {"prefill of 8,000": Job(1, 1, 8000, 1)}, rounds)


def embeddings(rounds: int) -> None:
    from sentence_transformers import SentenceTransformer

    torch.set_num_threads(host.usable_cores())
    words = (Path(__file__).parents[1] / "README.md").read_text().split()
    peer = SentenceTransformer(MINILM, device="cpu")

    def timed(embed: Callable[[list[str]], object]) -> Runner:
        def run(job: Job) -> float:
            rng = random.Random(0)
            texts = [" ".join(rng.choices(words, k=rng.randint(5, 40))) for _ in range(job.requests)]
            start = time.perf_counter()
            for first in range(0, len(texts), job.at_once):
                embed(texts[first : first + job.at_once])
            return time.perf_counter() - start

        return run

    def ours(**knobs: str) -> Runner:
        llm = LLM(MINILM, cache_memory="64MiB", **knobs)
        return timed(lambda texts: llm.embed(texts, use_tqdm=False))

    runners = {"sentence-transformers": timed(peer.encode), "tune": ours(), "tune in int8": ours(quantization="int8")}
    print("  (a token here is a text)")
    compare(runners, {"one at a time": Job(64, 1, 1, 1), "256 at once": Job(256, 256, 1, 1)}, rounds)


def loading(_: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        config = transformers.AutoConfig.for_model(**MOE_CONFIG | {"num_hidden_layers": 2, "vocab_size": 32000})
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder, max_shard_size="200MB")
        files = list(Path(folder).glob("*.safetensors"))
        size_bytes = sum(each.stat().st_size for each in files)
        peak_bytes, _ = load(folder)
    growth = peak_bytes / size_bytes
    print(f"  a mixture of {size_bytes / 2**20:.0f} MiB in {len(files)} files: the peak grew by {growth:.2f}× that")


if __name__ == "__main__":
    run_parts(
        __doc__, [adapters, experts, experts_roofline, expert_parallel, windows, embeddings, loading], default_rounds=5
    )
