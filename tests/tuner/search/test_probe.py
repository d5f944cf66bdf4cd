"""Short runs, idle floors and attempts at a certificate, on scripted servers."""

import math
import subprocess
import sys
import time

import pytest

from support.scripted_server import scripted_server
from tune.tuner.bench.client import Result
from tune.tuner.bench.load import Schedule
from tune.tuner.bench.target import connect
from tune.tuner.certify import attempt as attempts
from tune.tuner.recipe import files
from tune.tuner.trial import outside_load as outside
from tune.tuner.trial.idle_latency import measure_floor
from tune.tuner.trial.probe import probe
from tune.tuner.trial.server import Server
from tune.tuner.workload.dataset import Dataset
from tune.tuner.workload.traffic import Drawn


def against(script, function, slo, *overrides):
    recipe = files.load([f"slo.{slo}", *overrides]).recipe
    with scripted_server(script) as server:
        traffic = Drawn(Dataset(recipe.workload, recipe.model), 1, None)
        return function(Server(connect(server.url, recipe)), traffic, recipe.slos)


def short_run(*arguments):
    return probe(*arguments, 50, 2, 0, math.inf)[0]


def quick(exchange):
    exchange.complete()


def slow(exchange):
    exchange.chunk()
    time.sleep(0.1)
    exchange.complete()


def test_a_quick_server_passes_a_probe():
    done = against(quick, short_run, "p99_e2e=10s")
    assert (done.met, done.requests, done.stopped_early) == (True, 100, False)


@pytest.mark.parametrize("slo", ["p99_e2e=20ms", "mean_e2e=10ms", "p99_itl=20ms"])
def test_a_probe_stops_once_it_cannot_pass(slo):
    done = against(slow, short_run, slo)
    assert not done.met and done.stopped_early and done.requests < 30


def test_one_failed_request_misses_even_a_median():
    def script(exchange):
        return exchange.reply(500, "") if len(exchange.server.bodies) == 30 else exchange.complete()

    assert not against(script, short_run, "p50_e2e=10s").met


def test_the_floor_is_that_of_a_request_at_the_slos_percentile():
    def script(exchange):
        time.sleep(len(exchange.body["prompt"]) / 1000)
        exchange.complete()

    lengths = "workload={input_len: 200, range_ratio: 0.99}"
    high, low = (
        against(script, lambda *a: measure_floor(*a, time.monotonic() + 20), f"{p}_ttft=330ms", lengths)
        for p in ("p99", "p50")
    )
    assert (high.missed, low.missed) == (["p99_ttft"], [])


def test_a_request_that_outlasts_the_floors_time_gives_a_lower_bound():
    def script(exchange):
        for _ in range(100):
            exchange.chunk()
            time.sleep(0.05)

    missed, open_yet = (
        against(script, lambda *a: measure_floor(*a, time.monotonic() + 0.5), f"p99_e2e={t}") for t in ("100ms", "1m")
    )
    assert missed.missed and missed.cut_short and missed.measured_s["p99_e2e"] < 2
    assert not open_yet.missed


def certification(seconds=30, is_ours=False):
    def run(*arguments):
        deadline = time.monotonic() + seconds
        return attempts.attempt(
            *arguments, 100, risk=0.05, seed=0, deadline=deadline, give_up=lambda _: False, is_ours=is_ours
        )

    return run


def test_a_request_that_hangs_holds_the_verdict_up_and_then_counts_as_late(monkeypatch):
    def script(exchange):
        time.sleep(5 * (len(exchange.server.bodies) == 3))
        exchange.complete()

    monkeypatch.setattr(attempts, "patience_s", lambda *_: 2)
    done = against(script, certification(), "p50_e2e=1s")
    assert (done.verdict, done.standing.late_requests, done.first_error) == ("pass", 1, "timed out")


def test_requests_in_flight_at_the_deadline_are_not_held_against_the_server():
    done = against(slow, certification(seconds=1), "p99.9_e2e=5s")
    assert (done.verdict, done.standing.late_requests) == ("inconclusive", 0)
    assert 0 < done.standing.requests < 100 < done.standing.requests_needed()


def test_outside_load_makes_a_pass_inconclusive():
    """The shell exits at once, so the busy programs are no descendants of this one. They end by themselves."""
    spin = "import time\nend = time.time() + 4\nwhile time.time() < end: pass"
    others = outside.OutsideLoad()
    for _ in outside.host.allowed_cpus():
        subprocess.run(["sh", "-c", '"$0" -c "$1" &', sys.executable, spin], check=True)
    done = against(quick, certification(is_ours=True), "p50_e2e=10s")
    assert (done.standing.verdict, done.verdict) == ("pass", "inconclusive") and "with pid" in done.disturbance
    time.sleep(4)
    assert others.share() > outside.TOLERATED


def test_long_pauses_are_cut_short_and_arrivals_at_a_busy_server_keep_their_gaps():
    def run(server, traffic, _):
        return server.run(Schedule(traffic.samples(0), [0, 0.08, 500, 500.09, 900], 30, max_idle_s=0.2))

    first, second, third, fourth, last = against(slow, run, "p99_e2e=1s")
    assert (second.due - first.due, fourth.due - third.due) == pytest.approx((0.08, 0.09))
    assert 0.2 <= third.due - second.ended < 30 and 0.2 <= last.due - fourth.ended < 30


def test_the_pace_counts_busy_time_and_only_the_start_of_each_pause():
    run = [Result(0, ended=2), Result(1, ended=1.5), Result(2.01, ended=3), Result(100, ended=101)]
    assert attempts.pace_of(run) == pytest.approx(4 / (4 + attempts.MAX_IDLE_S))


@pytest.mark.parametrize("is_ours", [True, False])
def test_only_our_own_server_gets_its_requests_sooner_than_the_rate(is_ours):
    def run(*arguments):
        deadline = time.monotonic() + 3
        return attempts.attempt(
            *arguments, 1, risk=0.05, seed=0, deadline=deadline, give_up=lambda _: False, is_ours=is_ours
        )

    assert (against(quick, run, "p99_e2e=1s").standing.requests > 4) == is_ours
