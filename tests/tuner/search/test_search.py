"""The search's logic on a virtual clock, its probes on scripted servers, and the command on a real one."""

import json
import math
import shlex
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

from support.commands import tune, up
from support.scripted_server import scripted_server
from tune.engine import EngineError
from tune.tuner.bench.target import connect
from tune.tuner.recipe import files
from tune.tuner.report.search import SearchProgress
from tune.tuner.search.probe import Probe, Prober
from tune.tuner.search.space import space_of
from tune.tuner.search.study import Search

SEQS = "scheduler.max_num_seqs"


class World:
    """Servers whose capacity follows from max_num_seqs. Traffic of other seeds finds `fresh` times that."""

    def __init__(self, capacities, fresh=1.0):
        self.capacities, self.fresh, self.now = capacities, fresh, 0.0

    @contextmanager
    def serve(self, recipe):
        self.now += 5
        self.capacity = self.capacities[recipe.scheduler.max_num_seqs]
        if self.capacity is None:
            raise EngineError("out of memory")
        yield self

    def idle(self, deadline):
        return Probe(0, 1, {}, 0.5 if self.capacity else 2, self.capacity > 0), 0.2

    def at(self, qps, duration_s, drain_s, seed, deadline):
        if self.now + max(duration_s, 10 / qps) > deadline:
            return None
        self.now += max(duration_s, 10 / qps)
        strain = qps / self.capacity / (self.fresh if seed else 1)
        return Probe(qps, round(qps * duration_s), {}, strain, strain <= 1)

    def search(self, budget_s=600):
        recipe = files.load(["slo.p99_e2e=1s", f"search.space.{SEQS}={list(self.capacities)}"]).recipe
        outcome = Search(recipe, budget_s, 0, SearchProgress(), self.serve, lambda: self.now).run()
        assert self.now <= budget_s
        return outcome


def test_it_finds_the_best_setting_past_one_that_crashes():
    outcome = World({64: 8, 8: None, 16: 14, 32: 4}).search()
    assert (outcome.verdict, outcome.best.settings) == ("met", {SEQS: 16})
    assert 14 / 1.17 <= outcome.best.qps <= 14
    assert [trial.error for trial in outcome.trials if trial.error] == ["out of memory"]


def test_the_users_recipe_stays_unless_it_is_clearly_beaten():
    outcome = World({64: 10, 8: 10.4, 16: 9}).search()
    assert (len(outcome.trials), outcome.best.settings) == (3, {SEQS: 64})


def test_the_reported_rate_is_one_that_fresh_traffic_met():
    outcome = World({64: 10}, fresh=0.7).search()
    assert [check.met for check in outcome.checks] == [False, True]
    assert outcome.checks[-1].qps <= 7


def test_a_rate_that_fresh_traffic_never_confirms_is_inconclusive():
    outcome = World({64: 10}, fresh=0.001).search()
    assert outcome.verdict == "inconclusive"
    assert outcome.qps_to_try < min(check.qps for check in outcome.checks)


def test_an_slo_that_an_idle_server_misses_ends_the_search():
    outcome = World(dict.fromkeys(range(1, 65), 0)).search()
    assert (outcome.verdict, len(outcome.trials)) == ("missed", 4)


def test_other_settings_are_tried_when_the_users_own_miss():
    outcome = World({64: 0, 8: 10}).search()
    assert (outcome.verdict, outcome.best.settings) == ("met", {SEQS: 8})


@pytest.mark.parametrize("fault", [KeyboardInterrupt(), EngineError("the engine died")])
def test_a_fault_during_the_check_keeps_the_best_settings(fault):
    class Faulty(World):
        def at(self, qps, duration_s, drain_s, seed, deadline):
            if seed:
                raise fault
            return super().at(qps, duration_s, drain_s, seed, deadline)

    outcome = Faulty({64: 5, 8: 10}).search()
    assert (outcome.verdict, outcome.best.settings) == ("inconclusive", {SEQS: 8})
    assert (outcome.interrupted, outcome.error) == ((False, "the engine died") if fault.args else (True, None))


