"""Starts engines on a pretend GPU, for which Triton builds real machine code, and prints what it built as JSON.

    PYTHONPATH=tests python -m support.compile_kernels 90

It is a process of its own, since Triton either interprets or compiles.
"""

import dataclasses
import hashlib
import json
import random
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import torch
import triton
import yaml
from torch.utils._pytree import tree_leaves
from triton.backends.compiler import GPUTarget
from triton.runtime.cache import get_cache_manager

from support.pretend_gpu import PretendGpu
from tune.engine.config.schema import EngineConfig
from tune.engine.launch.builder import build_core
from tune.engine.protocol import LogitsRules, NewRequest, Sampling
from tune.engine.runtime.child_main import reduce_gc_pauses
from tune.kernels.gpu import selfcheck
from tune.kernels.gpu.backend import TritonBackend
from tune.kernels.gpu.cuda import Cuda
from tune.kernels.gpu.selfcheck_parts import SAMPLE_PARTS

LLAMA8B = yaml.safe_load((Path(__file__).parents[2] / "recipes/llama8b.yaml").read_text())["model"]["config"]
SMALL = {"vocab_size": 50257, "hidden_size": 576, "intermediate_size": 1000, "bos_token_id": 0, "eos_token_id": 0}
BOTH_KINDS = ["sliding_attention", "full_attention"]
LONGROPE = {"rope_scaling": {"rope_type": "longrope", "short_factor": [1] * 48, "long_factor": [2] * 48}}
WITH_PRODUCTS = ("_attend", "_attend_to_latents", "_matmul", "_grouped", "_multiply_heads")
GRID_LIMITS = (2**31 - 1, 65535, 65535)


def small(heads, kv_heads, head_size, **more):
    return SMALL | {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "head_dim": head_size} | more


# Changes to the model, and knobs. Attention's tiles depend on the type and on the head size's power of two.
CASES = {
    "llama8b": ({}, {}),
    "drafts": ({}, {"speculative_config": {"method": "ngram", "adaptive": False}}),
    "int8": ({}, {"quantization": "int8"}),
    "deterministic": ({}, {"deterministic": True}),
    "32": (small(4, 4, 32, attention_bias=True), {"dtype": "float16", "block_size": 1024, "quantization": "int8"}),
    "64": (small(9, 3, 64), {"enforce_eager": True}),
    "80": (small(8, 1, 80), {"dtype": "float16", "block_size": 48}),
    "96": (small(8, 8, 96), {"block_size": 32, "kv_cache_dtype": "int8"}),
    "256": (small(4, 2, 256), {}),
    "float32, 64": (small(9, 3, 64), {"dtype": "float32", "deterministic": True}),
    "float32, 128": (small(4, 2, 128), {"dtype": "float32", "quantization": "int8"}),
    "float32, 256": (small(4, 2, 256), {"dtype": "float32"}),
    "gemma with adapters": (small(4, 2, 256, model_type="gemma2", sliding_window=512), {"max_loras": 2}),
    "gemma 3": (small(4, 1, 256, model_type="gemma3_text", sliding_window=512, layer_types=BOTH_KINDS), {}),
    "qwen 2.5": (small(28, 4, 128, model_type="qwen2"), {"kv_cache_dtype": "fp8"}),
    "phi 3": (small(8, 8, 96, model_type="phi3", sliding_window=2047, **LONGROPE), {}),
    "experts": (small(4, 2, 128, model_type="qwen3_moe", num_experts=128), {}),
    "int8 experts": (small(4, 2, 128, model_type="mixtral"), {"quantization": "int8", "deterministic": True}),
    "fp8": (small(9, 3, 64), {"quantization": "fp8"}),
    "int4 experts": (small(4, 2, 128, model_type="mixtral"), {"quantization": "int4"}),
    "encoder": (small(9, 9, 64, model_type="bert", hidden_act="gelu", max_position_embeddings=2048), {}),
}
# Whole configs, and knobs. What a config leaves out has its family's default, which is a real model's size.
MIXED = {"layer_types": ["linear_attention", "full_attention"]}
GEMMA_4_EXPERTS = {"enable_moe_block": True, "num_experts": 16, "top_k_experts": 8, "moe_intermediate_size": 704}
GEMMA_4_LAYERS = {"num_hidden_layers": 4, "layer_types": 2 * BOTH_KINDS, "num_kv_shared_layers": 2}
FAMILY_CASES = {
    "qwen 3.5": (
        {"model_type": "qwen3_5_moe_text", "num_experts": 16} | MIXED,
        {"speculative_config": {"method": "ngram", "adaptive": False}},
    ),
    "gemma 4": (
        {"model_type": "gemma4_text", "num_attention_heads": 16, "num_key_value_heads": 2, "attention_k_eq_v": True}
        | GEMMA_4_LAYERS
        | GEMMA_4_EXPERTS,
        {},
    ),
    "gpt-oss": ({"model_type": "gpt_oss", "num_local_experts": 16}, {"quantization": "int4"}),
    "deepseek": ({"model_type": "deepseek_v3", "n_routed_experts": 32, "first_k_dense_replace": 1}, {}),
    "nemotron": (
        {"model_type": "nemotron_h", "num_hidden_layers": 3, "hybrid_override_pattern": "ME*"},
        {"deterministic": True},
    ),
    "jamba": ({"model_type": "jamba", "attn_layer_offset": 1, "num_experts": 1}, {"enforce_eager": True}),
}
# The ops of those families, without an engine, at the sizes of more models and in float32.
OP_CASES = {"parts": torch.bfloat16, "float32, parts": torch.float32}
GEMMA_4 = selfcheck.Sizes(2816, heads=16, kv_heads=2, head_size=512, block_size=16, vocab_size=262144)
GPT_OSS = selfcheck.Sizes(2880, heads=64, kv_heads=8, head_size=64, block_size=16, vocab_size=201088, beyond_llama=True)


