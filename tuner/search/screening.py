"""Simulates its way through a space, one knob at a time."""

import functools
import time

from msgspec import Struct

from tune.tuner.search.goal import Candidate
from tune.tuner.search.method import Context
from tune.tuner.search.space import Settings, cores_of, is_live
from tune.tuner.search.space_forecasts import Predictor
from tune.tuner.simulate.simulator import is_simulated

_MARGIN = 1.02  # a knob keeps its value against a smaller gain
MARGIN_ACROSS_BUILDS = 1.25  # which are timed at different moments, while the machine's speed drifts
_BUSY_SERVER = 0.1  # the share of a core that the API server must need, for leaving it one to pay


class Screening(Struct, frozen=True):
    candidates: list[Candidate]  # the recipe's own first
    effects: dict[str, list[Candidate]]
    leader: Candidate | None = None


def screen(context: Context, predictor: Predictor, deadline: float) -> Screening:
    """All settings get the same arrivals, so two whose limits never bind come out exactly equal."""
    space, goal = context.space, context.goal
    candidates: list[Candidate] = []
    effects: dict[str, list[Candidate]] = {}

    def rate(settings: Settings, guess: float) -> Candidate:
        if not (known := next((each for each in candidates if each.settings == settings), None)):
            predictor.calibrate(settings, deadline)
            candidates.append(known := Candidate(settings, predictor.capacity(settings, guess, deadline=deadline)))
        return known

    def is_affordable(settings: Settings) -> bool:
        if predictor.is_calibrated(settings):
            return time.monotonic() < deadline
        in_time = time.monotonic() + context.stage.startup_s + predictor.calibration_s < deadline
        return in_time and not _only_loses_cores(context, predictor, settings, leader)

    own = leader = rate(space.own, 0.0)
    if is_affordable(space.nearest_own):
        leader = rate(space.nearest_own, own.qps)
    # The token budget matters most, and a calibration costs most.
    names = sorted(space.choices, key=lambda name: ("batched" not in name, not is_live(name), not is_simulated(name)))
    for name in [*names, *filter(is_live, names)]:  # these interact, so they get a second pass
        tried = [leader.settings | {name: value} for value in space.choices[name]]
        row = [rate(settings, leader.qps) for settings in tried if is_affordable(settings)]
        effects[name] = max(effects.get(name, []), row, key=_spread)
        margin = _MARGIN if is_simulated(name) else _MARGIN * MARGIN_ACROSS_BUILDS
        best = max(row, key=functools.partial(goal.rank, margin=margin), default=leader)
        if goal.beats(best, leader, margin):
            leader = best
    return Screening(
        candidates,
        {name: row for name, row in effects.items() if len(row) > 1},
        leader if goal.beats(leader, own, 1) else own,
    )


def _only_loses_cores(context: Context, predictor: Predictor, settings: Settings, leader: Candidate) -> bool:
    """Giving up half the cores cannot raise the rate, unless the API server is short of them."""
    cores, now = (cores_of(context.recipe.changed(each)) for each in (settings, leader.settings))
    calibration = predictor.calibration(leader.settings)
    if context.goal.qps or "device.threads" in context.recipe.search.space or not calibration:
        return False
    return now <= 4 and 2 * cores <= now and calibration.request_s * leader.qps < _BUSY_SERVER


def _spread(row: list[Candidate]) -> tuple[int, float]:
    rates = [each.qps for each in row] or [0.0]
    return len(row), max(rates) - min(rates)
