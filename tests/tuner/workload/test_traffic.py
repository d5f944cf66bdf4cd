"""The windows of a trace on which a search tunes and certifies."""

import itertools
from pathlib import Path

import numpy as np
import pytest

from tune.tuner.recipe import files
from tune.tuner.workload.dataset import Dataset
from tune.tuner.workload.traffic import split_traffic


def split_of(rows):
    Path("t.csv").write_text("t,i,o\n" + "".join(f"{t:.3f},{i},4\n" for t, i in rows))
    columns = "workload={dataset: t.csv, columns: {time: t, input_tokens: i, output_tokens: o, time_unit: s}}"
    recipe = files.load(["smollm2", columns]).recipe
    return split_traffic(Dataset(recipe.workload, recipe.model), 1, None)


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
