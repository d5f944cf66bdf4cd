"""Gives our server the same load from `tune bench serve` and from guidellm, in turns, and compares their medians.

Install guidellm into an environment of its own, and pass the path of its command. The clients get half of the
cores and the server the others, or else what guidellm's own processes take from the server would be measured.
Needs Linux.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from harness import SMOLLM2, machine

from tune.engine.models.loading import hub
from tune.tuner.deploy.temporary import deploy, on_free_port
from tune.tuner.recipe import files

QPS = 2
REQUESTS = 24
INPUT_LEN = 128
OUTPUT_LEN = 16
FIGURES = ("TTFT", "TPOT", "E2E")


def ours(url: str) -> list[float]:
    """Returns the FIGURES of `tune bench`. Arrivals are evenly spaced, as guidellm's, so both make the same queue."""
    load = f"--qps {QPS} --burstiness 1e6 --num-prompts {REQUESTS} --input-len {INPUT_LEN} --output-len {OUTPUT_LEN}"
    command = [sys.executable, "-m", "tune.cli", "bench", "serve", "--base-url", url, *load.split(), "--json"]
    result = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    return [result[f"median_{metric}_ms"] for metric in ("ttft", "tpot", "e2el")]


def theirs(url: str, program: str, tokenizer: Path) -> list[float]:
    """Returns the FIGURES of guidellm. What it calls inter-token latency is our TPOT."""
    options = {
        "--backend": f"kind=openai_http,target={url},request_format=/v1/completions",
        "--profile": f"kind=constant,rate={QPS}",
        "--constraint": f"kind=max_requests,count={REQUESTS}",
        "--data": f"kind=synthetic_text,prompt_tokens={INPUT_LEN},output_tokens={OUTPUT_LEN}",
        "--tokenizer": f"kind=huggingface_auto,model={tokenizer}",
    }
    with tempfile.TemporaryDirectory() as folder:
        command = [program, "run", "--disable-console", *(word for pair in options.items() for word in pair)]
        subprocess.run(command, cwd=folder, check=True)
        metrics = json.loads(Path(folder, "benchmarks.json").read_text())["benchmarks"][0]["metrics"]
    units = {"time_to_first_token_ms": 1, "inter_token_latency_ms": 1, "request_latency": 1e3}
    return [metrics[name]["successful"]["median"] * unit for name, unit in units.items()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("guidellm", help="the path of its command")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    # guidellm repeats its prompts, so the prefix cache is off.
    recipe = on_free_port(files.load([SMOLLM2, "cache.prefix_caching=false"]).recipe)
    cores = sorted(os.sched_getaffinity(0))
    processor = machine()  # before the affinity changes its count of cores
    os.sched_setaffinity(0, cores[: len(cores) // 2])
    with deploy(recipe, progress=lambda _: None) as deployment:
        os.sched_setaffinity(0, cores[len(cores) // 2 :])
        url = deployment.url
        tokenizer = hub.locate(recipe.model)
        rounds = [(ours(url), theirs(url, options.guidellm, tokenizer)) for _ in range(options.rounds)]
    print(f"{processor}\n\n| median, ms | tune bench | guidellm | difference |\n|---|---|---|---|")
    for index, name in enumerate(FIGURES):
        a, b = (statistics.median(pair[side][index] for pair in rounds) for side in (0, 1))
        print(f"| {name} | {a:.1f} | {b:.1f} | {b / a - 1:+.1%} |")


if __name__ == "__main__":
    main()
