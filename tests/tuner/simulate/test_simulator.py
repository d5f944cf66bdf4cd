"""The simulator, against times that are worked out by hand."""

import pytest

from support.costs import BYTES_PER_TOKEN, calibration
from tune.tuner.bench.metrics import statistic
from tune.tuner.recipe import files
from tune.tuner.simulate.simulator import simulate
from tune.tuner.workload.sample import Sample


def run(samples, arrivals, *overrides, **costs):
    return simulate(calibration(**costs), files.load(["smollm2", *overrides]).recipe, samples, arrivals)


def test_a_prefill_stalls_a_stream_unless_it_is_chunked():
    samples = [Sample(1, 40), Sample(200, 1)]
    arrivals = [0, 0.015]
    whole, chunked = (run(samples, arrivals, f"scheduler.max_num_batched_tokens={n}") for n in (512, 21))
    assert (statistic(whole, "itl", 100), whole[1].ended) == pytest.approx((0.21, 0.02 + 0.21))
    assert (statistic(chunked, "itl", 100), chunked[1].ended) == pytest.approx((0.03, 0.02 + 10 * 0.03))


def test_the_server_takes_requests_in_one_at_a_time():
    results = run([Sample(1, 1)] * 3, [0, 0, 0], request_s=0.1)
    assert [result.ended for result in results] == pytest.approx([0.11, 0.21, 0.31])


def test_a_shared_prefix_is_computed_once():
    samples = [Sample(100, 1, prefix_ids=(key,), block_len=64) for key in "aab"]
    assert [result.cached_tokens for result in run(samples, [0, 1, 2])] == [0, 64, 0]
    assert not any(result.cached_tokens for result in run(samples, [0, 1, 2], "cache.prefix_caching=false"))


def test_a_small_cache_serves_one_after_the_other_and_refuses_what_never_fits():
    results = run([Sample(60, 1), Sample(60, 1), Sample(100, 1)], [0, 0, 0], f"cache.memory={64 * BYTES_PER_TOKEN}")
    assert [result.error for result in results] == [None, None, "refused"]
    assert results[1].ended == pytest.approx(2 * 0.069)
