"""The search strategy that simulates the space, and corrects the simulator with a few real trials."""

import math
import statistics
import time
from collections.abc import Sequence

from msgspec.structs import replace

from tune.tuner.bench.acceptance import Acceptance
from tune.tuner.search.advice import what_would_help
from tune.tuner.search.by_simulation.first_rate import certifiable_rate, certifying_s
from tune.tuner.search.by_simulation.report_estimates import ReportEstimates
from tune.tuner.search.by_simulation.screening import MARGIN_ACROSS_VARIANTS, MARGIN_WITHIN_SCREENING, screen
from tune.tuner.search.by_simulation.space_simulator import FINAL_SEED_OFFSET, SpaceSimulator
from tune.tuner.search.by_simulation.trial_comparison import RealRun, compare_with_simulation
from tune.tuner.search.goal import Candidate
from tune.tuner.search.space import SPECULATION, Space, cores_of
from tune.tuner.search.state import Screening, Selection, Trial
from tune.tuner.search.strategy import SearchContext
from tune.tuner.search.study import Proposal
from tune.tuner.simulate.scenario import Scenario, exact_statistic
from tune.tuner.simulate.simulator import is_simulated
from tune.tuner.trial.probe import MIN_PROBE_REQUESTS
from tune.tuner.trial.settings import Settings

# Shares of the budget:
_SCREENING_SHARE = 0.25
_FORMATS_SHARE = 0.12  # beyond that, for calibrating smaller formats
_TRIAL_SHARE = 0.02  # for each
_SELECTING_SHARE = 0.08
_MIN_CERTIFYING_SHARE = 0.5

_SHORTLIST_LEN = 3  # beside the recipe's own settings
_MAX_TRIALS = 8
_MAX_EXTERNAL_TRIALS = 4  # each but the recipe's takes a slow restart, and so does the certification
_MARGIN = 1.05  # a smaller gain is within the simulator's error
_TRIAL_LOAD = 0.85  # a trial's rate, as a share of the leader's capacity
_LIGHT_LOAD = 0.05  # of the saturated rate
_EXPECTED_CERTIFYING_LOAD = 0.7  # the same for the certification, to plan its time by
# The best settings meet the recipe on this many new sets of arrivals, and must win a paired t-test (one-sided 95%).
_NUM_REMATCHES = 4
_STUDENT_T = 2.35
_MAX_SELECTING_S = 100.0
# The final estimates come from longer runs, since one rare burst of arrivals can fill a short run's late share and so
# lower the certification's first rate. They are at least so many times as long, or once for so many seconds to select.
_MIN_FINAL_LENGTH_FACTOR = 6
_SELECTING_S_PER_LENGTH = 6.0


