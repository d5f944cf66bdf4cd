"""The whole search on a made-up machine: a simulator with other costs stands in for the server, on a virtual clock."""

import itertools
import time
from dataclasses import dataclass, field
from types import SimpleNamespace

import numpy as np
import pytest

from support.costs import calibration
from tune.engine import EngineError
from tune.engine.protocol import StepWork, TimedStep
from tune.kernels import host
from tune.tuner.bench.load import UNFINISHED
from tune.tuner.certify import certificate, certify, evidence
from tune.tuner.recipe import files
from tune.tuner.report.progress import Progress
from tune.tuner.search import space_forecasts as predictor
from tune.tuner.search.job import Job
from tune.tuner.search.space import Space, cores_of
from tune.tuner.simulate import calibration as calibrations
from tune.tuner.simulate.simulator import simulate
from tune.tuner.trial import outside_load as outside
from tune.tuner.trial import server as stage

BUDGET = "scheduler.max_num_batched_tokens"
MOST_REQUESTS = 8000
PACE = np.random.default_rng(0).lognormal(0, 0.05, 500)
SMALL = [
    f"search.space={{{BUDGET}: [512, 16, 32, 64], scheduler.max_num_seqs: [64, 4], cache.block_size: [16, 32]}}",
    "search.space.scheduler.long_prefill_token_threshold=[0]",
    "cache.memory=1GiB",
]
STREAMS = ["workload={input_len: 100, output_len: 6, range_ratio: 0.9}", "slo={p90_itl: 50ms, p90_ttft: 1s}"]


@dataclass
class World:
    """`slowness` is how much slower the server is than its calibration, and `fault` may raise at a start or a run."""

    now: float = 0.0
    slowness: float = 1.0
    is_busy: object = lambda now: False  # other programs then take the cores, and all is 30 times slower
    fault: object = lambda recipe, event: None
    starts: list = field(default_factory=list)
    runs: list = field(default_factory=list)

    def machine(self, recipe):
        factor = 2 / cores_of(recipe) * (0.5 if recipe.model.quantization == "int8" else 1)
        factor *= 30 if self.is_busy(self.now) else 1
        return calibration(0.01 * factor, 0.001 * factor, pace=PACE)

    def start(self, the_stage, settings):
        the_stage.close()
        self.recipe, self.now = the_stage._recipe.changed(settings), self.now + 5
        self.starts.append(settings)
        self.fault(self.recipe, "start")
        the_stage.starts, the_stage.startup_s, the_stage._current = the_stage.starts + 1, 5, (settings, self)

    def outside_share(self, since):
        self.now += 0.5 * (since == self.now)
        return 0.9 * any(map(self.is_busy, np.linspace(since, self.now, 50)))

    # As a Server:
    target = SimpleNamespace(context_len=4096)
    engine = property(lambda self: self)

    def set_limits(self, limits):
        self.recipe = self.recipe.model_copy(update={"scheduler": limits})

    def settle(self, deadline): ...
    def check(self): ...
    def take_timings(self):
        return []

    def calibrate(self, server, ceilings, duration_s):
        self.now += duration_s
        return self.machine(self.recipe), [TimedStep(StepWork(1, 1, 0, 1, 1), 0.01)]

    def run(self, schedule, on_result=lambda _: False, begun=None):
        self.fault(self.recipe, "run" if begun is None else "follow")
        arrivals = [100.0 * n for n in range(len(schedule.arrivals))] if schedule.max_concurrency else schedule.arrivals
        start, limit_s = self.now, arrivals[-1] + schedule.drain_s
        arrivals = [due for due in arrivals if due <= 3 * limit_s][:MOST_REQUESTS]
        self.runs.append((self.recipe, arrivals))
        results = simulate(self.machine(self.recipe), self.recipe, schedule.samples, arrivals, 1, self.slowness)
        begun = [] if begun is None else begun
        begun += results
        clock, busy_until, skipped_s = [], 0, 0
        for result in results:
            skipped_s += max(0, result.due - busy_until - schedule.max_idle_s)
            result.error, busy_until = UNFINISHED, max(busy_until, result.ended)
            clock.append(result.ended - skipped_s)
        for ended, result in sorted(zip(clock, results, strict=True), key=lambda pair: pair[0]):
            if ended > limit_s:
                break
            result.error, self.now = None, start + (1 if schedule.max_concurrency else ended)
            if on_result(result):
                break
        return results

    def search(self, *overrides, budget_s=1200, qps=None):
        self.loaded = files.load(
            ["smollm2", "model.load_format=dummy", "model.config={a: 1}", *SMALL, *overrides]
        ).recipe
        start = self.now
        outcome = Job(self.loaded, budget_s, qps).run(Progress(start), start)
        assert self.now - start <= budget_s
        self.changes = Space.of(self.loaded).changes(outcome.choice.after.settings) if outcome.choice else None
        return outcome


