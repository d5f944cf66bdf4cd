"""A seeded or greedy request gives the same tokens, whatever else the engine does."""

import functools

import pytest
import torch

from support.models import last_logits, random_prompt
from tune.engine import LLM, SamplingParams, StructuredOutputsParams
from tune.kernels.cpu import _native

SHARED = random_prompt(70, seed=99)
PROMPTS = [random_prompt(length, length) for length in (1, 15, 16, 33, 250, 530)] + [[*SHARED, 7], [*SHARED, 8, 9]]
PARAMS = [
    SamplingParams(max_tokens=40, ignore_eos=True, seed=index, **settings)
    for index, settings in enumerate([{"temperature": 0}, {}, {"top_k": 20, "top_p": 0.9}, {"temperature": 2}] * 2)
]
CONDITIONS = {
    "in a crowd": {},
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


def tokens(outputs):
    return [output.outputs[0].token_ids for output in outputs]


@functools.cache
def alone(model, **numerics):
    llm = LLM(model, cache_memory="16MiB", max_num_seqs=1, **PLAIN, **numerics)
    return tokens(llm.generate(PROMPTS, PARAMS, use_tqdm=False)), last_logits(llm, PROMPTS[5])


@pytest.mark.parametrize("condition", CONDITIONS)
@pytest.mark.parametrize(("isa", "dtype", "quantization"), NUMERICS)
def test_tokens_and_logits_are_identical(make_llm, tiny, condition, isa, dtype, quantization):
    numerics, knobs = {"isa": isa, "dtype": dtype, "quantization": quantization}, PLAIN | CONDITIONS[condition]
    tight = knobs.get("cache_memory") == "tight"
    if tight:
        knobs |= {"cache_memory": 576 * 2 * 2 * 32 * getattr(torch, dtype).itemsize, "max_model_len": 576}
    llm = make_llm(**knobs, **numerics)
    expected_tokens, expected_logits = alone(tiny, **numerics)
    order = [0, 1, 2, 3, 4, 6, 7, 5]  # the first seven fill a tight cache, and then outgrow it
    for _ in range(2):
        outputs = llm.generate([PROMPTS[i] for i in order], [PARAMS[i] for i in order], use_tqdm=False)
        assert tokens(outputs) == [expected_tokens[i] for i in order]
    assert torch.equal(last_logits(llm, PROMPTS[5]), expected_logits)
    assert (llm.core.scheduler.num_preemptions > 0) == tight
    if condition == "cached":
        assert outputs[-1].num_cached_tokens == 528


@pytest.mark.parametrize("condition", CONDITIONS)
def test_rules_and_logprobs_are_identical_too(make_llm, condition):
    rules = [
        {"repetition_penalty": 1.3, "frequency_penalty": 0.5, "bad_words": ["e", "lo"]},
        {"structured_outputs": StructuredOutputsParams(regex="([a-f]{3}[0-9] ){20}"), "min_p": 0.01},
        {"n": 2, "logit_bias": {9: 5}, "min_tokens": 3},
        {"n": 2, "use_beam_search": True},
    ]
    each = [params.changed(logprobs=2, prompt_logprobs=1, **rules[i % 4]) for i, params in enumerate(PARAMS)]
    knobs = PLAIN | CONDITIONS[condition]
    if tight := knobs.get("cache_memory") == "tight":
        knobs |= {"cache_memory": 576 * 2 * 2 * 32 * 4, "max_model_len": 576}
    order, llm = [0, 1, 2, 3, 4, 6, 7, 5], make_llm(**knobs)

    def results(engine):
        outputs = engine.generate([PROMPTS[i] for i in order], [each[i] for i in order], use_tqdm=False)
        return [(output.outputs, output.prompt_logprobs) for output in outputs]

    assert results(llm) == results(llm) == results(make_llm(max_num_seqs=1, **PLAIN))
    assert (llm.core.scheduler.num_preemptions > 0) == tight


def test_other_seeds_and_missing_seeds_give_other_tokens(make_llm):
    params = [SamplingParams(seed=seed, max_tokens=30, ignore_eos=True) for seed in (1, 2, None, None)]
    assert len(set(map(tuple, tokens(make_llm().generate([[5]] * 4, params, use_tqdm=False))))) == 4


def test_the_reference_backend_gives_the_native_tokens_in_float32(make_llm, tiny):
    outputs = make_llm(backend="reference", max_num_batched_tokens=100).generate(PROMPTS, PARAMS, use_tqdm=False)
    assert tokens(outputs) == alone(tiny, isa=BEST, dtype="float32", quantization="none")[0]
