"""How often the certificate's rule passes an SLO that is just broken, and one that holds with headroom.

The real core runs on a virtual clock. Limits are percentiles of 600,000 other requests, so the true late share is
known. Each certification is a run of its own, as long as the rule asks for, and is looked at all the way.
"""

import argparse
import statistics
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace

import numpy as np
from harness import note

from tune.engine.protocol import EngineInfo
from tune.tuner.bench.client import Result
from tune.tuner.bench.metrics import latencies
from tune.tuner.certify.sequential_test import RISK, SequentialTest, risk_of
from tune.tuner.recipe import files
from tune.tuner.recipe.slo import Slo
from tune.tuner.simulate.calibration import Calibration
from tune.tuner.simulate.cost_model import CostModel
from tune.tuner.simulate.scenario import Scenario
from tune.tuner.workload.dataset import Dataset
from tune.tuner.workload.traffic import SampledTraffic

# About SmolLM2-135M on two AVX2 cores, with 10% jitter.
PACE = np.random.default_rng(0).lognormal(0, 0.1, 5000).tolist()
COST = CostModel(
    token_knots=[1, 4],
    token_s=[3e-4, 2e-3],
    logit_knots=[0, 1],
    logit_s=[3e-3, 3e-4],
    step_s=0.01,
    admission_s=5e-4,
    key_s=2e-6,
    pair_s=7e-7,
    slot_s=0.015,
    pace=PACE,
)
INFO = EngineInfo(
    backend="simulated",
    dtype="",
    vocab_size=100,
    max_model_len=8192,
    num_blocks=10_000,
    block_size=16,
    cache_bytes=10**9,
)
CALIBRATION = Calibration(info=INFO, available_bytes=4 * 10**9, request_s=0.003, cost=COST)
RECIPE = files.load(["smollm2", "workload={input_len: 32, output_len: 8, range_ratio: 0.5}"]).recipe
BROKEN, SAFE = 98.8, 99.9  # the percentiles at which the limits lie
CASES = {
    "E2E, 1.2% late": {"e2e": BROKEN},
    "E2E, 0.1% late": {"e2e": SAFE},
    "TTFT 1.2%, ITL 0.1% late": {"ttft": BROKEN, "itl": SAFE},
    "TTFT 0.1%, ITL 1.2% late": {"ttft": SAFE, "itl": BROKEN},
    "TTFT and ITL, 0.1% late": {"ttft": SAFE, "itl": SAFE},
}
ATTEMPTS = 3  # of a search, all on the same broken system


def run(burstiness: float, load: float, count: int, seed: int) -> list[Result]:
    traffic = SampledTraffic(Dataset(RECIPE.workload, RECIPE.model), burstiness, None)
    short = Scenario(calibration=CALIBRATION, recipe=RECIPE, traffic=traffic, num_requests=500)
    return replace(short, num_requests=count, seed=seed).run(load * short.saturated_qps)


def samples(*run_arguments) -> dict[str, np.ndarray]:
    results = run(*run_arguments)
    return {m: np.array([v for r in results for v in latencies(r, m)], np.float32) for m in ("e2e", "ttft", "itl")}


def asked_for(cases: dict[str, list[Slo]], *run_arguments) -> dict[str, float]:
    """Returns how many requests the rule asks for in each case, given a simulated run, as in a search."""
    results = run(*run_arguments)
    asked = {}
    for name, slos in cases.items():
        test = SequentialTest([Slo(slo.name, slo.metric, 99, 1e9) for slo in slos], RISK)
        for result in results:
            test.add(result)
        asked[name] = test.look().requests_needed()
    return asked


def certify(cases: dict[str, list[Slo]], asked: dict[str, int], *run_arguments) -> dict[str, tuple[int, float]]:
    """Returns when each case passed, or 0, and the lowest risk at which it would have."""
    results = run(*run_arguments)
    outcomes = {}
    for name, slos in cases.items():
        holds = BROKEN not in CASES[name].values()
        test = SequentialTest(slos, RISK)
        passed_at = 0
        weight = -np.inf
        for number, result in enumerate(results[: asked[name]], 1):
            test.add(result)
            if test.is_time_to_look or number == asked[name]:
                slo_result = test.look()
                if slo_result.verdict == "pass":
                    passed_at = passed_at or number
                    weight = max(weight, min(each.weight_for for each in slo_result.evidence))
                if slo_result.verdict == "fail" or (passed_at and holds):
                    break
        outcomes[name] = passed_at, float(np.exp(-weight))
    return outcomes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=300)
    parser.add_argument("--load", type=float, default=0.3, help="the share of the saturated rate")
    arguments = parser.parse_args()
    print("| arrivals | p99 SLO | requests asked for | passed | median requests to pass | with 3 attempts |")
    print("|---|---|---|---|---|---|")
    for burstiness in (1, 0.3):
        with ProcessPoolExecutor() as pool:

            def many(task, fixed: tuple, count: int, seeds: range, burstiness: float = burstiness) -> list:
                futures = [pool.submit(task, *fixed, burstiness, arguments.load, count, seed) for seed in seeds]
                return [future.result() for future in futures]

            note(f"Burstiness {burstiness}: finding the true percentiles")
            truth = many(samples, (), 20_000, range(10**6, 10**6 + 30))
            every = {metric: np.concatenate([part[metric] for part in truth]) for metric in truth[0]}
            cases = {
                name: [Slo(f"p99_{m}", m, 99, float(np.percentile(every[m], at))) for m, at in limits.items()]
                for name, limits in CASES.items()
            }
            answers = many(asked_for, (cases,), 8000, range(2 * 10**6, 2 * 10**6 + 10))
            asked = {name: round(statistics.median(answer[name] for answer in answers)) for name in cases}
            outcomes = many(certify, (cases, asked), max(asked.values()), range(arguments.runs))
        for name in cases:
            passed = [outcome[name][0] for outcome in outcomes if outcome[name][0]]
            shares = [np.mean([outcome[name][1] <= risk_of(n) for outcome in outcomes]) for n in range(ATTEMPTS)]
            if BROKEN in CASES[name].values():
                last = f"| | {1 - np.prod([1 - share for share in shares]):.1%}"
            else:
                last = f"| {statistics.median(passed):,.0f} | "
            arrivals = "Poisson" if burstiness == 1 else f"burstiness {burstiness}"
            print(f"| {arrivals} | {name} | {asked[name]:,} | {len(passed) / len(outcomes):.1%} {last} |", flush=True)


if __name__ == "__main__":
    main()