@pytest.fixture
def world(monkeypatch):
    made, seeds = World(), itertools.count(2**32)
    monkeypatch.setattr(time, "monotonic", lambda: made.now)
    monkeypatch.setattr(host, "usable_cores", lambda: 2)
    monkeypatch.setattr(stage.Stage, "_start", lambda self, settings: made.start(self, settings))
    monkeypatch.setattr(predictor, "calibrate", made.calibrate)
    monkeypatch.setattr(predictor, "affordable_count", lambda *_: 60)
    monkeypatch.setattr(certify, "fresh_seed", lambda: next(seeds))
    monkeypatch.setattr(outside.OutsideLoad, "share", lambda load: made.outside_share(load._start))
    monkeypatch.setattr(outside.OutsideLoad, "_others_s", lambda _: 0.0)
    monkeypatch.setattr(outside, "_busiest_programs", lambda: ["ffmpeg with pid 7"])
    return made


def test_it_chunks_prefills_for_an_itl_target_without_a_restart_between_trials(world):
    outcome = world.search(*STREAMS)
    assert outcome.verdict == "pass" and outcome.choice.after.qps > 1.5 * outcome.choice.before.qps
    assert outcome.attempts[-1].qps < outcome.breaks_at_qps
    assert len(outcome.trials) >= 3 and len(world.starts) == 2
    assert world.starts[-1] == outcome.choice.after.settings
    trial_arrivals = [tuple(arrivals) for _, arrivals in world.runs[2:-1]]
    assert len(trial_arrivals) == len(outcome.trials) and len(set(trial_arrivals)) == 1


def test_where_no_knob_matters_it_certifies_the_recipe_at_once_and_gives_advice(world):
    outcome = world.search("workload={input_len: 1, output_len: 4}", "slo.p90_e2e=55ms", budget_s=200)
    assert (outcome.verdict, outcome.trials, world.changes) == ("pass", [], {})
    assert "int8" in outcome.choice.advice[0]


def test_quantization_is_searched_only_when_listed(world):
    assert "model.quantization" not in Space.of(files.load([]).recipe).choices
    world.search("slo.p90_e2e=400ms", "search.space.model.quantization=[none, int8]")
    assert world.changes["model.quantization"] == "int8"


def test_a_narrowed_space_is_kept_to_by_all_but_the_recipe(world):
    outcome = world.search(*STREAMS, f"search.space.{BUDGET}=[24, 32]")
    budgets = sorted(trial.settings[BUDGET] for trial in outcome.trials)
    assert budgets[-1] == 512 and set(budgets[:-1]) <= {24, 32} and world.changes[BUDGET] in (24, 32)


def test_settings_that_crash_are_failed_trials_and_never_win(world):
    def fault(recipe, event):
        if recipe.model.quantization == "int8" or (event == "run" and recipe.scheduler.max_num_batched_tokens == 32):
            raise EngineError("out of memory")

    world.fault = fault
    outcome = world.search(*STREAMS, f"search.space.{BUDGET}=[32, 16]", "search.space.model.quantization=[none, int8]")
    assert (outcome.verdict, world.changes[BUDGET]) == ("pass", 16) and "model.quantization" not in world.changes
    assert sum(trial.error == "out of memory" for trial in outcome.trials) >= 2


def test_a_server_that_is_slower_than_its_calibration_is_certified_at_a_lower_rate_and_risk(world):
    def fault(recipe, event):
        world.slowness = 1.8 if world.runs else 1

    world.fault = fault
    outcome = world.search("slo.p90_e2e=500ms")
    rates, risks = zip(*((each.qps, each.standing.risk) for each in outcome.attempts), strict=True)
    assert outcome.verdict == "pass" and len(rates) > 1
    assert list(rates) == sorted(set(rates), reverse=True) and sum(risks) < 0.05
    assert outcome.breaks_at_qps < outcome.choice.after.qps


def test_a_run_that_ends_near_its_limit_lowers_the_estimate_and_the_next_commands_rate(world, monkeypatch):
    def fault(recipe, event):
        world.slowness = 1.6 if world.runs else 1

    world.fault = fault
    monkeypatch.setattr(certify, "_is_hopeless", lambda *_: False)
    monkeypatch.setattr(evidence.Evidence, "weight_against", 0)
    first, second = (world.search("slo.p90_e2e=500ms", budget_s=100) for _ in range(2))
    assert first.verdict == "inconclusive" and first.breaks_at_qps < 1.1 * first.attempts[0].qps
    assert second.attempts[0].qps <= 0.8 * first.attempts[0].qps


