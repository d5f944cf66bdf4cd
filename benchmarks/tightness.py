"""How near a real search's certificate comes to the true limit, and whether `tune verify` repeats it.

It runs `tune search` as a user would, with the arguments that follow. Long runs on fresh traffic then find the rate at
which the tuned recipe breaks its SLOs.
"""

import argparse
import json
import math
import os
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path

from harness import machine, note
from slo_policy import usage_of

from tune.tuner.bench.load import Schedule
from tune.tuner.certify.attempt import MAX_IDLE_S, fresh_seed
from tune.tuner.recipe import files
from tune.tuner.recipe.schema import Recipe
from tune.tuner.trial.server import TrialServer
from tune.tuner.workload.dataset import Dataset
from tune.tuner.workload.traffic import split_traffic

RATE_STEP = 1.15


def tune(*arguments: object) -> dict:
    command = [sys.executable, "-m", "tune.cli", *map(str, arguments), "--json"]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE).stdout)


def true_limit_qps(recipe: Recipe, first_qps: float, num_requests: int) -> float:
    """Steps the rate until two neighbours lie on either side of the limit, and interpolates between them."""
    dataset = Dataset(recipe.workload, recipe.model)
    usages: dict[float, float] = {}
    qps = first_qps
    with closing(TrialServer(recipe, dataset)) as trial_server:
        while not (usages and min(usages.values()) <= 1 < max(usages.values())):
            server = trial_server.serve({})
            traffic = split_traffic(dataset, recipe.workload.burstiness, server.target.context_len).testing
            seed = fresh_seed()
            arrivals = traffic.arrivals(qps, num_requests, seed)
            results = server.run(Schedule(traffic.samples(seed), arrivals, 600, max_idle_s=MAX_IDLE_S))
            usages[qps] = max(usage_of(results, recipe), 0.02)
            note(f"  at {qps:.3g}/s, {len(results):,} requests used {usages[qps]:.2f} of the late share allowed")
            qps *= RATE_STEP if usages[qps] <= 1 else 1 / RATE_STEP
    (low_qps, low), (high_qps, high) = sorted(list(usages.items())[-2:])
    return low_qps * (high_qps / low_qps) ** (math.log(low) / math.log(low / high))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=3000, help="in each long run")
    parser.add_argument("--verifications", type=int, default=3)
    parser.add_argument("--out", type=Path, help="keeps the tuned recipe, with the report beside it")
    options, search_arguments = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TUNE_HOME"] = folder
        out = options.out or Path(folder, "tuned.yaml")
        search = tune("search", *search_arguments, "--out", out)
        print(f"tune search {' '.join(search_arguments)}, on {machine()}: {search['verdict']}")
        if search["verdict"] != "pass":
            sys.exit(1)
        gain = search["breaks_at_qps"] / search["own_breaks_at_qps"] if search["own_breaks_at_qps"] else math.inf
        print(f"Certified {search['qps']:g}/s in {search['elapsed_s']:.0f} s, with an estimated gain of {gain:.2f}×")
        limit_qps = true_limit_qps(files.load([str(out)]).recipe, search["breaks_at_qps"], options.requests)
        print(f"The limit is {limit_qps:.3g}/s, and was estimated at {search['breaks_at_qps']:.3g}/s")
        print(f"The certified rate is {search['qps'] / limit_qps:.0%} of it", flush=True)
        for _ in range(options.verifications):
            run = tune("verify", out)
            late = f"{run['late_requests']} of {run['requests']:,} late"
            print(f"tune verify: {run['verdict']} after {run['duration_s']:.0f} s, with {late}", flush=True)


if __name__ == "__main__":
    main()
