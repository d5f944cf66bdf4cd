"""The ladder of rates, on a made-up server whose late requests are independent and whose true limit is known."""

import itertools
import random

import pytest
from msgspec import structs

from tune.engine.config.slo import Slo
from tune.tuner.bench.client import Result
from tune.tuner.certify.attempt import RunningAttempt
from tune.tuner.certify.rates import AttemptHistory, RateLadder

SLO = Slo.parse("p90_e2e", "1s")
LIMIT_QPS = 10.0


def attempt_at(rung, left_s, rng, ladder=None):
    """A tenth of requests are late at LIMIT_QPS, and their share goes with the sixth power of the rate."""
    now = 0.0
    running = RunningAttempt(
        [SLO],
        *rung,
        elapsed_s=lambda: now,
        should_give_up=lambda so_far: bool(ladder) and ladder.should_give_up(so_far, left_s - now),
    )
    while not running.can_stop and now + 1 / rung.qps <= left_s:
        now += 1 / rung.qps
        ended = now + rng.random() / 2 + (rng.random() < 0.1 * (rung.qps / LIMIT_QPS) ** 6)
        running.add(Result(now, chunks=[ended], ended=ended))
    return running.record()


def climb(first_qps, estimate_qps, budget_s=600, seed=0, history=None, most=99):
    history = history or AttemptHistory()
    ladder = RateLadder(history, first_qps, estimate_qps)
    rng = random.Random(seed)
    attempts = []
    while len(attempts) < most and (rung := ladder.next_rung(budget_s)):
        attempts.append(attempt_at(rung, budget_s, rng, ladder))
        ladder.record(attempts[-1])
        budget_s -= attempts[-1].duration_s
    return attempts, history, ladder


@pytest.mark.parametrize("estimate_qps", [5, 10, 16])
def test_it_climbs_to_near_the_limit_whatever_the_estimate(estimate_qps):
    for seed in range(3):
        _, history, ladder = climb(0.55 * estimate_qps, estimate_qps, seed=seed)
        assert 0.8 * LIMIT_QPS <= history.best_pass.qps < LIMIT_QPS
        assert ladder.belief.capacity_qps == pytest.approx(LIMIT_QPS, rel=0.15)


def test_only_a_higher_rate_straight_after_a_pass_shares_its_risk():
    num_shared = num_new = 0
    for seed in range(6):
        attempts, _, _ = climb(4 + 2 * seed, 20, seed=seed)
        for earlier, later in itertools.pairwise(attempts):
            shares = earlier.verdict == "pass" and later.qps > earlier.qps
            assert (later.slo_result.risk == earlier.slo_result.risk) == shares
            num_shared += shares
            num_new += not shares
        assert sum({each.slo_result.risk for each in attempts}) < 0.05
    assert num_shared and num_new


def test_a_stall_that_ends_an_attempt_early_does_not_cap_the_climb():
    history = AttemptHistory()
    ladder = RateLadder(history, 6, 10)
    stalled = RunningAttempt([SLO], *ladder.next_rung(900), elapsed_s=lambda: 10.0, should_give_up=lambda _: False)
    for index in range(60):
        ended = index / 6 + (2 if 20 < index < 50 else 0.2)
        stalled.add(Result(index / 6, chunks=[ended], ended=ended))
    ladder.record(structs.replace(stalled.record(), given_up=True))
    rng = random.Random(0)
    while rung := ladder.next_rung(600):
        ladder.record(attempt_at(rung, 600, rng, ladder))
    assert history.next_qps < 6 and history.best_pass.qps >= 0.8 * LIMIT_QPS


def test_a_resume_keeps_the_best_pass_and_spends_a_new_share():
    (first,), history, _ = climb(5, 10, most=1)
    second, *_ = climb(5, 10, history=history)[0]
    assert first.verdict == "pass" and second.qps > first.qps
    assert (first.slo_result.risk, second.slo_result.risk) == pytest.approx((0.03, 0.01))


def test_a_disturbed_pass_counts_for_nothing_and_its_repeat_spends_a_new_share():
    history = AttemptHistory()
    ladder = RateLadder(history, 5, 10)
    ladder.record(structs.replace(attempt_at(ladder.next_rung(600), 600, random.Random(0)), disturbance="ffmpeg"))
    assert history.best_pass is None and ladder.next_rung(600) == pytest.approx((5, 0.01))


def test_it_stops_when_no_higher_rate_could_be_decided_and_says_what_more_time_would_buy():
    (first,), _, ladder = climb(5, 10, most=1)
    assert ladder.next_rung(left_s=5) is None
    assert ladder.qps_within(5) is None and first.qps < ladder.qps_within(600) < LIMIT_QPS


def test_a_fixed_rate_is_the_only_one():
    ladder = RateLadder(AttemptHistory(), 3.21, 10, is_fixed=True)
    rung = ladder.next_rung(600)
    ladder.record(attempt_at(rung, 600, random.Random(0)))
    assert rung.qps == 3.21 and ladder.next_rung(600) is None
