"""The step-time model that a running engine fits, against times that are made up by a formula."""

import random

import pytest

from tune.engine.core.step_time_model import StepTimeModel
from tune.engine.steps import StepWork


def true_s(work):
    """As on a GPU: flat up to 64 tokens."""
    return 0.008 + 5e-5 * max(work.tokens - 64, 0) + 1e-5 * work.logits + 1e-7 * work.keys + 2e-9 * work.pairs


def random_work(rng):
    streams = rng.randint(1, 30)
    chunk = rng.choice([0, 0, 0, rng.randint(1, 1000)])
    keys = streams * rng.randint(100, 2000)
    earlier = rng.randint(0, 4000) if chunk else 0
    return StepWork(streams + chunk, streams, 0, keys + earlier + chunk, keys + chunk * (earlier + chunk // 2))


def errors(model, rng, slowness=1.0):
    works = [random_work(rng) for _ in range(200)]
    return [model.seconds(w.tokens, w.logits, w.keys, w.pairs) / (slowness * true_s(w)) - 1 for w in works]


def trained(rng, count=1000, stall_share=0.0):
    model = StepTimeModel()
    for _ in range(count):
        work = random_work(rng)
        model.observe(work, true_s(work) * rng.lognormvariate(0, 0.05) + (rng.random() < stall_share))
    return model


@pytest.mark.parametrize("stall_share", [0, 0.02])
def test_it_learns_a_curve_through_noise_and_stalls(stall_share):
    rng = random.Random(0)
    model = trained(rng, stall_share=stall_share)
    assert max(map(abs, errors(model, rng))) < 0.08
    assert 1.05 < model.spread(0.95) < 1.2


def test_it_follows_a_machine_that_slows_down_and_keeps_what_it_knew_of_large_steps():
    rng = random.Random(1)
    model = trained(rng)
    decode = StepWork(4, 4, 0, 2000, 2000)
    for _ in range(2000):
        model.observe(decode, 1.5 * true_s(decode))
    assert max(map(abs, errors(model, rng, slowness=1.5))) < 0.12


def test_steps_that_are_all_alike_predict_themselves():
    model = StepTimeModel()
    for _ in range(20):
        model.observe(StepWork(1, 1, 0, 1, 1), 0.01)
    assert model.seconds(1, 1, 1, 1) == pytest.approx(0.01)
