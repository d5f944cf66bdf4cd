"""An int8 or fp8 KV cache holds more tokens, and with it no other feature changes an answer."""

import asyncio
import functools
import gc
import json

import pytest

from support.commands import tune
from support.drafts import settings
from support.marks import slow, slow_except
from support.mixed import PARAMS, PROMPTS, results
from support.models import last_logits, random_prompt
from tune.engine import LLM, AsyncLLM, SamplingParams

pytestmark = pytest.mark.filterwarnings("ignore:.* workers with", "ignore::RuntimeWarning")
KINDS = ["int8", "fp8"]
FOLDER = {"offload": "shared_storage", "kv_store": {"path": "kv"}}
PLAIN = {"max_num_seqs": 1, "prefix_caching": False, "enforce_eager": True, "threads": 1, "cache_memory": "16MiB"}
PROMPT = random_prompt(100, 5)
# Of the target in `drafts`: 16 tokens, a key and a value, 2 KV heads, 6 layers, and 16 codes with a float32 scale.
BLOCK_BYTES = 16 * 2 * 2 * 6 * (16 + 4)


@pytest.fixture(autouse=True)
def _engines_end_with_their_test():
    yield
    gc.collect()


@functools.cache
def one_at_a_time(model, kind, tensor=1):
    return results(LLM(model, kv_cache_dtype=kind, tensor=tensor, **PLAIN))


def ask(llm, prompt=PROMPT):
    params = SamplingParams(temperature=0, max_tokens=4, logprobs=1, ignore_eos=True)
    (output,) = llm.generate(prompt, params, use_tqdm=False)
    return output.num_cached_tokens, output.outputs


@pytest.mark.parametrize(("kind", "most_error"), [("int8", 0.05), ("fp8", 0.25)])
def test_logits_are_the_reference_backends_and_near_those_of_a_wide_cache(make_llm, kind, most_error):
    def error(got, expected):
        return (got - expected).norm() / expected.norm()

    got = last_logits(make_llm(kv_cache_dtype=kind, isa="portable"), PROMPT)
    rounding_error = error(got, last_logits(make_llm(), PROMPT))
    assert 1e-3 < rounding_error < most_error
    assert error(got, last_logits(make_llm(kv_cache_dtype=kind, backend="reference"), PROMPT)) < rounding_error / 10


@pytest.mark.parametrize(
    ("kind", "method"),
    [("int8", "draft"), ("fp8", "eagle3"), slow("fp8", "draft"), slow("int8", "eagle"), slow("int8", "ngram")],
)
def test_a_crowd_with_chunks_hits_preemption_and_drafts_changes_no_answer(make_llm, drafts, kind, method):
    knobs = {"kv_cache_dtype": kind, "max_num_batched_tokens": 23, "max_model_len": 144} | settings(drafts, method)
    roomy = make_llm(drafts / "target", **knobs).info
    llm = make_llm(drafts / "target", cache_memory=9 * roomy.cache_bytes // roomy.num_blocks, **knobs)
    assert results(llm) == one_at_a_time(drafts / "target", kind)
    assert llm.core.load.preemptions and llm.core.load.accepted_tokens
    (_, computed), (num_cached, found) = ask(llm), ask(llm)
    assert num_cached >= 80 and found == computed


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.usefixtures("forked_engines")
def test_nor_does_a_crowd_with_tensor_parallelism(tiny, kind):
    """Ranks sum in another order than one worker, which can tip a number to the next code."""
    llm = LLM(tiny, kv_cache_dtype=kind, tensor=2, cache_memory="16MiB", max_num_batched_tokens=23)
    assert results(llm) == one_at_a_time(tiny, kind, tensor=2)
    (split,), (whole,) = (ask(each)[1] for each in (llm, LLM(tiny, kv_cache_dtype=kind, **PLAIN)))
    assert split.token_ids == whole.token_ids
    assert split.cumulative_logprob == pytest.approx(whole.cumulative_logprob, abs=0.05)


@pytest.mark.parametrize("backend", slow_except(["native", "reference", "triton"], quick=["native", "reference"]))
def test_the_second_tier_carries_the_scales_and_keeps_the_dtypes_apart(make_llm, backend, monkeypatch):
    monkeypatch.setattr("tune.engine.worker.start.gpu_start.check_kernels", lambda *_: None)  # to save time
    knobs = FOLDER | {"backend": backend, "enforce_eager": True, "max_num_batched_tokens": 32}
    prompt = PROMPT[:19]
    for kind in ["auto", *KINDS]:
        first = make_llm(kv_cache_dtype=kind, **knobs)
        assert ask(first, prompt)[0] == 0 and not first.core.load.corrupt
        second = make_llm(kv_cache_dtype=kind, **knobs)
        assert ask(second, prompt) == ask(first, prompt) and second.core.load.loaded_tokens == 16


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "method"), [("int8", "eagle3"), ("fp8", "draft")])
@pytest.mark.usefixtures("forked_engines")
def test_disaggregation_carries_the_scales(drafts, kind, method):
    async def last(prompt, params):
        output = [each async for each in engine.generate(prompt, params)][-1]
        return output.outputs, output.prompt_logprobs

    async def answers():
        return await asyncio.gather(*map(last, PROMPTS, PARAMS))

    knobs = {"kv_cache_dtype": kind, "cache_memory": "16MiB", "threads": 1} | settings(drafts, method)
    with AsyncLLM(drafts / "target", disaggregation={"prefill": 1, "min_prompt_tokens": 1}, **knobs) as engine:
        assert asyncio.run(answers()) == one_at_a_time(drafts / "target", kind)
        totals = engine._frontend.cores.totals
        assert totals["loaded_tokens"] >= 96 and not totals["missing"]


@pytest.mark.parametrize("kind", slow_except(KINDS, quick=["int8"]))
def test_the_cache_holds_the_tokens_that_its_bytes_allow_and_the_plan_agrees(make_llm, drafts, kind):
    blocks = (16 << 20) // BLOCK_BYTES
    llm = make_llm(drafts / "target", kv_cache_dtype=kind)
    assert llm.info.cache_tokens == 16 * blocks
    tensors = llm.core._executor._runner.kv_cache.tensors
    assert sum(each.nbytes for each in tensors) == (blocks + 1) * BLOCK_BYTES  # one more is for padding
    plan = json.loads(tune("plan", drafts / "target", f"cache.dtype={kind}", "cache.memory=16MiB", "--json").stdout)
    assert plan["cache_tokens"] == 16 * blocks
