"""The latency of lone requests, on scripted servers."""

import time

from support.measurements import against
from tune.tuner.trial.idle_latency import measure_idle_latency


def test_the_idle_latency_is_that_of_a_request_at_the_slos_percentile():
    def script(exchange):
        time.sleep(len(exchange.body["prompt"]) / 1000)
        exchange.complete()

    lengths = "workload={input_len: 200, range_ratio: 0.99}"
    high, low = (
        against(script, lambda *a: measure_idle_latency(*a, time.monotonic() + 20), f"{p}_ttft=330ms", lengths)
        for p in ("p99", "p50")
    )
    assert (high.missed, low.missed) == (["p99_ttft"], [])


def test_a_request_that_outlasts_the_measurement_gives_a_lower_bound():
    def script(exchange):
        for _ in range(100):
            exchange.chunk()
            time.sleep(0.05)

    missed, open_yet = (
        against(script, lambda *a: measure_idle_latency(*a, time.monotonic() + 0.5), f"p99_e2e={t}")
        for t in ("100ms", "1m")
    )
    assert missed.missed and missed.cut_short and missed.measured_s["p99_e2e"] < 2
    assert not open_yet.missed
