"""The sequential test: by hand, and over many simulated certifications whose truth is known."""

import math

import numpy as np
import pytest

from support.costs import calibration, scenario
from tune.engine.config.slo import Slo
from tune.tuner.bench.client import Result
from tune.tuner.bench.metrics import latencies
from tune.tuner.certify.sequential_test import RISK, SequentialTest, risk_of
from tune.tuner.workload.sample import Sample

P99 = Slo.parse("p99_e2e", "1s")


def results_of(seconds, gap_s=1.0):
    return [
        Result(i * gap_s, chunks=[i * gap_s + s], ended=i * gap_s + s, output_tokens=1) for i, s in enumerate(seconds)
    ]


def look(results, *slos, risk=RISK):
    test = SequentialTest(slos or [P99], risk)
    for result in results:
        test.add(result)
    return test.look()


def verdict(results, slos):
    test = SequentialTest(slos, RISK)
    for result in results:
        test.add(result)
        if not test.is_time_to_look:
            continue
        found = test.look().verdict
        if found != "inconclusive":
            return found
    return test.look().verdict


def on_time(count, seed=0):
    return np.random.default_rng(seed).uniform(0.1, 0.5, count)


def test_even_independent_requests_need_more_than_the_binomial_rules_299():
    assert look(results_of(on_time(299))).verdict == "inconclusive"
    assert look(results_of(on_time(700))).verdict == "pass"


def test_the_same_latencies_in_bursts_are_worth_less():
    seconds = on_time(1000)
    bursts = np.concatenate(np.random.default_rng(0).permutation(np.sort(seconds).reshape(-1, 10)))
    scattered, clustered = look(results_of(seconds)), look(results_of(bursts))
    assert (scattered.verdict, clustered.verdict) == ("pass", "inconclusive")
    assert 50 < clustered.evidence[0].independent < 140
    assert clustered.requests_needed() > 5 * scattered.requests_needed()


def test_one_stall_is_no_proof_of_failure_but_lateness_throughout_is():
    stalled = on_time(2000)
    stalled[500:550] = 2
    spread = on_time(2000)
    spread[::40] = 2
    assert [look(results_of(each)).verdict for each in (stalled, spread)] == ["inconclusive", "fail"]


def test_failed_requests_are_late_in_every_sample_that_they_should_have_had():
    results = results_of(on_time(400))
    for result in results[::10]:
        result.error = "HTTP 500"
        result.sample = Sample(4, 11)
    found = look(results, P99, Slo.parse("p99_itl", "1s"), Slo.parse("mean_e2e", "1h"))
    assert [each.late for each in found.evidence] == [40, 400, 40]
    assert (found.verdicts, found.late_requests, found.failed_requests) == (["fail"] * 3, 40, 40)


def test_each_slo_has_its_own_verdict():
    slos = [Slo.parse("p50_e2e", "1s"), Slo.parse("p99.9_e2e", "1s"), Slo.parse("mean_e2e", "100ms")]
    found = look(results_of(on_time(300)), *slos)
    assert (found.verdicts, found.verdict) == (["pass", "inconclusive", "fail"], "fail")


@pytest.mark.parametrize(("growth", "is_obvious"), [(0.3, True), (0.01, False)])
def test_a_growing_queue_never_passes_however_lenient_the_limit(growth, is_obvious):
    results = results_of(0.1 + growth * np.arange(3000))
    slo = Slo.parse("p50_e2e", "1h")
    assert verdict(results, [slo]) == "inconclusive" and look(results, slo).overloaded == is_obvious


def test_a_run_must_be_long_against_one_request():
    seconds = 100 + on_time(300)
    slo = Slo.parse("p50_e2e", "1h")
    assert [look(results_of(seconds, gap_s), slo).verdict for gap_s in (1, 10)] == ["inconclusive", "pass"]


def test_no_samples_are_no_evidence():
    assert look(results_of(on_time(5000)), Slo.parse("p50_itl", "1s")).verdict == "inconclusive"
    assert look([]).verdict == "inconclusive"


def test_all_retries_together_take_no_more_than_the_risk():
    assert math.isclose(sum(map(risk_of, range(60))), RISK)
    results = results_of(on_time(700))
    assert [look(results, risk=risk_of(n)).verdict for n in (0, 8)] == ["pass", "inconclusive"]


@pytest.fixture(scope="module", params=[1, 0.3])
def long_run(request):
    jittery = calibration(pace=np.random.default_rng(0).lognormal(0, 0.1, 1000))
    workload = f"workload={{input_len: 32, output_len: 4, range_ratio: 0.5, burstiness: {request.param}}}"
    simulated = scenario(workload, calibrated=jittery, num_requests=120_000)
    return simulated.run(5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("percentile", "metrics"),
    [(99, ["e2e"]), (99, ["ttft", "itl"]), (90, ["e2e"]), (50, ["e2e"])],
    ids=["p99", "ttft-itl", "p90", "p50"],
)
def test_a_broken_slo_seldom_passes_and_a_safe_one_mostly_does(long_run, percentile, metrics):
    """A short form of benchmarks/honesty.py. The first metric is the one that is broken."""

    def slo(metric, usage):
        values = [value for result in long_run for value in latencies(result, metric)]
        return Slo("x", metric, percentile, float(np.percentile(values, 100 - usage * (100 - percentile))))

    safe = [slo(metric, 0.1) for metric in metrics]
    broken = [slo(metrics[0], 1.2), *safe[1:]]
    asked = look(long_run[:10_000], *safe).requests_needed()
    starts = np.linspace(0, len(long_run) - asked, 40).astype(int)
    assert sum(verdict(long_run[at : at + min(asked, 3000)], broken) == "pass" for at in starts) <= 2
    assert sum(verdict(long_run[at : at + asked], safe) == "pass" for at in starts[::2]) >= 18


@pytest.mark.slow
def test_a_mean_just_over_its_limit_seldom_passes(long_run):
    mean = float(np.mean([result.ended - result.due for result in long_run]))
    runs = [long_run[at : at + 1200] for at in range(0, 120_000, 1200)]
    assert sum(verdict(run, [Slo("x", "e2e", None, mean / 1.02)]) == "pass" for run in runs) <= 5
    assert sum(verdict(run, [Slo("x", "e2e", None, mean / 0.7)]) == "pass" for run in runs) >= 90


def test_the_outlook_takes_each_slo_at_its_own_usage():
    results = results_of(np.random.default_rng(0).uniform(0.7, 0.9, 200))
    mean = Slo.parse("mean_e2e", "1s")
    alone = [look(results, slo).requests_needed_at_this_usage() for slo in (P99, mean)]
    assert look(results, P99, mean).requests_needed_at_this_usage() == max(alone) < 2000


def test_a_paced_servers_bursts_are_read_from_its_queue_since_its_latencies_hide_them():
    rng = np.random.default_rng(0)
    gaps_s = np.repeat(rng.choice([0.02, 0.2], 40), 100)  # busy and quiet stretches
    results = [
        Result(due, chunks=[due + s], ended=due + s, output_tokens=1)
        for due, s in zip(gaps_s.cumsum(), rng.uniform(0.85, 0.95, 4000), strict=True)
    ]
    paced = SequentialTest([P99], RISK, is_paced=True)
    for result in results:
        paced.add(result)
    assert (look(results).verdict, paced.look().verdict) == ("pass", "inconclusive")
