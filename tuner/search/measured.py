"""Judges settings by measurement alone, for a server that cannot be simulated."""

import math
import time

from tune.engine.errors import ConfigError, EngineError
from tune.tuner.recipe.slo import format_duration
from tune.tuner.search import layouts, splits
from tune.tuner.search.goal import Candidate
from tune.tuner.search.method import Choice, Context
from tune.tuner.search.space import Settings
from tune.tuner.search.study import Trial
from tune.tuner.simulate.forecast import interpolated
from tune.tuner.trial.idle_latency import REFUSE_WITHIN_S, IdleLatency, OutOfReach, undisturbed_floor
from tune.tuner.trial.probe import Probe, probe
from tune.tuner.trial.server import Server

_CERTIFYING_SHARE = 0.55  # of the budget
_PROBES_IN_A_BUDGET, _PROBES_IN_A_TRIAL = 45, 2.5
_FIRST_LAYOUTS = 8
_MARGIN = 1.2  # rates closer than this cannot be told apart by short runs
_LOWEST_LOAD = 0.02  # of the time that the server is busy; a lower rate would show nothing new
_CERTIFIED_SHARE = 0.6  # of the rate at which short runs miss


class Measured:
    def __init__(self, context: Context, fitting_layouts: list[Settings] | None = None) -> None:
        self._c, self._start, self._layouts = context, time.monotonic(), fitting_layouts
        self._probe_s = min(context.budget_s / _PROBES_IN_A_BUDGET, 120)
        self._floor = context.study.recall("floor", IdleLatency)
        self._working = context.study.recall("working settings", Settings) or context.space.own  # those of the floor

    def shortlist(self, deadline: float) -> list[Settings]:
        c = self._c
        self._floor = self._floor or self._find_floor(deadline)
        c.study.note("working settings", self._working)
        c.study.note("floor", self._floor)
        if c.stage.startup_s:
            trial_s = c.stage.startup_s + _PROBES_IN_A_TRIAL * self._probe_s
            trials = int((deadline - self.certifying_s(deadline) - time.monotonic()) / trial_s)
            c.observer.note(
                f"A start takes {format_duration(c.stage.startup_s)}, so the budget buys about {max(trials, 0)} "
                f"restarts, for {c.space.size:,} possible settings."
            )
        if self._layouts is None:
            return [self._working]
        c.observer.note(f"This machine fits {len(self._layouts)} of the layouts.")
        self._layouts = c.study.recall("layouts", list[Settings]) or splits.screened(c, self._working, self._layouts)
        c.study.note("layouts", self._layouts)
        others = (settings for layout in self._layouts if (settings := self._working | layout) != self._working)
        return [self._working, *others][:_FIRST_LAYOUTS]

    def certifying_s(self, end: float) -> float:
        return _CERTIFYING_SHARE * self._c.budget_s

    def dismiss(self, settings: Settings) -> float | None:
        if self._layouts is None:
            return None
        is_known = any(layout.items() <= settings.items() for layout in self._layouts)
        return None if is_known and not layouts.is_crowded(self._c.recipe.changed(settings)) else 0.0

    def trial(self, settings: Settings, deadline: float) -> Trial | None:
        """A challenger starts just above the best rate so far, and is out if it misses that."""
        assert self._floor
        c, best = self._c, max((trial.qps for trial in self._c.study.trials), default=0.0)
        deadline -= self._rematch_s() if best else 0
        if time.monotonic() + c.stage.restart_s(settings) + self._probe_s > deadline:
            return None
        server, probes = c.stage.serve(settings), list[Probe]()
        qps, low, high = best * _MARGIN or 0.5 / self._floor.request_s, 0.0, math.inf
        while done := self._probe(server, qps, c.seed, deadline):
            probes.append(done)
            low, high = (qps, high) if done.met else (low, qps)
            if high <= max(low, best) * _MARGIN * 1.01 or high * self._floor.request_s < _LOWEST_LOAD:
                break
            qps = math.sqrt(low * high) if low and high < math.inf else low * (_MARGIN**2 if best else 2) or high / 2
        return Trial(settings, _capacity(probes, best), probes) if probes else None

    def choose(self, deadline: float, end: float) -> Choice:
        assert self._floor
        c = self._c
        tried = [Candidate(trial.settings, trial.qps) for trial in c.study.trials if not trial.error]
        own = next((each for each in tried if each.settings == c.space.own), Candidate(c.space.own, 0.0))
        best = max(tried, key=c.goal.rank, default=own)
        if not best.qps:
            best = Candidate(self._working, 0.0)
        elif not (c.goal.beats(best, own, _MARGIN) and (not own.qps or self._wins_again(best, own, deadline))):
            best = own
        effects = {name: tried for name, values in c.space.choices.items() if len(values) > 1}
        return Choice(
            own,
            best,
            c.goal.qps or _CERTIFIED_SHARE * best.qps or 0.1 / self._floor.request_s,
            is_estimated=bool(tried),
            effects=effects if tried else {},
        )

    def _find_floor(self, deadline: float) -> IdleLatency:
        """If the recipe's own values miss an SLO when idle, each other value gets a chance, for a short while."""
        c, floors = self._c, list[IdleLatency]()
        others = [c.space.nearest_own | {name: value} for name, values in c.space.choices.items() for value in values]
        for settings in [c.space.own, *(each for each in others if each != c.space.own and self.dismiss(each) is None)]:
            spent_s = time.monotonic() - self._start - c.stage.lost_s
            if floors and spent_s + c.stage.startup_s > REFUSE_WITHIN_S:
                break
            try:
                server = c.stage.serve(settings)
                floors.append(undisturbed_floor(c.stage, server, c.traffic, c.recipe.slos, deadline))
            except (ConfigError, EngineError):
                if not floors:
                    raise
            if not floors[-1].missed:
                self._working = settings
                return floors[-1]
        raise OutOfReach.with_best_of(floors, c.recipe.slos)

    def _wins_again(self, best: Candidate, own: Candidate, deadline: float) -> bool:
        """The leader was picked for a good run, so both face new arrivals. Without the time, it must lead by far."""
        c, probes = self._c, []
        for settings in (own.settings, best.settings):
            in_time = time.monotonic() + c.stage.restart_s(settings) + self._probe_s < deadline
            try:
                probes.append(in_time and self._probe(c.stage.serve(settings), best.qps, c.seed + 1, deadline))
            except (ConfigError, EngineError) as error:
                c.observer.note(f"In the rematch, {'your recipe' if not probes else 'the leader'} failed: {error}")
                return not probes
        held, challenged = probes
        if not (held and challenged):
            return c.goal.beats(best, own, _MARGIN**2)
        wins = not held.met and (challenged.met or challenged.requests > held.requests)
        c.observer.note(f"On new arrivals the leader {'beat' if wins else 'did not beat'} your recipe again.")
        return wins

    def _rematch_s(self) -> float:
        return 2 * (self._c.stage.startup_s + self._probe_s)

    def _probe(self, server: Server, qps: float, seed: int, deadline: float) -> Probe | None:
        server.settle(deadline)
        c = self._c
        done = c.stage.undisturbed(lambda: probe(server, c.traffic, c.recipe.slos, qps, self._probe_s, seed, deadline))
        return done[0] if done else None


def _capacity(probes: list[Probe], best: float) -> float:
    """A challenger that lost is ranked by the rate at which it would just have met the SLOs, roughly."""
    met = max((each for each in probes if each.met), key=lambda each: each.qps, default=None)
    missed = min((each for each in probes if not each.met), key=lambda each: each.qps, default=None)
    if met and missed and missed.strain > 1:
        return interpolated((met.qps, met.strain), (missed.qps, missed.strain))
    return met.qps if met else best / max(probes[0].strain, _MARGIN)
