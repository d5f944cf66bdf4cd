"""The choice of draft lengths, on a machine whose step is bound by memory up to 8 rows."""

import random

import pytest

from support.fake_model import FAKE_INFO
from tune.engine.core.draft_lengths import NO_TIME, DraftLengths, DraftOffer, StepTimes
from tune.engine.core.request import Request, ServiceOrder
from tune.engine.protocol import NewRequest

VERIFYING, DRAFTING = StepTimes([1, 8, 24], [1.0, 1.2, 3.1]), StepTimes([1, 8, 24], [0.1, 0.12, 0.31])


def request(max_tokens=10**6):
    return Request(NewRequest("a", [1], max_tokens), ServiceOrder(0, 0, 0), FAKE_INFO)


def simulate(policy, acceptance_rates, steps=1000, drafting=DRAFTING):
    """Returns the gain over plain decodes, and each request's mean length."""
    rng = random.Random(0)
    requests = [request() for _ in acceptance_rates]
    tokens = 0
    seconds = 0.0
    lengths = []
    for _ in range(steps):
        offers = [(each, DraftOffer(8)) for each in requests]
        counts = policy.choose(len(offers), 512, offers) if policy.might_pay(len(offers)) else [0] * len(offers)
        for (each, offer), count, rate in zip(offers, counts, acceptance_rates, strict=True):
            accepted = next((position for position in range(count) if rng.random() >= rate), count)
            policy.learn(each, offer, count, accepted)
            tokens += 1 + accepted
        seconds += VERIFYING.of(len(offers) + sum(counts))
        seconds += sum(drafting.of(sum(count > position for count in counts)) for position in range(8))
        lengths.append(counts)
    plain = len(acceptance_rates) / VERIFYING.of(len(acceptance_rates))
    return tokens / seconds / plain, [sum(each) / steps for each in zip(*lengths, strict=True)]


@pytest.mark.parametrize("batch", [1, 4, 12, 32])
@pytest.mark.parametrize("rate", [0, 0.1, 0.3, 0.6, 0.9])
@pytest.mark.parametrize("drafting", [NO_TIME, DRAFTING], ids=["ngram", "model"])
def test_it_comes_near_the_best_fixed_length_and_loses_little_where_none_pays(batch, rate, drafting):
    def gain(length):
        seconds = VERIFYING.of(batch * (1 + length)) + length * drafting.of(batch)
        return sum(rate**position for position in range(1 + length)) * VERIFYING.of(batch) / seconds

    got, _ = simulate(DraftLengths(VERIFYING, drafting), [rate] * batch, 1000 if batch == 1 else 300, drafting)
    assert got > max(0.96, 0.9 * max(map(gain, range(9))))


def test_each_request_gets_its_own_length():
    _, (good, bad) = simulate(DraftLengths(VERIFYING, DRAFTING), [0.9, 0.0])
    assert good > 3 and bad < good / 2


def test_it_takes_drafting_up_again_when_the_text_changes():
    policy = DraftLengths(VERIFYING, DRAFTING)
    assert simulate(policy, [0.0])[1][0] < 0.2
    assert simulate(policy, [0.8], 200)[0] > 1.5


def test_a_long_prompt_is_caught_up_on_only_for_a_long_answer():
    counts = [
        DraftLengths(VERIFYING, DRAFTING).choose(1, 512, [(request(n), DraftOffer(4, behind=2000))]) for n in (16, 1000)
    ]
    assert counts[0] == [0] and counts[1][0] > 1


def test_without_times_it_shares_out_all_the_room():
    assert DraftLengths(None).choose(3, 7, [(request(), DraftOffer(most)) for most in (1, 4, 4)]) == [1, 3, 3]
