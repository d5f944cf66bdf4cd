"""Speculation changes no greedy or seeded token, nor where an answer ends."""

import itertools

import pytest

from support.drafts import settings, watch_drafts
from support.families import save_family
from support.marks import slow
from support.mixed import results
from support.pretend_gpu import PretendGpu
from tune.engine import LLM, ConfigError, SamplingParams, StructuredOutputsParams
from tune.engine.core.draft_lengths import DraftOffer
from tune.engine.core.speculation import Proposer

CONDITIONS = {
    "plain": {},
    "chunked": {"max_num_batched_tokens": 23, "long_prefill_token_threshold": 9, "enforce_eager": True},
    "preempted": {"max_model_len": 144},
    "overlapped": {"async_scheduling": True, "max_num_seqs": 3, "prefix_caching": False},
}
METHODS = ["ngram", "draft", "eagle", "eagle3", "medusa"]
QUICK_CONDITIONS = {
    "ngram": "plain",
    "draft": "preempted",
    "eagle": "chunked",
    "eagle3": "preempted",
    "medusa": "overlapped",
}


@pytest.fixture(scope="module")
def without_drafts(drafts):
    return results(LLM(drafts / "target", cache_memory="16MiB", dtype="bfloat16"))


@pytest.mark.parametrize(
    ("method", "condition"),
    [case if case in QUICK_CONDITIONS.items() else slow(*case) for case in itertools.product(METHODS, CONDITIONS)],
)
def test_every_method_gives_the_same_answers(make_llm, drafts, without_drafts, method, condition):
    knobs = CONDITIONS[condition] | settings(drafts, method) | {"dtype": "bfloat16"}
    llm = make_llm(drafts / "target", **knobs)
    if condition == "preempted":
        llm = make_llm(drafts / "target", cache_memory=9 * llm.info.cache_bytes // llm.info.num_blocks, **knobs)
    assert results(llm) == results(llm) == without_drafts  # the second time with cache hits
    load = llm.core.scheduler.load
    assert 20 < load.accepted_tokens < load.draft_tokens and (load.preemptions > 0) == (condition == "preempted")
    if method == "draft":
        assert llm.core._speculation.proposer.pool.num_used == 0


@pytest.mark.parametrize("method", ["ngram", "draft", "medusa"])
def test_adaptive_draft_lengths_give_the_same_answers(make_llm, drafts, without_drafts, method):
    knobs = settings(drafts, method, adaptive=True) | {"dtype": "bfloat16", "async_scheduling": True, "max_num_seqs": 2}
    assert results(make_llm(drafts / "target", **knobs)) == without_drafts


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_5", "deepseek_v3", "gemma4, small", "gemma4, experts", "mamba2"])
def test_every_method_serves_every_kind_of_cache(make_llm, drafts, tmp_path, family):
    save_family(tmp_path, family)
    expected = results(make_llm(tmp_path))
    for method in METHODS:
        if family == "mamba2" and method not in ("ngram", "medusa"):
            with pytest.raises(ConfigError, match="needs a model with some attention layers"):
                make_llm(tmp_path, **settings(drafts, method))
            continue
        llm = make_llm(tmp_path, max_num_batched_tokens=50, **settings(drafts, method))
        assert results(llm) == results(llm) == expected, method
        assert llm.core.scheduler.num_accepted_tokens > 0, method


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("method", [slow("draft"), "eagle3"])
def test_the_triton_kernels_draft_and_reject_as_the_native_ones(make_llm, drafts, method, monkeypatch):
    monkeypatch.setattr("tune.engine.worker.start.gpu_start.check_kernels", lambda *_: None)  # these two only save time
    monkeypatch.setattr("tune.engine.worker.start.startup.profile_run", lambda *_: None)
    knobs = settings(drafts, method, acceptance="rejection", num_speculative_tokens=2) | {"max_num_batched_tokens": 4}
    knobs["dtype"] = "float32"  # which a GPU does not take by itself
    request = ([[5, 6]], SamplingParams(temperature=4, top_p=0.9, seed=1, max_tokens=6))
    native = make_llm(drafts / "target", **knobs)
    expected_drafts, expected = watch_drafts(native), results(native, *request)
    with PretendGpu().plugged_in():
        llm = make_llm(drafts / "target", **knobs)
        assert (watch_drafts(llm), results(llm, *request)) == (expected_drafts, expected)
    assert llm.core.scheduler.num_accepted_tokens > 0


class Oracle(Proposer):
    """A proposer that drafts a given answer, and goes on past its end."""

    def __init__(self, tokens):
        self.tokens = tokens

    def offer(self, request):
        return DraftOffer(100)

    def propose(self, wanted):
        return [self.tokens[len(request.tokens) :][:count] for request, _, count in wanted]


def with_drafts(make_llm, tokens):
    llm = make_llm(speculative_config={"method": "ngram", "num_speculative_tokens": 8, "adaptive": False})
    llm.core._speculation.proposer = Oracle(tokens)
    return llm


@pytest.mark.parametrize("ending", ["stop string", "stop token", "max_tokens"])
def test_text_logprobs_and_tokens_end_inside_accepted_drafts(make_llm, ending):
    plain = make_llm()
    endless = SamplingParams(seed=3, max_tokens=20, logprobs=1, allowed_token_ids=list(range(66, 92)))
    whole = plain.generate([5], endless, use_tqdm=False)[0].outputs[0]
    at = next(i for i in range(3, 7) if whole.token_ids[i] not in whole.token_ids[:i])
    limits = {"stop string": {"stop": [whole.text[at]]}, "stop token": {"stop_token_ids": [whole.token_ids[at]]}}
    params = endless.changed(**limits.get(ending, {"max_tokens": at + 1}))
    llm = with_drafts(make_llm, [5, *whole.token_ids])
    (got,) = llm.generate([5], params, use_tqdm=False)[0].outputs
    assert [got] == plain.generate([5], params, use_tqdm=False)[0].outputs
    assert len(got.token_ids) == len(got.logprobs) == at + 1 and llm.core.scheduler.num_drafts == 1


@pytest.mark.parametrize(
    "rules",
    [
        {"frequency_penalty": 2, "allowed_token_ids": list(range(70, 76))},
        {"repetition_penalty": 5, "allowed_token_ids": list(range(70, 80))},
        {"min_tokens": 5, "logit_bias": {1: 100}},
        {"bad_words": ["aa", "bb"], "allowed_token_ids": [66, 67]},
        {"structured_outputs": StructuredOutputsParams(regex="[a-z][0-9][A-Z][a-z][0-9]")},
    ],
    ids=lambda rules: next(iter(rules)),
)
def test_each_position_sees_the_state_that_the_drafts_before_it_leave(make_llm, rules):
    params = SamplingParams(temperature=0, max_tokens=10, **rules)
    (expected,) = make_llm().generate([5], params, use_tqdm=False)[0].outputs
    llm = with_drafts(make_llm, [5, *expected.token_ids, *[9] * 9])
    assert llm.generate([5], params, use_tqdm=False)[0].outputs == [expected]
    assert llm.core.scheduler.num_drafts == 1 and len(expected.token_ids) >= 5
    # Drafts that fail, and that a grammar may forbid, leave no trace.
    llm = with_drafts(make_llm, [5, *(token + index % 2 for index, token in enumerate(expected.token_ids)), *[9] * 9])
    assert llm.generate([5], params, use_tqdm=False)[0].outputs == [expected]
