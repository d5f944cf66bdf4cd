"""The loss of a format, measured over HTTP."""

import math

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from support.commands import up
from tune.tuner.bench.target import connect
from tune.tuner.recipe import files
from tune.tuner.trial import loss
from tune.tuner.trial.loss import Loss, TokenScores
from tune.tuner.workload.sample import Sample


def test_a_servers_scores_are_those_of_transformers(tiny):
    passages = ["hello world, and hello again", "a second text"]
    with up(tiny, "cache.memory=16MiB", "model.dtype=float32") as server:
        target = connect(server.url, files.load([tiny]).recipe)
        scores = loss.score(target, passages, math.inf)
        assert loss.score(target, passages, 0).num_passages == 1
    model, tokenizer = AutoModelForCausalLM.from_pretrained(tiny).float(), AutoTokenizer.from_pretrained(tiny)
    logprobs, top_token_ids = [], []
    for passage in passages:
        ids = torch.tensor(tokenizer(passage).input_ids)
        rows = model(ids[None]).logits[0, :-1].log_softmax(1)
        logprobs += rows.gather(1, ids[1:, None]).flatten().tolist()
        top_token_ids += rows.argmax(1).tolist()
    assert scores.logprobs == pytest.approx(logprobs, abs=1e-3) and scores.top_token_ids == top_token_ids


def test_the_rise_is_that_of_the_perplexity():
    own = TokenScores(1, [math.log(1 / 4)] * 4, [1, 2, 3, 4])
    other = TokenScores(1, [math.log(1 / 5)] * 4, [1, 2, 3, 9])
    measured = Loss.between(own, other)
    assert (measured.perplexity_rise, measured.top_token_agreement) == pytest.approx((0.25, 0.75))


def test_a_workloads_text_is_used_once_and_only_if_there_is_enough():
    texts = [f"ticket {number}: " + "the printer is on fire " * 10 for number in range(100)]
    chats = [Sample(1, 1, [{"role": "system", "content": "SYSTEM"}, {"role": "user", "content": t}]) for t in texts]
    assert "".join(loss.workload_passages(chats * 2)).count("SYSTEM") == 1
    assert loss.workload_passages(chats[:10] * 100) is None
    assert loss.workload_passages([Sample(32, 16)] * 10) is None
    assert len(set(loss.built_in_passages())) == 24
