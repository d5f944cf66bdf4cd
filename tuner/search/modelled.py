"""Judges the settings of tune's own engine by simulation, which real trials correct."""

import math
import statistics
import time
from collections.abc import Sequence

from tune.tuner.bench.client import Result
from tune.tuner.bench.metrics import latencies, percentile_of
from tune.tuner.certify.attempt import pace_of
from tune.tuner.certify.evidence import PLANNED_USAGE
from tune.tuner.certify.sequential_test import SequentialTest, SloResult, risk_of
from tune.tuner.recipe.slo import Slo
from tune.tuner.search.advice import what_would_help
from tune.tuner.search.goal import Candidate
from tune.tuner.search.method import Choice, Context, Point
from tune.tuner.search.screening import MARGIN_ACROSS_BUILDS, Screening, screen
from tune.tuner.search.space import Settings, Space, cores_of
from tune.tuner.search.space_forecasts import Predictor
from tune.tuner.search.study import Proposal, Trial
from tune.tuner.simulate.forecast import Forecast, exact
from tune.tuner.simulate.simulator import simulate
from tune.tuner.trial.probe import MIN_REQUESTS, Probe, probe

# Shares of the budget:
_SCREENING, _TRIAL, _CHOOSING = 0.25, 0.02, 0.08
_LEAST_CERTIFYING = 0.5
_SHORTLIST, _MAX_TRIALS = 3, 8
_MARGIN = 1.05  # a smaller gain is within the simulator's error
_REMATCHES, _STUDENT_T = 4, 2.35  # one-sided 95%
_PRIOR_REQUESTS = 100  # a trial's bias counts by its requests against this many that showed none
_OTHER_RATES, _HOPEFUL = (1.0, 0.85, 1.2, 0.7), 1.5
_CURVE = (0.1, 0.4, 0.7, 1.0, 1.25)  # shares of the winner's rate


