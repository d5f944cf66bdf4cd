"""Rejection sampling keeps the exact joint distribution of an answer's first tokens."""

from collections import Counter

import pytest
import torch
from scipy.stats import chisquare
from transformers import TopPLogitsWarper

from support.models import save_llama
from tune.engine.protocol import LogitsRules, NewRequest, Sampling
from tune.engine.worker import rejection

PROMPT, TOP_P, ANSWERS, FORBIDDEN = [2, 3, 4], 0.9, 6000, 5
SMALL = {"vocab_size": 8, "initializer_range": 0.08}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    root = tmp_path_factory.mktemp("rejection")
    save_llama(root / "draft", num_hidden_layers=1, **SMALL)
    return root, save_llama(root / "target", **SMALL)


@torch.no_grad()
def exact_joint(model, masked):
    """Returns the joint distribution of the first three tokens, by transformers."""
    joint = {(): 1.0}
    for _ in range(3):
        logits = model(torch.tensor([[*PROMPT, *start] for start in joint])).logits[:, -1]
        logits[:, FORBIDDEN] -= 1e9 * masked
        shares = TopPLogitsWarper(TOP_P)(None, logits).double().softmax(1).tolist()
        rows = zip(joint.items(), shares, strict=True)
        joint = {(*start, token): p * share for (start, p), row in rows for token, share in enumerate(row) if share}
    return joint


def run(make_llm, models, acceptance="rejection", masked=False):
    """Returns the p-value of many answers, and the share of drafts accepted. The first token has no draft."""
    settings = {"method": "draft", "model": str(models[0] / "draft"), "acceptance": acceptance, "adaptive": False}
    core, tokens = make_llm(models[0] / "target", speculative_config=settings).core, [[] for _ in range(ANSWERS)]
    rules = LogitsRules(banned_sequences=[[FORBIDDEN]]) if masked else None
    for seed in range(ANSWERS):
        core.handle(NewRequest(str(seed), PROMPT, 4, Sampling(temperature=1.0, top_p=TOP_P, seed=seed), rules=rules))
    while core.has_work:
        for new in core.step():
            tokens[int(new.request_id)] += new.token_ids
    joint, counts = exact_joint(models[1], masked), Counter(tuple(each[:3]) for each in tokens)
    common = [key for key, p in joint.items() if p * ANSWERS >= 5]
    observed, expected = [counts[key] for key in common], [joint[key] * ANSWERS for key in common]
    assert len(common) > 50
    p_value = chisquare([*observed, ANSWERS - sum(observed)], [*expected, ANSWERS - sum(expected)]).pvalue
    load = core.scheduler.load
    return p_value if counts.keys() <= joint.keys() else 0, load.accepted_tokens / load.draft_tokens


def test_the_distribution_is_exact_and_more_is_accepted_than_by_matching(make_llm, models):
    (p_value, accepted), (matching_p_value, matched) = run(make_llm, models), run(make_llm, models, "match")
    assert min(p_value, matching_p_value) > 0.001
    assert 0.2 < matched < accepted < 0.9


@pytest.mark.slow
def test_the_distribution_is_exact_where_the_drafter_knows_nothing_of_a_mask(make_llm, models):
    assert run(make_llm, models, masked=True)[0] > 0.001


@pytest.mark.parametrize(
    ("name", "broken"),
    [
        ("accepts", lambda p, q, uniform: uniform * q < 1.5 * p),
        ("accepts", lambda p, q, uniform: uniform < p),
        ("left_over", lambda p, q: p),
    ],
    ids=["too readily", "without q", "resampling from p"],
)
@pytest.mark.slow
def test_a_broken_rule_is_caught(make_llm, models, monkeypatch, name, broken):
    monkeypatch.setattr(rejection, name, broken)
    assert run(make_llm, models)[0] < 1e-6
