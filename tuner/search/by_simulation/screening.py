"""Screening: a coordinate search through the space, in simulation, one knob at a time."""

import functools
import time

from tune.tuner.search.by_simulation.space_simulator import SpaceSimulator
from tune.tuner.search.goal import Candidate
from tune.tuner.search.space import FORMAT_KNOBS, POLICY, cores_of
from tune.tuner.search.state import Screening
from tune.tuner.search.strategy import SearchContext
from tune.tuner.simulate.simulator import is_simulated
from tune.tuner.trial.settings import Settings, is_live

MARGIN_WITHIN_SCREENING = 1.02  # a knob keeps its value against a smaller gain
MARGIN_ACROSS_VARIANTS = 1.25  # they are calibrated at different moments, while the machine's speed drifts
_SHARE_FOR_BATCH_LIMITS = 0.5  # of the time, so that they leave some for the policy and the formats
_BUSY_API_SERVER_CORES = 0.1  # what the API server must need, for leaving it a core to pay


def screen(context: SearchContext, simulator: SpaceSimulator, deadline: float, formats_deadline: float) -> Screening:
    """Simulates each value of each knob in turn, with the best values so far of the other knobs.

    All settings get the same arrivals, so two whose limits never bind come out exactly equal. Number formats come
    last, and have until the later `formats_deadline`.
    """
    space, goal = context.space, context.goal
    limits_deadline = deadline - (1 - _SHARE_FOR_BATCH_LIMITS) * (deadline - time.monotonic())
    candidates: list[Candidate] = []
    effects: dict[str, list[Candidate]] = {}

    def deadline_for(knob: str) -> float:
        return formats_deadline if knob in FORMAT_KNOBS else deadline

    def evaluate(settings: Settings, guess: float, knob: str = "") -> Candidate:
        for known in candidates:
            if known.settings == settings:
                return known
        simulator.calibrate(settings, deadline_for(knob))
        candidates.append(Candidate(settings, simulator.capacity(settings, guess, deadline=deadline_for(knob))))
        return candidates[-1]

    def is_affordable(settings: Settings, knob: str = "") -> bool:
        if simulator.has_tried_variant(settings):
            return time.monotonic() < (limits_deadline if is_live(knob) and knob != POLICY else deadline_for(knob))
        has_time = time.monotonic() + context.trial_server.startup_s + simulator.calibration_s < deadline_for(knob)
        return has_time and not _only_loses_cores(context, simulator, settings, leader)

    own = leader = evaluate(space.own, 0.0)
    if is_affordable(space.nearest_own):
        leader = evaluate(space.nearest_own, own.qps)
    # First the token budget, which matters most. Last the knobs that need a calibration, which cost most.
    knobs = sorted(space.choices, key=lambda knob: ("batched" not in knob, not is_live(knob), not is_simulated(knob)))
    batch_limits = [knob for knob in knobs if is_live(knob) and knob != POLICY]
    formats = [knob for knob in knobs if knob in FORMAT_KNOBS]
    others = [knob for knob in knobs if knob not in (*batch_limits, POLICY, *formats)]
    # The limits interact, so they get a second pass. Only then is the best fixed budget set against the other policy.
    for knob in [*batch_limits, *batch_limits, *space.choices.keys() & {POLICY}, *others, *formats]:
        variations = [simulator.nearest_valid(leader.settings | {knob: value}) for value in space.choices[knob]]
        if knob == POLICY:  # limits that suit a fixed budget would only hem the slo policy in
            own_limits = {name: space.nearest_own[name] for name in batch_limits}
            variations = [each | own_limits if each[POLICY] == "slo" else each for each in variations]
        evaluated = [evaluate(settings, leader.qps, knob) for settings in variations if is_affordable(settings, knob)]
        effects[knob] = max(effects.get(knob, []), evaluated, key=_informativeness)
        margin = MARGIN_WITHIN_SCREENING if is_simulated(knob) else MARGIN_WITHIN_SCREENING * MARGIN_ACROSS_VARIANTS
        best = max(evaluated, key=functools.partial(goal.rank, margin=margin), default=leader)
        if goal.beats(best, leader, margin):
            leader = best
    return Screening(
        candidates=candidates,
        effects={knob: evaluated for knob, evaluated in effects.items() if len(evaluated) > 1},
        leader=leader if goal.beats(leader, own, 1) else own,
    )


def _only_loses_cores(context: SearchContext, simulator: SpaceSimulator, settings: Settings, leader: Candidate) -> bool:
    """Whether the settings give up half of a few cores, which can pay only if the API server is short of them."""
    calibration = simulator.calibration(leader.settings)
    if context.goal.qps or "device.threads" in context.recipe.search.space or not calibration:
        return False
    cores = cores_of(context.recipe.changed(settings))
    leader_cores = cores_of(context.recipe.changed(leader.settings))
    api_server_cores = calibration.request_s * leader.qps
    return leader_cores <= 4 and 2 * cores <= leader_cores and api_server_cores < _BUSY_API_SERVER_CORES


def _informativeness(candidates: list[Candidate]) -> tuple[int, float]:
    """Of two passes over a knob, the report shows the one with more values, and then with the wider range."""
    capacities = [each.qps for each in candidates] or [0.0]
    return len(candidates), max(capacities) - min(capacities)