def dump(what, cubin):
    """Disassembling takes as long as compiling, so it shares Triton's cache."""
    cache, tools = get_cache_manager(hashlib.sha256(cubin).hexdigest()), Path(triton.knobs.nvidia.cuobjdump.path).parent
    if not (file := cache.get_file(what)):
        command = [tools / "cuobjdump", f"--dump-{what}", cache.put(cubin, "kernel.cubin")]
        file = cache.put(subprocess.run(command, env={"PATH": tools}, capture_output=True, check=True).stdout, what)
    return Path(file).read_text()


def early_overwrites(sass):
    """Counts the writes, in a loop, to registers that an asynchronous matrix instruction may still be reading."""
    code, count = [(int(at, 16), text) for at, text in re.findall(r"/\*([0-9a-f]{4,})\*/\s+(.*?);", sass)], 0
    assert code
    for end, text in code:
        jump = re.search(r"BRA.* 0x([0-9a-f]+)", text)
        if not jump:
            continue
        start = int(jump[1], 16)
        groups = [set()]  # of registers; the last group is still open
        for line in [line for at, line in code if start <= at < end] * 2:
            if "HGMMA" in line:
                if operand := re.search(r"HGMMA\S+ R\d+, R(\d+),", line):
                    groups[-1].update(range(int(operand[1]), int(operand[1]) + 4))
                groups += [set()] * ("gsb0" in line)
            elif wait := re.search(r"WARPGROUP.DEPBAR.LE gsb0, 0x(\w+)", line):
                del groups[: -1 - int(wait[1], 16)]
            elif written := re.match(r"(?:@\S+ )?\S+ R(\d+),", line):
                count += any(int(written[1]) in group for group in groups)
    return count


def stores_in_loops(sass):
    """Counts the stores to shared memory in loops that have a matrix instruction. Prefetches are not among them."""
    code = [(int(at, 16), text) for at, text in re.findall(r"/\*([0-9a-f]{4,})\*/\s+(.*?);", sass)]
    jumps = [(int(jump[1], 16), end) for end, text in code if (jump := re.search(r"BRA.* 0x([0-9a-f]+)", text))]
    loops = ["\n".join(text for at, text in code if start <= at < end) for start, end in jumps]
    return sum(len(re.findall(r"\bSTS\b", loop)) for loop in loops if re.search(r"MMA\.\d", loop))


