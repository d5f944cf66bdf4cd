"""The cost model, the simulator and the forecasts, against arithmetic and queueing theory."""

import itertools
import random
from pathlib import Path

import numpy as np
import pytest
from msgspec.structs import replace

from support.costs import BYTES_PER_TOKEN, calibration, forecast
from tune.engine.protocol import StepWork, TimedStep
from tune.tuner.bench.metrics import statistic
from tune.tuner.recipe import files
from tune.tuner.simulate.cost_model import CostModel
from tune.tuner.simulate.forecast import exact
from tune.tuner.simulate.simulator import simulate
from tune.tuner.workload import traffic
from tune.tuner.workload.dataset import Dataset
from tune.tuner.workload.sample import Sample


def run(samples, arrivals, *overrides, **machine):
    return simulate(calibration(**machine), files.load(["smollm2", *overrides]).recipe, samples, arrivals)


def true_s(work):
    return max(0.01, 0.0015 * work.tokens) + 0.002 * bool(work.logits) + 2e-6 * work.keys + 5e-7 * work.pairs


def some_work(draw, most):
    tokens, context = round(most ** draw.random()), draw.randint(0, 2000)
    return StepWork(tokens, draw.randint(0, min(tokens, 32)), 0, context + tokens, tokens * context)


def test_the_fit_finds_a_roofline_past_stalls_and_reaches_beyond_what_it_saw():
    draw = random.Random(0)
    works = [some_work(draw, 200) for _ in range(400)]
    steps = [TimedStep(w, true_s(w) * draw.gauss(1, 0.05) + 0.3 * (i % 50 == 0)) for i, w in enumerate(works)]
    model = CostModel.fit(steps)
    fresh = [some_work(draw, 1000) for _ in range(100)]
    assert list(map(model.predict, fresh)) == pytest.approx(list(map(true_s, fresh)), rel=0.08)
    steps = [TimedStep(w, true_s(w) * draw.gauss(1, 0.05)) for w in works]
    model = CostModel.fit(steps)
    assert sum(map(model.timer(0), works)) == pytest.approx(sum(step.seconds for step in steps), rel=0.02)
    assert model.slowness([TimedStep(s.work, 2 * s.seconds) for s in steps]) == pytest.approx(2, rel=0.02)


def test_a_stall_that_came_once_is_not_played_back():
    work = StepWork(1, 1, 0, 1, 1)
    timer = CostModel.fit([TimedStep(work, 1.0 if index == 300 else 0.01) for index in range(1000)]).timer(0)
    assert max(timer(work) for _ in range(2000)) < 0.011


def test_a_slow_minute_is_not_blamed_on_the_sizes_that_ran_in_it():
    def run(sizes, slowness):
        works = [StepWork(tokens, 1, 0, tokens, tokens) for tokens in sizes]
        return [TimedStep(work, slowness * true_s(work)) for work in works]

    first, probes = run([1, 4, 8, 12, 16, 32, 64] * 5, 1), run([1, 12, 16], 1)
    before = replace(calibration(), cost=CostModel.fit(first))
    after = before.refitted([first, run([1, 12] * 200, 1.3), run([1, 16] * 200, 1)]).cost
    assert [after.predict(step.work) for step in probes] == pytest.approx([step.seconds for step in probes], rel=0.04)
    assert 1.1 < np.mean(after.pace) < 1.2


def test_a_single_step_is_enough_for_a_fit():
    work = StepWork(32, 1, 1, 32, 528)
    assert CostModel.fit([TimedStep(work, 0.5)]).timer(0)(work) == pytest.approx(0.5, rel=0.01)


def test_a_prefill_stalls_a_stream_unless_it_is_chunked():
    samples, arrivals = [Sample(1, 40), Sample(200, 1)], [0, 0.015]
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


def test_one_at_a_time_it_is_an_md1_queue():
    """At load r and service time s, the mean time in that queue is s (1 + r / (2 - 2 r))."""
    settings = ["workload={input_len: 1, output_len: 2}", "scheduler.max_num_seqs=1", "slo.mean_e2e=30ms"]
    queue = forecast(*settings, count=10_000)
    assert queue.saturated_qps == pytest.approx(50)
    assert queue.capacity(exact) == pytest.approx(25, rel=0.04)


def test_the_rate_with_headroom_leaves_about_a_tenth_of_the_late_share():
    made = forecast("slo.p90_e2e=200ms", "workload.output_len=4", count=3000)
    capacity = made.capacity(exact)
    late = [
        np.mean([r.ended - r.due > 0.2 for r in made.run(qps)]) for qps in (capacity, made.rate_with_headroom(capacity))
    ]
    assert 0.08 < late[0] < 0.12 and 0.001 < late[1] < 0.012


def test_no_rate_meets_what_one_request_misses():
    assert forecast("slo.p99_e2e=100ms", count=100).capacity() == 0


def split_of(rows):
    Path("t.csv").write_text("t,i,o\n" + "".join(f"{t:.3f},{i},4\n" for t, i in rows))
    columns = "workload={dataset: t.csv, columns: {time: t, input_tokens: i, output_tokens: o, time_unit: s}}"
    recipe = files.load(["smollm2", columns]).recipe
    return traffic.split(Dataset(recipe.workload, recipe.model), 1, None)


def test_a_trace_is_tuned_on_its_heaviest_window_and_certified_on_the_next():
    phases = [(1, 10), (0.2, 20), (1, 30), (0.25, 100)]  # seconds apart, tokens; the last is not the fastest
    gaps, lengths = np.repeat(phases, 200, axis=0).T
    split = split_of(zip(gaps.cumsum(), lengths.astype(int), strict=True))
    taken = [{s.input_len for s in itertools.islice(part.samples(3), 1000)} for part in (split.tuning, split.testing)]
    assert (taken, split.peak_qps) == ([{100}, {20}], pytest.approx(4))
    assert split.times_peak(4) == pytest.approx((20 + 16) / (100 + 16))
    assert split.testing.arrivals(50, 501, 0)[-1] == pytest.approx(10)


def test_a_window_keeps_its_bursts_and_never_repeats_a_prompt():
    split = split_of((index // 5 * 10, 8) for index in range(20))
    assert split.tuning is split.testing and "no two peaks" in split.description
    assert np.mean(np.diff(split.tuning.arrivals(1, 201, 0)) < 1e-6) == pytest.approx(0.8)
    assert len({(s.time_s, s.repeat) for s in itertools.islice(split.tuning.samples(0), 200)}) >= 40
