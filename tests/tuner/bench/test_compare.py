import json
from pathlib import Path

import numpy as np
import pytest

from support.commands import tune
from tune.tuner.bench.client import Result
from tune.tuner.bench.compare import compare
from tune.tuner.bench.summary import Summary
from tune.tuner.report.terminal import json_text
from tune.tuner.workload.arrivals import arrival_times


def save(name, seed, service_s=0.05):
    """A queue that is 60% busy, where a late request makes its neighbours late."""
    results, free, generator = [], 0, np.random.default_rng(seed)
    for due in arrival_times(12, 1, 1000, seed):
        free = max(free, due) + service_s * generator.uniform(0.5, 1.5)
        results.append(Result(due, due, chunks=[free], ended=free, input_tokens=1, output_tokens=1))
    Path(name).write_text(json_text(Summary(results).to_json()))
    return Path(name)


def verdicts(a, b):
    return {row.figure: row.verdict for row in compare(a, b).differences}


def test_noise_is_seldom_read_as_a_change_and_a_real_one_is_seen():
    runs = [save(f"{seed}.json", seed) for seed in range(100)]
    alarms = [
        bool({"better", "worse"} & set(verdicts(a, b).values())) for a, b in zip(runs[::2], runs[1::2], strict=True)
    ]
    assert sum(alarms) <= 5  # at a true 5%, more would be rare
    faster = save("faster.json", 100, service_s=0.03)
    assert (verdicts(runs[0], faster)["mean_e2el_ms"], verdicts(faster, runs[0])["mean_e2el_ms"]) == ("better", "worse")


def test_a_result_without_sections_gets_differences_but_no_verdict():
    Path("vllm.json").write_text(json.dumps({"mean_ttft_ms": 1, "model_id": "other"}), encoding="utf-16")
    result = tune("bench", "compare", save("a.json", 0), "vllm.json")
    assert "model_id differs" in result.stdout and "unknown" in result.stdout


@pytest.mark.parametrize(
    ("content", "message"), [("{", "b.json:1: not valid"), ('{"version": 2}', "upgrade"), ("{}", "share no figure")]
)
def test_a_file_that_is_no_result_is_refused(content, message):
    Path("b.json").write_text(content)
    result = tune("bench", "compare", save("a.json", 0), "b.json")
    assert result.returncode == 2 and message in result.stderr


@pytest.mark.parametrize(("waves", "verdict"), [(1, "unknown"), (15, "worse")])
def test_requests_that_end_together_do_not_hide_a_change_of_throughput(waves, verdict):
    for name, wave_s in (("a", 1), ("b", 1.2)):
        starts = [wave * wave_s for wave in range(waves) for _ in range(32)]
        chunks = [[start, start + wave_s] for start in starts]
        results = [Result(0, chunks=times, ended=times[-1], input_tokens=1, output_tokens=2) for times in chunks]
        Path(name).write_text(json_text(Summary(results, closed_loop=True).to_json()))
    assert verdicts(Path("a"), Path("b"))["request_throughput"] == verdict


def test_a_latency_that_failures_made_infinite_is_worse():
    failing = json.loads(save("a.json", 0).read_text()) | {"failed": 100, "p99_e2el_ms": None}
    Path("b.json").write_text(json.dumps(failing))
    assert verdicts(Path("a.json"), Path("b.json"))["p99_e2el_ms"] == "worse"
    assert tune("bench", "compare", "a.json", "b.json").returncode == 0