class Driver:
    """As much of Triton's driver as a launch needs. A launch only checks its operands."""

    def __init__(self, capability):
        self.launched = {}
        self.utils = SimpleNamespace(
            get_device_properties=lambda _: {"max_shared_mem": 1 << 30}, load_binary=self._load
        )
        self.get_current_target = lambda: GPUTarget("cuda", capability, 32)
        self.get_current_device = self.get_current_stream = lambda *_: 0

    def _load(self, name, cubin, shared_bytes, device):
        usage = dict(re.findall(r"(\w+):(\d+)", dump("resource-usage", cubin)))
        # An A100's matrix instructions are synchronous, so only an H100's code is read.
        is_read = name in WITH_PRODUCTS and self.get_current_target().arch == 90
        sass = dump("sass", cubin) if is_read else ""
        facts = {"name": name, "shared_bytes": shared_bytes, "registers": int(usage["REG"])}
        facts |= {"races": early_overwrites(sass) if is_read else 0, "stores_in_loops": stores_in_loops(sass)}
        facts |= {"multiplies_fp8": bool(re.search(r"QGMMA\S+F32.E4M3.E4M3", sass))}
        return 1, facts | {"spilled_bytes": int(usage["STACK"])}, int(usage["REG"]), 0, 1024

    def launcher_cls(self, source, metadata):
        constants = {source.fn.arg_names[at[0]]: value for at, value in source.constants.items()}

        def launch(x, y, z, stream, facts, *operands):
            assert all(1 <= size <= most for size, most in zip((x, y, z), GRID_LIMITS, strict=True))
            assert all(each.is_meta for each in tree_leaves(operands) if isinstance(each, torch.Tensor)), (
                "one is on the host"
            )
            assert facts["registers"] * 32 * metadata.num_warps <= 65536
            self.launched[metadata.hash] = facts | {"constants": constants}

        return launch


def serve(core):
    draw = random.Random(0)
    for index in range(300):
        scored = draw.choice([None] * 20 + [0, 5])
        sampling = Sampling(temperature=draw.choice([0, 1.0]), logprobs=scored, prompt_logprobs=scored)
        rules = draw.choice([None, None, LogitsRules(allowed_token_ids=[1]), LogitsRules(logit_bias={5: 1.0})])
        prompt = draw.choices(range(1000), k=draw.choice([1, 3, 16, 33] * 10 + [1500]))
        if not core.info.generates or not index % 50:
            core.handle(NewRequest(str(index), prompt, 0, embeds=True))
        else:
            core.handle(NewRequest(str(index), prompt, draw.choice([1, 4, 12]), sampling, rules=rules))
        if index < 20:
            core.step()
    while core.has_work:
        core.step()


def run_case(driver, capability, model, knobs):
    knobs = {"load_format": "dummy", "max_num_seqs": 256, "max_num_batched_tokens": 2048} | knobs
    config = EngineConfig.of("none", knobs | {"config": model})
    with PretendGpu("meta", capability=divmod(capability, 10)).plugged_in() as gpu:
        driver.launched = {}
        core = build_core(config, None, lambda _: None)
        at_start, driver.launched = driver.launched, {}
        gpu.waits.clear()
        serve(core)
    late = [facts["name"] for key, facts in driver.launched.items() if key not in at_start]
    return {"kernels": list(at_start.values()), "late": late, "waits": sorted(set(gpu.waits))}


def run_ops(driver, capability, dtype):
    with PretendGpu("meta", capability=divmod(capability, 10)).plugged_in():
        driver.launched = {}
        device = Cuda(0)
        ops = TritonBackend(dtype, device, device.programs_at_once)
        for part in SAMPLE_PARTS.values():
            selfcheck.part_errors(ops, GPT_OSS, part)
        for quantization in (None, "int8", "fp8"):
            selfcheck.attention_errors(ops, dataclasses.replace(GEMMA_4, cache_quantization=quantization))
        selfcheck.errors(ops, GPT_OSS)
    return {"kernels": list(driver.launched.values())}


def run(driver, capability, name):
    if name in OP_CASES:
        return run_ops(driver, capability, OP_CASES[name])
    if name in FAMILY_CASES:
        model, knobs = FAMILY_CASES[name]
        shared = {"num_hidden_layers": 2, "max_position_embeddings": 4096, "dtype": "bfloat16"}
        return run_case(driver, capability, shared | model, knobs)
    changes, knobs = CASES[name]
    return run_case(driver, capability, LLAMA8B | {"num_hidden_layers": 2} | changes, knobs)


if __name__ == "__main__":
    reduce_gc_pauses()
    capability = int(sys.argv[1])
    triton.runtime.driver.set_active(driver := Driver(capability))
    built = {name: run(driver, capability, name) for name in sys.argv[2:] or CASES | FAMILY_CASES | OP_CASES}
    json.dump(built, sys.stdout, default=dataclasses.asdict)
