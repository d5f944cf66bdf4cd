"""The layouts and splits that a search chooses among."""

from types import SimpleNamespace

import pytest

from support.costs import calibration, forecast
from tune.tuner.bench.metrics import statistic
from tune.tuner.recipe import files
from tune.tuner.search import layouts, splits
from tune.tuner.search.space import Space


def fitting(monkeypatch, model, cores, *overrides):
    monkeypatch.setattr(layouts, "most_workers", lambda _: cores)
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


def test_in_simulation_a_split_keeps_long_prompts_out_of_the_gaps_and_delays_their_first_token():
    workload = "workload={input_len: 1000, output_len: 50}"
    plain, split = (
        forecast(workload, each, count=60).run(0.5) for each in ("parallel.data=1", "disaggregation.prefill=1")
    )
    assert statistic(plain, "itl", 99) > 0.4 and statistic(split, "itl", 99) < 0.03
    # Alone: two steps for 993 tokens and one for the last 8, and transfers in between.
    assert 1.011 + 0.017 < min(each.chunks[0] - each.due for each in split) < 1.05
    assert {each.cached_tokens for each in split} == {0}


@pytest.mark.parametrize(
    ("workload", "best"), [("{input_len: 900, output_len: 8}", {3, 4}), ("{input_len: 130, output_len: 300}", {1, 2})]
)
def test_the_simulator_leaves_no_split_and_the_two_splits_that_suit_the_workload(monkeypatch, tiny, workload, best):
    given = ["disaggregation={prefill: 2, decode: 3}", f"workload={workload}", "slo.p99_e2e=30s"]
    recipe, found = fitting(monkeypatch, tiny, 5, *given)
    monkeypatch.setattr(splits, "calibrate", lambda *_: (calibration(), []))
    monkeypatch.setattr(splits, "FEWEST", 8)
    monkeypatch.setattr(splits, "time", SimpleNamespace(monotonic=lambda: float("inf")))  # a slow machine gets as far
    stage, observer = SimpleNamespace(serve=lambda _: None, widest_limits=lambda: None), SimpleNamespace(note=print)
    stage.undisturbed = lambda measure: measure()
    context = SimpleNamespace(recipe=recipe, stage=stage, observer=observer, budget_s=600, seed=0)
    context.traffic = forecast(f"workload={workload}").traffic
    assert {each["disaggregation.prefill"] for each in splits.screened(context, {}, found)} == {0, *best}
