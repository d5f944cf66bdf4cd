"""The benchmarks that run the engine in their own process."""

import json
from pathlib import Path

import pytest

from support.commands import tune
from tune.cli import app
from tune.tuner.bench import offline, roofline
from tune.tuner.recipe import files
from tune.tuner.report.bench import TerminalReporter
from tune.tuner.workload.dataset import Dataset


@pytest.fixture
def bench(capsys):
    """Runs a command in this process, which has torch loaded. Returns its saved result and what it printed."""

    def run(*arguments):
        with pytest.raises(SystemExit, match=r"^0$"):
            app(["bench", *map(str, arguments), "cache.memory=64MiB", "--output-json", "result.json"])
        return json.loads(Path("result.json").read_text()), capsys.readouterr().out

    return run


def test_latency_has_its_own_defaults_and_leaves_out_the_warm_up(tiny, bench):
    report, printed = bench("latency", "--model", tiny, "--num-iters", 3)
    assert (report["batch_size"], report["workload"]["input_len"], report["workload"]["output_len"]) == (8, 32, 128)
    assert report["avg_latency"] == pytest.approx(sum(report["latencies"]) / 3)
    assert report["percentiles"]["50"] == sorted(report["latencies"])[1] and "just the slowest" in printed


def test_throughput_counts_every_token_and_the_shared_prefix(tiny, bench):
    report, _ = bench("throughput", tiny, "--input-len", 10, "--output-len", 5, "--random-prefix-len", 32)
    assert (report["num_requests"], report["total_num_tokens"], report["total_output_tokens"]) == (1000, 47_000, 5000)
    assert report["tokens_per_second"] == pytest.approx(47 * report["requests_per_second"])
    assert report["requests_per_second"] == pytest.approx(1000 / report["elapsed_time"])
    assert 30_000 < report["total_cached_tokens"] < 32_000


def test_an_interrupted_throughput_run_reports_what_had_finished(make_llm):
    llm = make_llm(max_num_seqs=2)
    recipe = files.load([]).recipe
    steps = iter(range(40, -1, -1))
    step = llm.core.step

    def step_until_interrupted():
        if not next(steps):
            raise KeyboardInterrupt
        return step()

    llm.core.step = step_until_interrupted
    report = offline.throughput(
        llm, Dataset(recipe.workload, recipe.model), TerminalReporter(), num_prompts=100, seed=0
    )
    assert (report["num_requests"], report["interrupted"]) == (4, True)


def test_the_batch_sweep_marks_the_saturation_batch_beside_the_roofline(tiny, bench, monkeypatch):
    monkeypatch.setattr(roofline, "_STREAMED_BYTES", 16 << 20)
    monkeypatch.setattr(roofline, "_TIMING_S", 0.05)
    report, printed = bench("sweep", tiny, "--batch", "--batch-sizes", "1,8,200")
    points = {point["batch_size"]: point for point in report["points"]}
    assert list(points) == [1, 8, 200] and f"{report['saturation_batch_size']} *" in printed
    assert points[200]["compute_bound_ms"] == pytest.approx(200 * points[1]["compute_bound_ms"])
    assert points[200]["memory_bound_ms"] > points[1]["memory_bound_ms"] > 0


@pytest.mark.slow
@pytest.mark.parametrize("scheduler", ["{}", "{policy: slo, shed: true}"])
def test_a_batch_sweep_takes_one_replica_of_a_pipeline_whatever_its_policy(tiny, scheduler):
    settings = ["cache.memory=64MiB", "parallel={pipeline: 2, data: 2}", f"scheduler={scheduler}", "slo.p99_ttft=1ms"]
    result = tune("bench", "sweep", tiny, *settings, "--batch", "--batch-sizes", "1,4", "--json")
    assert result.returncode == 0 and "This measures one replica" in result.stderr
    assert [point["batch_size"] for point in json.loads(result.stdout)["points"]] == [1, 4]