@pytest.mark.parametrize(("qps", "changes", "verdict"), [(1, {"device.threads": 1}, "pass"), (40, None, "fail")])
def test_a_fixed_rate_takes_the_fewest_cores_and_is_never_lowered(world, qps, changes, verdict):
    outcome = world.search("slo.p90_e2e=1s", qps=qps)
    assert (outcome.verdict, [each.qps for each in outcome.attempts]) == (verdict, [qps])
    assert world.changes.get("device.threads") == (changes or {}).get("device.threads")


def test_if_fewer_cores_fail_after_all_the_recipes_own_are_certified(world):
    def fault(recipe, event):
        world.slowness = 10 if cores_of(recipe) == 1 and event == "follow" and len(world.runs) > 2 else 1

    world.fault = fault
    outcome = world.search("slo.p90_e2e=1s", qps=1)
    assert outcome.verdict == "pass" and "device.threads" not in world.changes
    assert outcome.attempts[-1].standing.risk == pytest.approx(0.01)


def test_a_hurried_choice_is_made_again_with_a_larger_budget(world):
    assert world.search(*STREAMS, budget_s=15).trials == []
    assert world.search(*STREAMS).trials and BUDGET in world.changes


def test_an_slo_below_the_floor_is_refused_within_a_minute_unless_another_build_meets_it(world):
    outcome = world.search("slo.p99_e2e=130ms")
    assert (outcome.verdict, outcome.choice) == ("fail", None) and world.now < 60
    assert outcome.floor.measured_s["p99_e2e"] == pytest.approx(0.041 + 15 * 0.01, rel=0.05)
    world.search("slo.p90_e2e=130ms", "search.space.model.quantization=[none, int8]")
    assert world.changes["model.quantization"] == "int8"


@pytest.mark.parametrize("budget_s", [15, 40, 120])
def test_a_short_budget_is_kept_and_still_gives_a_recipe(world, budget_s):
    outcome = world.search("slo.p99.9_e2e=500ms", budget_s=budget_s)
    assert certificate.tuned(world.loaded, outcome).certificate.verdict == "inconclusive"


def test_the_same_command_resumes_with_its_trials_and_a_changed_one_does_not(world):
    def fault(recipe, event):
        if len(world.runs) == 4:
            raise KeyboardInterrupt

    world.fault = fault
    first = world.search(*STREAMS)
    assert (first.interrupted, len(first.trials)) == (True, 2)
    world.fault, world.runs = World.fault, []
    assert world.search(*STREAMS, "scheduler.max_queue=7", budget_s=15).trials == []
    world.runs = []
    second = world.search(*STREAMS)
    assert second.verdict == "pass" and second.trials[:2] == first.trials
    assert len(world.runs) == len(second.trials) - 2 + len(second.attempts)


def test_an_inconclusive_search_goes_on_with_less_risk_and_a_finished_one_starts_afresh(world):
    risks = [world.search("slo.p99_e2e=600ms", budget_s=s).attempts[0].standing.risk for s in (60, 3000, 60)]
    assert risks == pytest.approx([0.03, 0.01, 0.03])


def test_a_damaged_study_is_left_alone_and_a_new_one_begun(world, tmp_path):
    world.search("slo.p99_e2e=600ms", budget_s=40)
    (file,) = tmp_path.glob("home/studies/*.db")
    file.write_bytes(b"not a database")
    assert world.search("slo.p99_e2e=600ms", budget_s=40).choice
    assert file.read_bytes() == b"not a database"


def test_a_search_on_a_busy_machine_is_inconclusive_names_the_load_and_stores_nothing(world):
    world.is_busy = lambda now: True
    outcome = world.search(*STREAMS)
    assert (outcome.verdict, outcome.floor, outcome.choice) == ("inconclusive", None, None)
    assert outcome.disturbance == "other programs took 90% of the cores (ffmpeg with pid 7)"
    assert calibrations.stored(world.loaded) is None

    world.is_busy = lambda now: False
    assert world.search(*STREAMS).verdict == "pass"
    good, world.is_busy = calibrations.stored(world.loaded), lambda now: True
    assert world.search(*STREAMS).disturbance and calibrations.stored(world.loaded) == good


@pytest.mark.parametrize("busy_from_s", [0, 9, 24], ids=["idle probe", "calibration", "a trial"])
def test_a_search_waits_out_a_disturbance_and_finds_what_a_quiet_one_does(world, monkeypatch, busy_from_s):
    quiet, start = world.search(*STREAMS), world.now
    monkeypatch.setenv("TUNE_HOME", "other home")
    world.is_busy = lambda now: busy_from_s <= now - start < busy_from_s + 60
    disturbed = world.search(*STREAMS)
    assert disturbed.verdict == "pass" and disturbed.chosen_after_s > quiet.chosen_after_s + 50
    assert disturbed.choice.after == quiet.choice.after
    assert [trial.qps for trial in disturbed.trials] == [trial.qps for trial in quiet.trials]
