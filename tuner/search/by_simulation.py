"""The search strategy that simulates the space, and corrects the simulator with a few real trials."""

import math
import statistics
import time
from collections.abc import Sequence

from msgspec.structs import replace

from tune.engine.config.slo import Slo
from tune.engine.protocol import TimedStep
from tune.tuner.bench.acceptance import Acceptance
from tune.tuner.bench.client import Result
from tune.tuner.bench.metrics import latencies, percentile_of
from tune.tuner.certify.attempt import wall_qps_of
from tune.tuner.certify.evidence import PLANNED_USAGE
from tune.tuner.certify.sequential_test import SequentialTest, SloResult, risk_of
from tune.tuner.recipe.external import PARAM_PREFIX
from tune.tuner.search.advice import what_would_help
from tune.tuner.search.front import simulated_front
from tune.tuner.search.goal import Candidate
from tune.tuner.search.screening import MARGIN_ACROSS_VARIANTS, MARGIN_WITHIN_SCREENING, screen
from tune.tuner.search.space import FORMAT_KNOBS, POLICY, SPECULATION, Space, cores_of
from tune.tuner.search.space_simulator import SpaceSimulator
from tune.tuner.search.state import CurvePoint, FormatEstimate, FrontPoint, Screening, Selection, Trial
from tune.tuner.search.strategy import SearchContext
from tune.tuner.search.study import Proposal
from tune.tuner.simulate import vllm
from tune.tuner.simulate.drafting import Drafting
from tune.tuner.simulate.scenario import Scenario, exact_statistic
from tune.tuner.simulate.simulator import is_simulated, simulate
from tune.tuner.trial.probe import MIN_PROBE_REQUESTS, Probe
from tune.tuner.trial.settings import Settings, is_live

# Shares of the budget:
_SCREENING_SHARE = 0.25
_FORMATS_SHARE = 0.12  # for estimating those that the screening has left out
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
_PRIOR_REQUESTS = 100  # a trial's bias counts by its requests against this many that showed none
# The best settings meet the recipe on this many new sets of arrivals, and must win a paired t-test (one-sided 95%).
_NUM_REMATCHES = 4
_STUDENT_T = 2.35
# The final estimates come from runs that are longer, and whose arrivals played no part in choosing the winner.
_FINAL_SEED_OFFSET = 100
_FINAL_LENGTH_FACTOR = 6
_CERTIFYING_RATE_FACTORS = (1.0, 0.85, 1.2, 0.7)  # of the usual rate, in order of preference
_HOPEFUL_WEIGHT = 1.5  # of evidence; a run that is expected to reach less is unlikely to pass
_CURVE_LOADS = (0.1, 0.4, 0.7, 1.0, 1.25)  # shares of the winner's capacity


