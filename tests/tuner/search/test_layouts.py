"""The layouts and splits that a search chooses among."""

from types import SimpleNamespace

import pytest

from support.costs import calibration, scenario
from tune.tuner.recipe import files
from tune.tuner.search import layouts, splits
from tune.tuner.search.space import Space


def fitting(monkeypatch, model, cores, *overrides):
    monkeypatch.setattr(layouts, "max_workers", lambda _: cores)
    recipe = files.load([model, "cache.memory=16MiB", *overrides]).recipe
    return recipe, layouts.that_fit(recipe, Space.of(recipe).choices)


@pytest.mark.parametrize(
    ("cores", "overrides", "expected"),
    [
        (2, "parallel.data=2", [(1, 1, 2), (2, 1, 1), (1, 2, 1), (1, 1, 1)]),
        (
            4,
            "parallel.data=4",
            [(1, 1, 4), (2, 1, 2), (1, 2, 2), (4, 1, 1), (2, 2, 1), (1, 1, 2), (2, 1, 1), (1, 2, 1), (1, 1, 1)],
        ),
        (4, "disaggregation={prefill: 1, decode: 2}", [(1, 2), (0, 3), (2, 1)]),
        (4, "disaggregation.prefill=1|parallel.data=3", [(1,), (0,), (2,)]),
        (2, "disaggregation={prefill: 1, decode: 2}", []),
        (4, "parallel.data={max: 3}", [()]),
    ],
)
def test_the_layouts_that_fit(monkeypatch, tiny, cores, overrides, expected):
    assert [tuple(each.values()) for each in fitting(monkeypatch, tiny, cores, *overrides.split("|"))[1]] == expected


@pytest.mark.parametrize(
    ("workload", "best"),
    [
        ("{input_len: 900, output_len: 8}", {3, 4}),
        pytest.param("{input_len: 130, output_len: 300}", {1, 2}, marks=pytest.mark.slow),
    ],
)
def test_the_simulator_leaves_no_split_and_the_two_splits_that_suit_the_workload(monkeypatch, tiny, workload, best):
    given = ["disaggregation={prefill: 2, decode: 3}", f"workload={workload}", "slo.p99_e2e=30s"]
    recipe, found = fitting(monkeypatch, tiny, 5, *given)
    monkeypatch.setattr(splits, "calibrate", lambda *_: (calibration(), []))
    monkeypatch.setattr(splits, "MIN_SIMULATED_REQUESTS", 8)
    monkeypatch.setattr(splits, "time", SimpleNamespace(monotonic=lambda: float("inf")))  # a slow machine gets as far
    trial_server = SimpleNamespace(serve=lambda _: None, widest_limits=lambda: None)
    observer = SimpleNamespace(note=print)
    trial_server.undisturbed = lambda measure: measure()
    context = SimpleNamespace(recipe=recipe, trial_server=trial_server, observer=observer, budget_s=600, seed=0)
    context.traffic = scenario(f"workload={workload}").traffic
    assert {each["disaggregation.prefill"] for each in splits.without_poor_splits(context, {}, found)} == {0, *best}
