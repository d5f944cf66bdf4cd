import math

import numpy as np
import pytest
from scipy import stats

from tune.tuner.bench.client import Result
from tune.tuner.bench.metrics import latencies, statistic
from tune.tuner.bench.summary import Summary, SummaryOptions
from tune.tuner.workload.arrivals import arrival_times, arrivals_within


def done(due, ended, sent=None):
    return Result(due, due if sent is None else sent, chunks=[ended], ended=ended, input_tokens=10, output_tokens=1)


def test_latencies_by_hand():
    result = Result(due=10, sent=10.5, chunks=[11, 11.25, 12], ended=12, output_tokens=5)
    expected = {"ttft": [1], "itl": [0.25, 0.75], "max_itl": [0.75], "tpot": [0.25], "e2e": [2]}
    assert {metric: latencies(result, metric) for metric in expected} == expected


def test_percentiles_are_by_nearest_rank_and_failures_are_late():
    results = [done(0, seconds) for seconds in range(1, 101)]
    assert [statistic(results, "e2e", p) for p in (None, 50, 99, 99.9)] == [50.5, 50, 99, 100]
    results[:2] = [Result(0, error="lost")] * 2
    assert [statistic(results, "e2e", p) for p in (50, 99)] == [52, math.inf]


def test_a_runs_figures_by_hand():
    results = [
        Result(0, 0, chunks=[0.1, 0.2, 0.5], ended=0.5, input_tokens=10, output_tokens=3, cached_tokens=5),
        Result(1, 1, chunks=[1.3, 1.4, 2.0], ended=2.0, input_tokens=20, output_tokens=8),
    ]
    options = SummaryOptions(percentiles=[99.9], goodput_limits_s={"ttft": 0.2, "itl": 0.5})
    expected = {"duration": 2, "completed": 2, "failed": 0, "total_input_tokens": 30, "total_output_tokens": 11}
    expected |= {
        "request_throughput": 1,
        "request_goodput": 0.5,
        "output_throughput": 5.5,
        "total_token_throughput": 20.5,
    }
    expected |= {"mean_ttft_ms": 200, "std_ttft_ms": 100, "mean_tpot_ms": 150, "mean_itl_ms": 275, "median_itl_ms": 100}
    expected |= {"mean_max_itl_ms": 450, "p99.9_e2el_ms": 1000, "p99_e2el_ms": 1000}
    found = Summary(results, options=options).to_json()
    assert {key: found[key] for key in expected} == pytest.approx(expected)


@pytest.mark.parametrize("burstiness", [0.3, 1, 3])
def test_gaps_are_gamma_distributed(burstiness):
    gaps = np.diff(arrival_times(20, burstiness, 5000, seed=1))
    assert stats.kstest(gaps, stats.gamma(burstiness, scale=1 / (20 * burstiness)).cdf).pvalue > 0.01


def test_every_seed_offers_the_rate_that_was_asked_for():
    for seed in range(10):
        arrivals = arrivals_within(10, 0.3, 30, seed)
        assert (len(arrivals), arrivals[-1]) == (300, pytest.approx(29.9))


@pytest.mark.parametrize(("qps", "overloaded"), [(3, False), (7, False), (14, True), (40, True)])
def test_overload_is_told_from_a_busy_queue(qps, overloaded):
    """A server that takes 10 requests a second, one at a time."""
    for seed in range(20):
        results, free = [], 0
        for due in arrivals_within(qps, 1, 30, seed):
            free = max(free, due) + 0.1
            results.append(done(due, free))
        summary = Summary(results)
        assert summary.overloaded == overloaded
        if overloaded:
            assert 9.5 < summary.served_qps <= 10.01
            assert 6 < summary.suggested_qps <= 7


def test_a_client_that_sends_late_makes_the_run_invalid():
    assert Summary([done(i, i + 1) for i in range(10)]).valid
    assert not Summary([done(i, i + 1, sent=i + 0.2) for i in range(10)]).valid


def test_answers_that_take_as_long_as_the_run_are_no_overload():
    assert not Summary([done(due, due + 12) for due in arrivals_within(10, 1, 10, 0)]).overloaded


def test_failures_that_differ_only_in_an_id_are_one_cause():
    errors = ["HTTP 500: req-1a failed", "HTTP 500: req-2b failed", "HTTP 503: req-3c failed"]
    assert Summary([Result(0, error=error) for error in errors]).failures == {errors[0]: 2, errors[2]: 1}
