"""Attempts at a certificate, on scripted servers."""

import subprocess
import sys
import time

import pytest

from support.measurements import against, quick, slow
from tune.kernels import host
from tune.tuner.bench.client import Result
from tune.tuner.bench.load import Schedule
from tune.tuner.certify import attempt
from tune.tuner.trial import outside_load
from tune.tuner.trial.outside_load import TOLERATED_SHARE, OutsideLoad


def certification(seconds=30, is_ours=False):
    def run(*arguments):
        deadline = time.monotonic() + seconds
        return attempt.run_attempt(*arguments, qps=100, risk=0.05, seed=0, deadline=deadline, is_ours=is_ours)

    return run


@pytest.mark.slow
def test_a_request_that_hangs_holds_the_verdict_up_and_then_counts_as_late(monkeypatch):
    def script(exchange):
        if len(exchange.server.bodies) == 3:
            time.sleep(5)
        exchange.complete()

    monkeypatch.setattr(attempt, "request_timeout_s", lambda *_: 2)
    done = against(script, certification(), "p50_e2e=1s")
    assert (done.verdict, done.slo_result.late_requests, done.first_error) == ("pass", 1, "timed out")


def test_requests_in_flight_at_the_deadline_are_not_held_against_the_server():
    done = against(slow, certification(seconds=1), "p99.9_e2e=5s")
    assert (done.verdict, done.slo_result.late_requests) == ("inconclusive", 0)
    assert 0 < done.slo_result.requests < 100 < done.slo_result.requests_needed()


@pytest.mark.slow
def test_outside_load_makes_a_pass_inconclusive():
    """The shell exits at once, so the busy programs are no descendants of this one. They end by themselves."""
    spin = "import time\nend = time.time() + 4\nwhile time.time() < end: pass"
    others = OutsideLoad()
    for _ in host.allowed_cpus():
        subprocess.run(["sh", "-c", '"$0" -c "$1" &', sys.executable, spin], check=True)
    done = against(quick, certification(is_ours=True), "p50_e2e=10s")
    assert (done.slo_result.verdict, done.verdict) == ("pass", "inconclusive") and "with pid" in done.disturbance
    time.sleep(4)
    assert others.share() > TOLERATED_SHARE


@pytest.mark.slow
@pytest.mark.parametrize(("share", "verdict"), [(0.5, "inconclusive"), (0.0, "fail")])
def test_a_spell_of_outside_load_that_a_runs_mean_would_hide_spoils_its_fail(monkeypatch, share, verdict):
    """The meter of the whole run sees nothing. The server turns slow after the second window."""
    shares = iter([0.0, share])
    monkeypatch.setattr(outside_load, "_SPELL_S", 0.1)
    monkeypatch.setattr(OutsideLoad, "share", lambda _: next(shares, 0.0))

    def script(exchange):
        if len(exchange.server.bodies) > 100:
            time.sleep(1.5)
        exchange.complete()

    done = against(script, certification(is_ours=True), "p99_e2e=1s")
    assert done.verdict == verdict
    assert done.disturbance == ("other programs took 50% of the cores for a part of it" if share else None)


def test_long_pauses_are_cut_short_and_arrivals_at_a_busy_server_keep_their_gaps():
    def run(server, traffic, _):
        return server.run(
            Schedule(samples=traffic.samples(0), arrivals=[0, 0.08, 500, 500.09, 900], drain_s=30, max_idle_s=0.2)
        )

    first, second, third, fourth, last = against(slow, run, "p99_e2e=1s")
    assert (second.due - first.due, fourth.due - third.due) == pytest.approx((0.08, 0.09))
    assert 0.2 <= third.due - second.ended < 30 and 0.2 <= last.due - fourth.ended < 30


def test_the_wall_rate_counts_busy_time_and_only_the_start_of_each_pause():
    run = [Result(0, ended=2), Result(1, ended=1.5), Result(2.01, ended=3), Result(100, ended=101)]
    assert attempt.wall_qps_of(run) == pytest.approx(4 / (4 + attempt.MAX_IDLE_S))


@pytest.mark.slow
@pytest.mark.parametrize("is_ours", [True, False])
def test_only_our_own_server_gets_its_requests_sooner_than_the_rate(is_ours):
    def run(*arguments):
        deadline = time.monotonic() + 3
        return attempt.run_attempt(*arguments, qps=1, risk=0.05, seed=0, deadline=deadline, is_ours=is_ours)

    assert (against(quick, run, "p99_e2e=1s").slo_result.requests > 4) == is_ours