@pytest.mark.parametrize("budget_s", [6, 20, 60, 3000])
def test_any_budget_is_kept(budget_s):
    outcome = World(dict.fromkeys(range(1, 65), 9)).search(budget_s)
    assert outcome.elapsed_s <= budget_s


def test_the_default_space_is_the_schedulers_and_starts_from_the_recipe():
    space = space_of(files.load([f"{SEQS}=5"]).recipe)
    assert all(name.startswith("scheduler.") for name in space)
    assert space[SEQS][:2] == [5, 4]


def probe(script, slo):
    recipe = files.load([f"slo.{slo}"]).recipe
    with scripted_server(script) as server:
        return Prober(connect(server.url, recipe), recipe).at(50, 2, 20, 0, math.inf)


def test_a_probe_passes_a_quick_server_and_gives_up_early_on_a_slow_one():
    quick = probe(lambda exchange: exchange.complete(), "p99_e2e=10s")
    slow = probe(lambda exchange: (time.sleep(0.05), exchange.complete()), "p99_e2e=20ms")
    assert (quick.met, quick.requests) == (True, 100)
    assert not slow.met and slow.strain > 2 and slow.requests < 100


def test_the_idle_probe_keeps_its_deadline_while_an_answer_still_streams():
    def script(exchange):
        for _ in range(100):
            exchange.chunk()
            time.sleep(0.05)
        exchange.complete()

    recipe = files.load(["slo.p99_e2e=1m"]).recipe
    with scripted_server(script) as server:
        assert Prober(connect(server.url, recipe), recipe).idle(time.monotonic() + 0.5) is None


def test_one_failed_request_misses_even_a_median():
    def script(exchange):
        return exchange.reply(500, "") if len(exchange.server.bodies) == 30 else exchange.complete()

    assert not probe(script, "p50_e2e=10s").met


def test_the_command_writes_a_recipe_that_its_own_commands_run(tiny):
    flags = ["--slo", "p90_e2e=300ms", "--budget", "45s", "--out", "best one.yaml", "--json"]
    result = tune("search", tiny, "cache.memory=64MiB", "workload.output_len=200", *flags)
    report = json.loads(result.stdout)
    assert result.returncode == {"met": 0, "inconclusive": 4}[report["verdict"]]
    assert [line.strip() for line in result.stderr.splitlines()[-2:]] == report["commands"]
    recipe = files.load(["best one.yaml"]).recipe
    assert {name: recipe.get(name) for name in report["settings"]} == report["settings"]
    assert (recipe.slo, recipe.workload.output_len) == ({"p90_e2e": "300ms"}, 200)
    serve, bench = map(shlex.split, report["commands"])
    with up(*serve[2:]) as server:
        measured = tune(*bench[1:], "--num-prompts", 5)
    assert server.url in measured.stderr and "5 completed" in measured.stdout


def test_an_impossible_slo_exits_with_3_and_writes_nothing(tiny):
    result = tune("search", tiny, "cache.memory=16MiB", "--slo", "p99_e2e=0.01ms")
    assert result.returncode == 3 and "idle server" in result.stdout
    assert list(Path().glob("*.yaml")) == []


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "needs a target"),
        ("--slo p99_e2e=500", "with its unit"),
        ("--slo p99_latency=1s", "unknown SLO"),
        ("--slo p99_e2e=1s --budget soon", "--budget soon"),
        ("--slo p99_e2e=1s --out recipe.yaml", "the recipe being tuned"),
        ("--slo p99_e2e=1s --out absent/a.yaml", "cannot write"),
        ("--slo p99_itl=1s workload.output_len=1", "at least 2"),
    ],
)
def test_bad_input_is_refused_before_anything_starts(flags, message):
    Path("recipe.yaml").write_text("model: {name: ./absent}")
    result = tune("search", *flags.split())
    assert result.returncode == 2 and message in result.stderr