class SimulationStrategy:
    """A SearchStrategy that ranks settings in the simulator, and gives real trials only to the most promising.

    The `leader` is the best candidate of the screening. The `winner` is what is selected after the trials.
    """

    def __init__(self, context: SearchContext) -> None:
        self._context = context
        self._simulator = SpaceSimulator(context)
        self._probe_s = min(max(_TRIAL_SHARE * context.budget_s, 3.0), 20.0)
        self._selecting_s = min(_SELECTING_SHARE * context.budget_s, 50.0)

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
        run = self._simulator.scenario(self._leader.settings, length_factor=4).run(qps)
        needed_s = _sequential_test(run, context.recipe.slos).requests_needed(usage=PLANNED_USAGE) / wall_qps_of(run)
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
        """Runs one probe. All settings get the same requests at the same moments."""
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
        return self._compare_with_simulation(settings, probe, results, server.take_timings(), acceptance)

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
            qps = _certifiable_rate(scenario, winner.qps, end)
        else:
            qps = _LIGHT_LOAD * scenario.saturated_qps

        curves_deadline = min(time.monotonic() + self._selecting_s / 5, end)
        curves = {"after": self._curve(winner.settings, winner.qps, curves_deadline)}
        if winner.settings != own.settings:
            curves["before"] = self._curve(own.settings, winner.qps, curves_deadline)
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
            formats=self._format_estimates(winner, min(time.monotonic() + self._selecting_s / 4, end)),
            front=self._front(winner, min(time.monotonic() + self._selecting_s / 2, end)),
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
        screening = screen(context, self._simulator, min(end, start + _SCREENING_SHARE * context.budget_s))
        for candidate in screening.candidates:
            context.study.tell(Proposal(candidate.settings), candidate.qps)
        context.observer.note(
            f"{len(screening.candidates)} settings in {time.monotonic() - start:.0f} s. As a first estimate, your "
            f"recipe carries {screening.candidates[0].qps:.3g} requests/s, and the best {screening.leader.qps:.3g}."
        )
        self._calibrate_smaller_formats(
            screening.leader, min(end, time.monotonic() + _FORMATS_SHARE * context.budget_s)
        )
        context.study.state.screening = screening
        context.study.save_state()

    def _calibrate_smaller_formats(self, leader: Candidate, deadline: float) -> None:
        context, simulator = self._context, self._simulator
        untried = [each for each in self._in_other_formats(leader) if not simulator.has_tried_variant(each)]
        if untried:
            context.observer.phase_started("Estimating smaller formats")
        for settings in untried:
            if time.monotonic() + context.trial_server.startup_s + simulator.calibration_s / 2 < deadline:
                simulator.calibrate(settings, deadline)

    def _in_other_formats(self, candidate: Candidate) -> list[Settings]:
        """Returns the candidate's settings with each smaller format alone."""
        space = self._context.space
        own_formats = {name: value for name, value in space.own.items() if name in FORMAT_KNOBS}
        return [candidate.settings | own_formats | change for change in space.smaller_formats]

    def _format_estimates(self, winner: Candidate, deadline: float) -> list[FormatEstimate]:
        """The runs are short, so each estimate is the winner's capacity times a ratio of two such runs."""
        formats, simulator = self._context.formats, self._simulator
        trial = self._context.study.trial_of(winner.settings)

        def capacity(settings: Settings) -> float:
            return simulator.scenario(settings, trial=trial, deadline=deadline).capacity(guess=winner.qps)

        others = self._in_other_formats(winner)
        short_qps = capacity(winner.settings) if any(map(simulator.calibration, others)) else 0.0
        scale = winner.qps / short_qps if short_qps and winner.qps else 1.0
        return [
            FormatEstimate(
                changes=formats.changes(settings),
                qps=scale * capacity(settings) if simulator.calibration(settings) else None,
                loss=formats.loss_of(settings),
                is_allowed=formats.allows(settings),
            )
            for settings in others
        ]

    def _front(self, winner: Candidate, deadline: float) -> list[FrontPoint]:
        """Beside the winner runs the recipe's own scheduler, since limits that suit one SLO may hold back a looser."""
        if not (winner.qps and self._simulator.calibration(winner.settings)):
            return []
        own = self._context.space.own
        with_own_scheduler = winner.settings | {
            name: own[name] for name in own if is_live(name) or name.startswith(PARAM_PREFIX)
        }
        trial = self._context.study.trial_of(winner.settings)
        contenders = [winner.settings]
        if with_own_scheduler != winner.settings and winner.settings.get(POLICY) != "slo":
            contenders.append(with_own_scheduler)
        scenarios = [(each, self._simulator.scenario(each, trial=trial, deadline=deadline)) for each in contenders]
        return simulated_front(scenarios, winner.qps, deadline)

    def _compare_with_simulation(
        self,
        settings: Settings,
        probe: Probe,
        results: list[Result],
        steps: list[TimedStep],
        acceptance: Acceptance | None,
    ) -> Trial:
        """Simulates the probe's very requests to find the simulator's bias, and estimates the capacity with that."""
        context = self._context
        calibration = self._simulator.calibration(settings)
        if not calibration:
            return Trial(settings=settings, probes=[probe])
        recipe, slos = vllm.as_engine(context.recipe.changed(settings)), context.recipe.slos
        # The machine's speed at this moment is no merit of the settings. But a draft model's own time is a cost.
        slowness = calibration.cost.slowness(steps)
        drafting_slowness = max(slowness, 1.0) if recipe.speculative.has_model else 1.0
        drafting = Drafting.of(acceptance, results, drafting_slowness) if acceptance else None
        firsts = [result for result in results if result.turn == 0]
        samples = [result.sample for result in firsts if result.sample]
        arrivals = [result.due - firsts[0].due for result in firsts]
        served = {(result.conversation, result.turn): result for result in results if not result.error}

        def simulated(slowness: float) -> list[Result]:
            run = simulate(calibration, recipe, samples, arrivals, context.seed, slowness, drafting=drafting)
            return [result for result in run if (result.conversation, result.turn) in served]

        predicted = simulated(1.0)
        at_same_speed = simulated(slowness / drafting_slowness)
        trial = Trial(
            settings=settings,
            probes=[probe],
            predicted_s=Probe.of(probe.qps, predicted, slos).measured_s if predicted else {},
            bias={slo.name: _bias(slo, list(served.values()), at_same_speed) for slo in slos},
            steps=[] if drafting else steps,  # a calibration is of an engine that does not speculate
            drafting=drafting,
        )
        has_failed_requests = any(map(math.isinf, probe.measured_s.values()))
        if has_failed_requests and not recipe.scheduler.shed:
            return trial
        return replace(trial, qps=self._simulator.scenario(settings, trial=trial).capacity(guess=self._leader.qps))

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
                settings, seed_offset=_FINAL_SEED_OFFSET, length_factor=_FINAL_LENGTH_FACTOR, deadline=deadline
            )

        scenario = scenario_of(best)
        guess = next((each.qps for each in self._screening.candidates if each.settings == best), self._leader.qps)
        winner = Candidate(best, scenario.capacity(exact_statistic, guess))
        if best == own_settings:
            return winner, winner, scenario
        own_scenario = scenario_of(own_settings)
        is_calibrated = self._simulator.calibration(own_settings) is not None
        own = Candidate(own_settings, own_scenario.capacity(exact_statistic, self._own.qps) if is_calibrated else 0.0)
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

    def _curve(self, settings: Settings, capacity: float, deadline: float) -> list[CurvePoint]:
        """Simulates latency against load, for the report."""
        if not (capacity and self._simulator.calibration(settings)):
            return []
        scenario = self._simulator.scenario(settings, seed_offset=_FINAL_SEED_OFFSET)
        points = []
        for load in _CURVE_LOADS:
            if time.monotonic() >= deadline:
                break
            qps = load * capacity
            points.append(CurvePoint(qps, Probe.of(qps, scenario.run(qps), self._context.recipe.slos).measured_s))
        return points