class Modelled:
    def __init__(self, context: Context) -> None:
        self._c, self._predictor = context, Predictor(context)
        self._screening = context.study.recall("screening", Screening) or Screening([], {})
        self._trial_s = min(max(_TRIAL * context.budget_s, 3.0), 20.0)
        self._choosing_s = min(_CHOOSING * context.budget_s, 50.0)

    def shortlist(self, deadline: float) -> list[Settings] | None:
        c = self._c
        if not self._screening.candidates:
            c.observer.stage("Calibrating")
            self._predictor.require_a_floor(deadline)
            c.observer.stage("Simulating")
            start = time.monotonic()
            self._screening = screen(c, self._predictor, min(deadline, start + _SCREENING * c.budget_s))
            for candidate in self._screening.candidates:
                c.study.tell(Proposal(candidate.settings), candidate.qps)
            c.study.note("screening", self._screening)
            c.observer.note(
                f"{len(self._screening.candidates)} settings in {time.monotonic() - start:.0f} s: your recipe should "
                f"carry {self._own.qps:.3g} requests/s, and the best {self._leader.qps:.3g}."
            )
        better = [each for each in self._screening.candidates if c.goal.beats(each, self._own, _MARGIN)]
        if self._leader not in better:
            c.observer.note("No setting makes a difference that a trial could show.")
            return None
        # Equal rates come from limits that never bind. Of those, the first differs least from the recipe.
        distinct = {each.qps: each for each in reversed(better)}.values()
        first, *rest = _varied([self._leader, *sorted(distinct, key=c.goal.rank, reverse=True)], c.space)
        return [first, c.space.own, *rest[: _SHORTLIST - 1]]

    def certifying_s(self, end: float) -> float:
        """Even where time is short, the leader and the recipe get their trials."""
        c, qps = self._c, self._c.goal.qps or 0.7 * self._leader.qps
        run = self._predictor.forecast(self._leader.settings, effort=4).run(qps)
        needed_s = _standing(run, c.recipe.slos).requests_needed(usage=PLANNED_USAGE) / pace_of(run)
        two_trials_s = 2.6 * self._trial_length_s + c.stage.restart_s(self._leader.settings)
        most_s = end - time.monotonic() - two_trials_s - self._choosing_s
        return max(min(needed_s, most_s), _LEAST_CERTIFYING * c.budget_s) + self._choosing_s

    def dismiss(self, settings: Settings) -> float | None:
        """A proposal has to beat the best settings that have worked, and to differ from those tried in effect."""
        if not self._predictor.is_calibrated(settings):
            return 0.0
        worked = [trial.settings for trial in self._c.study.trials if not trial.error]
        holders = [each for each in self._screening.candidates if each.settings in worked] or [self._own]
        known = {each.qps for each in self._screening.candidates if each.qps == self._leader.qps or each in holders}
        candidate = Candidate(settings, self._predictor.capacity(settings, self._leader.qps))
        promising = candidate.qps not in known and self._c.goal.beats(
            candidate, max(holders, key=self._c.goal.rank), _MARGIN
        )
        return None if promising and len(self._c.study.trials) < _MAX_TRIALS else candidate.qps

    def trial(self, settings: Settings, deadline: float) -> Trial | None:
        """All candidates get the same requests at the same moments, a little below the leader's limit."""
        c, qps = self._c, self._trial_qps
        if time.monotonic() + c.stage.restart_s(settings) + self._trial_length_s > deadline:
            return None
        server = c.stage.serve(settings)
        done = c.stage.undisturbed(
            lambda: probe(server, c.traffic, c.recipe.slos, qps, self._trial_s, c.seed, deadline)
        )
        if not done:
            return None
        (measured, results), steps = done, server.take_timings()
        if not (calibration := self._predictor.calibration(settings)):
            return Trial(settings, 0.0, [measured])
        samples = [result.sample for result in results if result.sample]
        arrivals, recipe = [result.due - results[0].due for result in results], c.recipe.changed(settings)
        predicted = simulate(calibration, recipe, samples, arrivals, c.seed)
        # The machine's speed at this moment is no merit of the settings, so the bias is what remains beyond it.
        replayed = simulate(calibration, recipe, samples, arrivals, c.seed, calibration.cost.slowness(steps))
        ended = [index for index, result in enumerate(results) if not result.error]
        bias = {
            slo.name: _bias(slo, [results[i] for i in ended], [replayed[i] for i in ended]) for slo in c.recipe.slos
        }
        predicted_s = Probe.of(qps, [predicted[i] for i in ended], c.recipe.slos).measured_s if ended else {}
        failed = any(math.isinf(figure) for figure in measured.measured_s.values())
        capacity = 0.0 if failed else self._predictor.forecast(settings, bias=bias).capacity(guess=self._leader.qps)
        return Trial(settings, capacity, [measured], None, predicted_s, bias, steps)

    def choose(self, deadline: float, end: float) -> Choice:
        c, deadline = self._c, min(time.monotonic() + self._choosing_s, end)
        self._predictor.correct(c.study.trials)
        winner = self._winner(time.monotonic() + self._choosing_s / 3)
        before, after = (self._predictor.forecast(each, 100, 6, deadline=deadline) for each in (c.space.own, winner))
        screened = next((each.qps for each in self._screening.candidates if each.settings == winner), self._leader.qps)
        capacity = after.capacity(exact, screened)
        own = Candidate(c.space.own, capacity)
        if winner != c.space.own:
            is_known = self._predictor.calibration(c.space.own)
            own = Candidate(c.space.own, before.capacity(exact, self._own.qps) if is_known else 0.0)
            if not c.goal.beats(Candidate(winner, capacity), own, 1.0):  # in these longer runs
                winner, after, capacity = own.settings, before, own.qps
        qps = c.goal.qps or (self._certifiable_rate(after, capacity, end) if capacity else after.saturated_qps / 20)
        drawn_by = min(time.monotonic() + self._choosing_s / 5, end)
        drawn = {"after": winner} | ({"before": c.space.own} if winner != c.space.own else {})
        curves = {name: self._curve(settings, capacity, drawn_by) for name, settings in drawn.items()}
        is_stuck = winner == c.space.own or capacity < (c.goal.qps or 0)
        advice = what_would_help(self._predictor.forecast(winner, deadline=end)) if is_stuck else []
        fallback = None
        if c.goal.qps and cores_of(c.recipe.changed(winner)) < cores_of(c.recipe):
            settings = winner | {"device.threads": c.recipe.device.threads}
            fallback = Candidate(settings, self._predictor.capacity(settings, own.qps, deadline=end))
        effects = self._screening.effects
        return Choice(own, Candidate(winner, capacity), qps, fallback, curves=curves, effects=effects, advice=advice)

    @property
    def _trial_qps(self) -> float:
        return self._c.goal.qps or 0.85 * self._leader.qps

    @property
    def _trial_length_s(self) -> float:
        return max(self._trial_s, MIN_REQUESTS / self._trial_qps)

    @property
    def _own(self) -> Candidate:
        return self._screening.candidates[0]

    @property
    def _leader(self) -> Candidate:
        return self._screening.leader or self._own

    def _winner(self, deadline: float) -> Settings:
        """Only settings that have run for real can win; or, if there was no time for any, the simulator's best."""
        c, trials = self._c, self._c.study.trials
        ran = [trial.settings for trial in trials if trial.qps] if trials else [self._leader.settings]
        if not (challengers := [settings for settings in ran if settings != c.space.own]):
            return c.space.own

        def rated(settings: Settings, seed: int, guess: float) -> Candidate:
            return Candidate(settings, self._predictor.capacity(settings, guess, seed, deadline))

        def margin_of(candidate: Candidate) -> float:
            return _MARGIN if self._predictor.is_same_build(candidate.settings, c.space.own) else MARGIN_ACROSS_BUILDS

        best, *others = (rated(settings, 0, self._leader.qps) for settings in challengers)
        for other in others:
            best = other if c.goal.rank(other, 1.02 * margin_of(other)) > c.goal.rank(best, margin_of(best)) else best
        # The best was picked on these arrivals, so it meets the recipe on others.
        pairs = [
            (rated(best.settings, seed, best.qps).qps, rated(c.space.own, seed, self._own.qps).qps)
            for seed in range(1, _REMATCHES + 1)
        ]
        new, old = (statistics.fmean(side) for side in zip(*pairs, strict=True))
        noise = _STUDENT_T * statistics.stdev(a - b for a, b in pairs) / math.sqrt(_REMATCHES)
        wins = new and c.goal.beats(
            Candidate(best.settings, new),
            Candidate(c.space.own, old),
            max(margin_of(best), new / max(new - noise, 1e-9)),
        )
        return best.settings if wins else c.space.own

    def _certifiable_rate(self, forecast: Forecast, capacity: float, end: float) -> float:
        """Where time is short, a pass may be likelier with fewer late requests, or with more requests."""
        usual, outlooks = forecast.rate_with_headroom(capacity), {}
        for qps in (min(usual * share, 0.9 * capacity) for share in _OTHER_RATES):
            run = forecast.run(qps)
            outlooks[qps] = _standing(run, forecast.recipe.slos).outlook(pace_of(run) * (end - time.monotonic()))
            if outlooks[qps] >= -math.log(risk_of(0)) or time.monotonic() > forecast.deadline:
                break
        # If no rate is likely to pass in time, the next command may as well try the usual one.
        best = max(outlooks, key=outlooks.__getitem__)
        return best if outlooks[best] > _HOPEFUL else usual

    def _curve(self, settings: Settings, capacity: float, deadline: float) -> list[Point]:
        if not (capacity and self._predictor.calibration(settings)):
            return []
        forecast = self._predictor.forecast(settings, 100)
        rates = (share * capacity for share in _CURVE if time.monotonic() < deadline)
        return [Point(qps, Probe.of(qps, forecast.run(qps), self._c.recipe.slos).measured_s) for qps in rates]


def _varied(ranked: Sequence[Candidate], space: Space) -> list[Settings]:
    """Puts off whatever only adds changes to better settings, so that one bad value cannot sink a whole shortlist."""
    first: list[Settings] = []
    later: list[Settings] = []
    for settings in (each.settings for each in ranked):
        if settings not in first + later:
            extends = any(space.changes(better).items() <= settings.items() for better in first)
            (later if extends else first).append(settings)
    return first + later


def _standing(run: Sequence[Result], slos: Sequence[Slo]) -> SloResult:
    judge = SequentialTest(slos, risk_of(0))
    for result in run:
        judge.add(result)
    return judge.look()


def _bias(slo: Slo, measured: Sequence[Result], simulated: Sequence[Result]) -> float:
    """Compares as high a percentile as a short run can carry."""
    real, made = (
        [value for result in side for value in latencies(result, slo.metric)] for side in (measured, simulated)
    )
    if not (real and made):
        return 1.0
    percentile = slo.percentile and min(slo.percentile, max(50.0, 100 - 500 / len(real)))
    ratio = percentile_of(real, percentile) / percentile_of(made, percentile)
    return float(ratio ** (len(measured) / (len(measured) + _PRIOR_REQUESTS))) if 0 < ratio < math.inf else 1.0
