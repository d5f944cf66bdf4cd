"""A seeded or greedy request gives the same tokens, whatever else the engine does."""

import functools
import itertools

import pytest
import torch

from support.marks import slow, slow_except
from support.models import last_logits, random_prompt
from tune.engine import LLM, SamplingParams, StructuredOutputsParams
from tune.kernels.cpu import _native

SHARED = random_prompt(70, seed=99)
PROMPTS = [random_prompt(length, length) for length in (1, 15, 16, 33, 250, 530)] + [[*SHARED, 7], [*SHARED, 8, 9]]
PARAMS = [
    SamplingParams(max_tokens=40, ignore_eos=True, seed=index, **settings)
    for index, settings in enumerate([{"temperature": 0}, {}, {"top_k": 20, "top_p": 0.9}, {"temperature": 2}] * 2)
]
ORDER = [0, 1, 2, 3, 4, 6, 7, 5]  # the first seven fill a tight cache, and then outgrow it
RULES = [
    {"repetition_penalty": 1.3, "frequency_penalty": 0.5, "bad_words": ["e", "lo"]},
    {"structured_outputs": StructuredOutputsParams(regex="([a-f]{3}[0-9] ){20}"), "min_p": 0.01},
    {"n": 2, "logit_bias": {9: 5}, "min_tokens": 3},
    {"n": 2, "use_beam_search": True},
]
CONDITIONS = {
    "batched": {},
    "chunked": {"max_num_batched_tokens": 23, "long_prefill_token_threshold": 9},
    "cached": {"prefix_caching": True},
    "preempted": {"cache_memory": "tight"},
    "captured": {"enforce_eager": False},
    "overlapped": {"async_scheduling": True},
    "on two threads": {"threads": 2},
    "in larger blocks": {"block_size": 48},
    "all at once": {
        "max_num_batched_tokens": 50,
        "prefix_caching": True,
        "cache_memory": "tight",
        "enforce_eager": False,
        "threads": 2,
        "async_scheduling": True,
    },
}
PLAIN = {"max_num_batched_tokens": 1024, "prefix_caching": False, "enforce_eager": True, "threads": 1}
BEST = _native.runnable_levels()[0]
NUMERICS = [(level, "bfloat16", "none") for level in _native.runnable_levels()]
NUMERICS += [(BEST, "float32", "none"), (BEST, "float16", "none"), (BEST, "bfloat16", "int8")]
NUMERICS += [(BEST, "bfloat16", "int4"), (BEST, "bfloat16", "fp8")]


def has_tight_cache(condition):
    return CONDITIONS[condition].get("cache_memory") == "tight"


def knobs_for(condition, dtype):
    knobs = PLAIN | CONDITIONS[condition]
    if has_tight_cache(condition):
        knobs |= {"cache_memory": 576 * 2 * 2 * 32 * getattr(torch, dtype).itemsize, "max_model_len": 576}
    return knobs


def tokens(outputs):
    return [output.outputs[0].token_ids for output in outputs]


@functools.cache
def one_at_a_time(model, **numerics):
    llm = LLM(model, cache_memory="16MiB", max_num_seqs=1, **PLAIN, **numerics)
    return tokens(llm.generate(PROMPTS, PARAMS, use_tqdm=False)), last_logits(llm, PROMPTS[5])


def each_condition_in_each_numerics():
    """The quick cases are each condition in the first numerics, and all conditions at once in the others."""
    for numerics, condition in itertools.product(NUMERICS, CONDITIONS):
        is_quick = numerics == NUMERICS[0] or condition == "all at once"
        yield (*numerics, condition) if is_quick else slow(*numerics, condition)


@pytest.mark.parametrize(("isa", "dtype", "quantization", "condition"), list(each_condition_in_each_numerics()))
def test_tokens_and_logits_are_identical(make_llm, tiny, condition, isa, dtype, quantization):
    numerics = {"isa": isa, "dtype": dtype, "quantization": quantization}
    llm = make_llm(**knobs_for(condition, dtype), **numerics)
    expected_tokens, expected_logits = one_at_a_time(tiny, **numerics)
    for _ in range(2):
        outputs = llm.generate([PROMPTS[i] for i in ORDER], [PARAMS[i] for i in ORDER], use_tqdm=False)
        assert tokens(outputs) == [expected_tokens[i] for i in ORDER]
    assert torch.equal(last_logits(llm, PROMPTS[5]), expected_logits)
    assert (llm.core.scheduler.num_preemptions > 0) == has_tight_cache(condition)
    if condition == "cached":
        assert outputs[-1].num_cached_tokens == 528


def results_with_rules(llm):
    params = [PARAMS[i].changed(logprobs=2, prompt_logprobs=1, **RULES[i % 4]) for i in ORDER]
    outputs = llm.generate([PROMPTS[i] for i in ORDER], params, use_tqdm=False)
    return [(output.outputs, output.prompt_logprobs) for output in outputs]


@pytest.fixture(scope="module")
def expected_with_rules(tiny):
    return results_with_rules(LLM(tiny, cache_memory="16MiB", max_num_seqs=1, **PLAIN))


@pytest.mark.parametrize("condition", slow_except(CONDITIONS, quick=["all at once"]))
def test_rules_and_logprobs_are_identical_too(make_llm, expected_with_rules, condition):
    llm = make_llm(**knobs_for(condition, "float32"))
    assert results_with_rules(llm) == results_with_rules(llm) == expected_with_rules
    assert (llm.core.scheduler.num_preemptions > 0) == has_tight_cache(condition)


def test_other_seeds_and_missing_seeds_give_other_tokens(make_llm):
    params = [SamplingParams(seed=seed, max_tokens=30, ignore_eos=True) for seed in (1, 2, None, None)]
    assert len(set(map(tuple, tokens(make_llm().generate([[5]] * 4, params, use_tqdm=False))))) == 4


def test_the_reference_backend_gives_the_native_tokens_in_float32(make_llm, tiny):
    outputs = make_llm(backend="reference", max_num_batched_tokens=100).generate(PROMPTS, PARAMS, use_tqdm=False)
    assert tokens(outputs) == one_at_a_time(tiny, isa=BEST, dtype="float32", quantization="none")[0]