def _certifiable_rate(scenario: Scenario, capacity: float, end: float) -> float:
    """Returns the rate to certify at. That is usually the scenario's rate with headroom.

    Where time is short, a pass may be likelier at a lower rate, with fewer late requests, or at a higher one, with more
    requests.
    """
    usual_qps = scenario.rate_with_headroom(capacity)
    likely_weights: dict[float, float] = {}
    for factor in _CERTIFYING_RATE_FACTORS:
        qps = min(usual_qps * factor, 0.9 * capacity)
        run = scenario.run(qps)
        slo_result = _sequential_test(run, scenario.recipe.slos)
        likely_weights[qps] = slo_result.likely_weight_after(wall_qps_of(run) * (end - time.monotonic()))
        if likely_weights[qps] >= -math.log(risk_of(0)) or time.monotonic() > scenario.deadline:
            break
    best_qps = max(likely_weights, key=likely_weights.__getitem__)
    # If no rate is likely to pass in time, the next command may as well try the usual one.
    return best_qps if likely_weights[best_qps] > _HOPEFUL_WEIGHT else usual_qps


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


def _sequential_test(run: Sequence[Result], slos: Sequence[Slo]) -> SloResult:
    """Returns what a first attempt would make of a simulated run."""
    test = SequentialTest(slos, risk_of(0))
    for result in run:
        test.add(result)
    return test.look()


def _bias(slo: Slo, measured: Sequence[Result], simulated: Sequence[Result]) -> float:
    """Returns measured latency over simulated, shrunk toward 1 for a short run."""
    measured_s = [value for result in measured for value in latencies(result, slo.metric)]
    simulated_s = [value for result in simulated for value in latencies(result, slo.metric)]
    if not (measured_s and simulated_s):
        return 1.0
    # A short run cannot show a high percentile, so it is lowered until five samples lie beyond it.
    percentile = slo.percentile and min(slo.percentile, max(50.0, 100 - 500 / len(measured_s)))
    ratio = percentile_of(measured_s, percentile) / percentile_of(simulated_s, percentile)
    return float(ratio ** (len(measured) / (len(measured) + _PRIOR_REQUESTS))) if 0 < ratio < math.inf else 1.0
