"""Short runs against scripted servers."""

import math

import pytest

from support.measurements import against, quick, slow
from tune.tuner.trial.probe import run_probe


def short_run(*arguments):
    return run_probe(*arguments, qps=50, duration_s=2, seed=0, deadline=math.inf)[0]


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


@pytest.mark.parametrize(("every", "met"), [(20, True), (5, False)])
def test_a_shed_request_counts_as_late(every, met):
    def script(exchange):
        return exchange.complete() if len(exchange.server.bodies) % every else exchange.reply(503, "")

    assert against(script, short_run, "p90_e2e=10s").met is met