class SimulationStrategy:
    """A SearchStrategy that ranks settings in the simulator, and gives real trials only to the most promising.

    The `leader` is the best candidate of the screening. The `winner` is what is selected after the trials.
    """

    def __init__(self, context: SearchContext) -> None:
        self._context = context
        self._simulator = SpaceSimulator(context)
        self._probe_s = min(max(_TRIAL_SHARE * context.budget_s, 3.0), 20.0)
        self._selecting_s = min(_SELECTING_SHARE * context.budget_s, _MAX_SELECTING_S)
        self._final_length_factor = max(_MIN_FINAL_LENGTH_FACTOR, round(self._selecting_s / _SELECTING_S_PER_LENGTH))

    def shortlist(self, end: float) -> list[Settings]:
        """Speculation gets a trial on top of the best settings, since only real text shows what it gains."""
        context = self._context
        if context.study.state.screening is None:
            self._calibrate_and_screen(end)
        own = context.space.own
        if not self.has_more_to_find():
            context.observer.note("In simulation, no setting makes a difference that a trial could show.")
            return [own, *(own | change for change in context.speculations)]
        better = [each for each in self._screening.candidates if context.goal.beats(each, self._own, _MARGIN)]
        # Equal capacities come from limits that never bind. Of those, the first differs least from the recipe.
        distinct = {each.qps: each for each in reversed(better)}.values()
        ranked = [self._leader, *sorted(distinct, key=context.goal.rank, reverse=True)]
        first, *rest = _diverse_first(ranked, context.space)
        return [own, first, *(first | change for change in context.speculations), *rest[: _SHORTLIST_LEN - 1]]

    def has_more_to_find(self) -> bool:
        return self._context.goal.beats(self._leader, self._own, _MARGIN)

    def reserved_s(self, end: float) -> float:
        """Simulates a certification to see how long it needs. But the first trials get their time."""
        context = self._context
        qps = context.goal.qps or _EXPECTED_CERTIFYING_LOAD / _TRIAL_LOAD * self._trial_qps
        scenario = self._simulator.scenario(self._leader.settings, length_factor=4)
        needed_s = certifying_s(scenario.run(qps), scenario.recipe)
        num_trials = 2 + len(context.speculations)
        trials_s = 1.3 * num_trials * (self._trial_s + context.trial_server.startup_s)  # with 30% to spare
        available_s = end - time.monotonic() - trials_s - self._selecting_s
        return max(min(needed_s, available_s), _MIN_CERTIFYING_SHARE * context.budget_s) + self._selecting_s

    def capacity_if_not_worth_a_trial(self, settings: Settings) -> float | None:
        """To get a trial, settings must beat in simulation the best that have run, and differ from them in effect."""
        goal, trials = self._context.goal, self._context.study.trials
        if not self._simulator.has_tried_variant(settings):
            return 0.0
        have_run = [trial.settings for trial in trials if not trial.error]
        incumbents = [each for each in self._screening.candidates if each.settings in have_run] or [self._own]
        candidate = Candidate(settings, self._simulator.capacity(settings, self._leader.qps))
        is_new = all(candidate.qps != each.qps for each in (self._leader, *incumbents))
        is_better = goal.beats(candidate, max(incumbents, key=goal.rank), _MARGIN)
        return None if is_new and is_better and self._may_try_more else candidate.qps

    def run_trial(self, settings: Settings, deadline: float) -> Trial | None:
        """Runs one probe, and estimates the capacity with its bias. All settings get the same requests and arrivals."""
        context = self._context
        if not (self._may_try_more and context.has_time_for(settings, self._trial_s, deadline)):
            return None
        server = context.trial_server.serve(settings)
        speculates = settings.get(SPECULATION, "none") != "none"
        before = Acceptance.of_server(server.target) if speculates else None
        probed = context.probe(server, self._trial_qps, self._probe_s, context.seed, deadline)
        if not probed:
            return None
        probe, results = probed
        acceptance = Acceptance.of_server(server.target).since(before) if before else None
        calibration = self._simulator.calibration(settings)
        if not calibration:
            return Trial(settings=settings, probes=[probe])
        recipe = self._simulator.simulated_recipe(settings)
        run = RealRun(probe=probe, results=results, steps=server.take_timings(), acceptance=acceptance)
        trial = compare_with_simulation(settings, run, recipe, calibration, context.seed)
        has_failed_requests = any(map(math.isinf, probe.measured_s.values()))
        if has_failed_requests and not recipe.scheduler.shed:
            return trial
        return replace(trial, qps=self._simulator.scenario(settings, trial=trial).capacity(guess=self._leader.qps))

    def select(self, trials_deadline: float, end: float) -> Selection:
        """Uses only the simulator, as the trials have corrected it."""
        context, simulator = self._context, self._simulator
        deadline = min(time.monotonic() + self._selecting_s, end)
        simulator.learn_from(context.study.trials)
        best = self._best_settings(time.monotonic() + self._selecting_s / 3)
        own, winner, scenario = self._final_estimates(best, deadline)

        if context.goal.qps:
            qps = context.goal.qps
        elif winner.qps:
            qps = certifiable_rate(scenario, winner.qps, end)
        else:
            qps = _LIGHT_LOAD * scenario.saturated_qps

        def deadline_after(share: float) -> float:
            return min(time.monotonic() + share * self._selecting_s, end)

        estimates = ReportEstimates(context, simulator, winner)
        curves = estimates.latency_curves(own, self._final_length_factor // 4, deadline_after(1 / 5))
        advice = []
        if winner.settings == own.settings or winner.qps < (context.goal.qps or 0):
            advice = what_would_help(simulator.scenario(winner.settings, deadline=end), context.recipe)
        return Selection(
            before=own,
            after=winner,
            qps=qps,
            fallback=self._fallback(winner, own, end),
            curves=curves,
            effects=self._screening.effects,
            advice=advice,
            formats=estimates.smaller_formats(deadline_after(1 / 4)),
            front=estimates.front(deadline_after(1 / 2)),
        )

    @property
    def _screening(self) -> Screening:
        screening = self._context.study.state.screening
        assert screening
        return screening

    @property
    def _own(self) -> Candidate:
        return self._screening.candidates[0]

    @property
    def _leader(self) -> Candidate:
        return self._screening.leader

    @property
    def _trial_qps(self) -> float:
        """If no rate meets the SLOs in simulation, it is a light one."""
        qps = self._context.goal.qps or _TRIAL_LOAD * self._leader.qps
        return qps or _LIGHT_LOAD * self._simulator.scenario(self._leader.settings).saturated_qps or 1.0

    @property
    def _may_try_more(self) -> bool:
        context = self._context
        return len(context.study.trials) < (_MAX_EXTERNAL_TRIALS if context.recipe.external else _MAX_TRIALS)

    @property
    def _trial_s(self) -> float:
        return max(self._probe_s, MIN_PROBE_REQUESTS / self._trial_qps)

    def _calibrate_and_screen(self, end: float) -> None:
        context = self._context
        context.observer.phase_started("Calibrating")
        self._simulator.calibrate_first_variant(end)
        context.observer.phase_started("Simulating")
        start = time.monotonic()
        deadline = min(end, start + _SCREENING_SHARE * context.budget_s)
        formats_deadline = min(end, deadline + _FORMATS_SHARE * context.budget_s)
        screening = screen(context, self._simulator, deadline, formats_deadline)
        for candidate in screening.candidates:
            context.study.tell(Proposal(candidate.settings), candidate.qps)
        context.observer.note(
            f"{len(screening.candidates)} settings in {time.monotonic() - start:.0f} s. As a first estimate, your "
            f"recipe carries {screening.candidates[0].qps:.3g} requests/s, and the best {screening.leader.qps:.3g}."
        )
        self._calibrate_smaller_formats(
            screening.leader, min(formats_deadline, time.monotonic() + _FORMATS_SHARE * context.budget_s)
        )
        context.study.state.screening = screening
        context.study.save_state()

    def _calibrate_smaller_formats(self, leader: Candidate, deadline: float) -> None:
        context, simulator = self._context, self._simulator
        smaller = context.space.in_smaller_formats(leader.settings)
        untried = [settings for settings in smaller if not simulator.has_tried_variant(settings)]
        if untried:
            context.observer.phase_started("Estimating smaller formats")
        for settings in untried:
            if time.monotonic() + context.trial_server.startup_s + simulator.calibration_s / 2 < deadline:
                simulator.calibrate(settings, deadline)

    def _best_settings(self, deadline: float) -> Settings:
        """Returns the best settings that have run for real, or the leader's if there was no time to try any.

        Unless those clearly beat the recipe, it returns the recipe's own.
        """
        context = self._context
        goal, trials, own = context.goal, context.study.trials, context.space.own
        have_run = [trial.settings for trial in trials if trial.settings != own and trial.probes]
        has_crashed = any(trial.error and trial.settings == self._leader.settings for trial in trials)
        eligible = [trial.settings for trial in trials if trial.qps]
        if not (have_run or has_crashed):
            eligible = [self._leader.settings]
        challengers = [
            Candidate(settings, self._simulator.capacity(settings, self._leader.qps, deadline=deadline))
            for settings in eligible
            if settings != own
        ]
        if not challengers:
            return own
        # All trials had the same arrivals. So one that missed an SLO must be better by more than the simulator's error.
        missed = [trial.settings for trial in trials if trial.probes and not trial.probes[0].met]

        def margin_of(candidate: Candidate) -> float:
            return self._margin(candidate) * (_MARGIN if candidate.settings in missed else 1)

        best = challengers[0]
        for other in challengers[1:]:
            if goal.rank(other, MARGIN_WITHIN_SCREENING * margin_of(other)) > goal.rank(best, margin_of(best)):
                best = other
        return best.settings if self._wins_rematches(best, deadline) else own

    def _margin(self, candidate: Candidate) -> float:
        """Returns the factor by which a candidate must beat the recipe. Each change of variant must earn its own."""
        changes = self._context.space.changes(candidate.settings)
        return max(_MARGIN, MARGIN_ACROSS_VARIANTS ** sum(not is_simulated(knob) for knob in changes))

    def _wins_rematches(self, best: Candidate, deadline: float) -> bool:
        """Whether the best candidate beats the recipe also on arrivals other than those on which it was picked."""
        own = self._own
        best_rates, own_rates = [], []
        for offset in range(1, _NUM_REMATCHES + 1):
            best_rates.append(self._simulator.capacity(best.settings, best.qps, seed_offset=offset, deadline=deadline))
            own_rates.append(self._simulator.capacity(own.settings, own.qps, seed_offset=offset, deadline=deadline))
        best_qps, own_qps = statistics.fmean(best_rates), statistics.fmean(own_rates)
        if not best_qps:
            return False
        gains = [new - old for new, old in zip(best_rates, own_rates, strict=True)]
        noise_qps = _STUDENT_T * statistics.stdev(gains) / math.sqrt(_NUM_REMATCHES)
        margin = max(self._margin(best), best_qps / max(best_qps - noise_qps, 1e-9))
        return self._context.goal.beats(Candidate(best.settings, best_qps), Candidate(own.settings, own_qps), margin)

    def _final_estimates(self, best: Settings, deadline: float) -> tuple[Candidate, Candidate, Scenario]:
        """Returns the recipe's candidate, the winner and the winner's scenario, from longer runs.

        The recipe is the winner after all, if `best` does not beat it in those.
        """
        own_settings = self._context.space.own

        def scenario_of(settings: Settings) -> Scenario:
            return self._simulator.scenario(
                settings, seed_offset=FINAL_SEED_OFFSET, length_factor=self._final_length_factor, deadline=deadline
            )

        scenario = scenario_of(best)
        guess = self._simulator.capacity(best, self._leader.qps, deadline=deadline)
        winner = Candidate(best, scenario.capacity(exact_statistic, guess))
        if best == own_settings:
            return winner, winner, scenario
        own_scenario = scenario_of(own_settings)
        is_calibrated = self._simulator.calibration(own_settings) is not None
        guess = self._own.qps * winner.qps / self._leader.qps if self._leader.qps else 0.0
        own = Candidate(own_settings, own_scenario.capacity(exact_statistic, guess) if is_calibrated else 0.0)
        if self._context.goal.beats(winner, own, 1.0):
            return own, winner, scenario
        return own, own, own_scenario

    def _fallback(self, winner: Candidate, own: Candidate, deadline: float) -> Candidate | None:
        """Returns the winner with the recipe's threads, if it saves cores at a fixed rate."""
        recipe = self._context.recipe
        if not self._context.goal.qps or cores_of(recipe.changed(winner.settings)) >= cores_of(recipe):
            return None
        settings = winner.settings | {"device.threads": recipe.device.threads}
        return Candidate(settings, self._simulator.capacity(settings, own.qps, deadline=deadline))


def _diverse_first(ranked: Sequence[Candidate], space: Space) -> list[Settings]:
    """Moves settings that only add changes to better ones to the end, so that one bad value cannot sink a shortlist."""
    first: list[Settings] = []
    later: list[Settings] = []
    for settings in (each.settings for each in ranked):
        if settings in first or settings in later:
            continue
        if any(space.changes(better).items() <= settings.items() for better in first):
            later.append(settings)
        else:
            first.append(settings)
    return first + later
