"""`tune search` against the usual grid and against random search, on short chats mixed with long prompts.

All three run on tune's engine. Their winners then meet the same fresh arrivals on a real server.
"""

import argparse
import itertools
import math
import os
import random
import tempfile
import time
from contextlib import closing
from pathlib import Path

from harness import SMOLLM2, machine, note

from tune.tuner.bench.load import Schedule
from tune.tuner.certify.verify import run_verification
from tune.tuner.recipe import files
from tune.tuner.recipe.schema import Recipe
from tune.tuner.report.progress import SearchProgress
from tune.tuner.report.verdict import describe_changes
from tune.tuner.search.running.job import SearchJob, default_search_budget_s
from tune.tuner.search.space import Space
from tune.tuner.simulate.scenario import interpolate_capacity
from tune.tuner.trial.probe import Probe, run_probe
from tune.tuner.trial.server import TrialServer
from tune.tuner.trial.settings import Settings
from tune.tuner.workload.dataset import Dataset
from tune.tuner.workload.traffic import SampledTraffic

GRID = [
    {"scheduler.max_num_seqs": seqs, "scheduler.max_num_batched_tokens": tokens}
    for seqs, tokens in itertools.product((128, 256), (512, 1024, 2048, 4096))
]
RUN = 100  # requests in each run of the grid
STEPS = 10  # from the saturated rate down to nothing
RANDOM_RUN_S = 15
RANDOM_GAIN = 1.15  # by which random settings must beat the best so far


def write_workload(folder: str) -> list[str]:
    """Writes short chats mixed with long prompts, and returns the overrides that make them a recipe's workload."""
    file = Path(folder, "mix.csv")
    rng = random.Random(0)
    lengths = [rng.randint(192, 320) if rng.random() < 0.08 else rng.randint(8, 24) for _ in range(4000)]
    file.write_text("in,out\n" + "".join(f"{length},{rng.randint(4, 12)}\n" for length in lengths))
    return [f"workload.dataset={file}", "workload.columns={input_tokens: in, output_tokens: out}"]


def grid_search(recipe: Recipe, traffic: SampledTraffic) -> tuple[Settings, float]:
    """The usual method. Returns the best cell, and the rate at which one run of it passed."""
    claims = []
    seeds = itertools.count(1000)
    for cell in GRID:
        with closing(TrialServer(recipe, traffic.dataset)) as trial_server:
            server = trial_server.serve(cell, exactly=True)
            claim = 0.0
            burst = server.run(Schedule(traffic.samples(next(seeds)), [0.0] * RUN, 600))
            saturated_qps = RUN / (max(result.ended for result in burst) - burst[0].due)
            for step, seed in zip(range(STEPS, 0, -1), seeds, strict=False):
                qps = saturated_qps * step / STEPS
                results = server.run(Schedule(traffic.samples(seed), traffic.arrivals(qps, RUN, seed), 600))
                if Probe.of(qps, results, recipe.slos).strain <= 1:
                    claim = qps
                    break
        note(f"  {describe_changes(cell)}: saturated at {saturated_qps:.3g}/s, passed at {claim:.3g}/s")
        claims.append((cell, claim))
    return max(claims, key=lambda pair: pair[1])


def random_search(recipe: Recipe, traffic: SampledTraffic, budget_s: float) -> tuple[Settings, float]:
    """Gets tune's space, live changes and early stops, and starts from the recipe. It lacks only the simulator."""
    deadline = time.monotonic() + budget_s
    rng = random.Random(0)
    space = Space.of(recipe)
    settings = best = space.own
    best_qps = 0.0
    with closing(TrialServer(recipe, traffic.dataset, ceilings=space.ceilings)) as trial_server:
        while time.monotonic() + trial_server.restart_s(settings) + RANDOM_RUN_S < deadline:
            qps = best_qps * RANDOM_GAIN or 2.0
            while True:
                server = trial_server.serve(settings)
                probed = run_probe(
                    server, traffic, recipe.slos, qps=qps, duration_s=RANDOM_RUN_S, seed=0, deadline=deadline
                )
                if not (probed and probed[0].met):
                    break
                best, best_qps = settings, qps
                qps *= 1.5 if settings == space.own else RANDOM_GAIN
            settings = {name: rng.choice(values) for name, values in space.choices.items()}
    return best, best_qps


def capacities(
    recipe: Recipe, traffic: SampledTraffic, entrants: list[Settings], guess: float, count: int
) -> list[float]:
    """Finds each one's highest rate on the same requests, in turns. No run stops early, so their strains compare."""
    space = Space.of(recipe)
    points = [[] for _ in entrants]  # of a rate and its strain
    with closing(TrialServer(recipe, traffic.dataset, ceilings=space.ceilings)) as trial_server:
        while any(_next_rate(known, guess) for known in points):
            for settings, known in zip(entrants, points, strict=True):
                qps = _next_rate(known, guess)
                if not qps:
                    continue
                server = trial_server.serve(space.own | settings)
                results = server.run(Schedule(traffic.samples(77), traffic.arrivals(qps, count, 77), 600))
                known.append((qps, Probe.of(qps, results, recipe.slos).strain))
                note(f"  {describe_changes(settings)} at {qps:.3g}/s: {known[-1][1]:.2f} of the limits")
    return [interpolate_capacity(*_bracket(known)) if all(_bracket(known)) else 0.0 for known in points]


def _bracket(known: list[tuple[float, float]]) -> tuple:
    """Returns the points with the highest rate that met the SLOs and the lowest that missed them, or None for each."""
    return max((p for p in known if p[1] <= 1), default=None), min((p for p in known if p[1] > 1), default=None)


def _next_rate(known: list[tuple[float, float]], guess: float) -> float | None:
    """Returns None once the capacity is bracketed, or six rates have all been missed."""
    met, missed = _bracket(known)
    if met:
        return None if missed else met[0] * 1.3
    if missed:
        return missed[0] / 1.4 if len(known) < 6 else None
    return guess


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOLLM2)
    parser.add_argument("--ttft", default="2s")
    parser.add_argument("--itl", default="600ms")
    parser.add_argument("--requests", type=int, default=300, help="in each run that compares the winners")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TUNE_HOME"] = folder
        workload = write_workload(folder)
        slos = [f"slo.p99_ttft={arguments.ttft}", f"slo.p99_itl={arguments.itl}"]
        fixed_limits = "search.space={scheduler.policy: [fcfs], model.quantization: [none], cache.dtype: [auto]}"
        race(files.load([arguments.model, fixed_limits, *slos, *workload]).recipe, arguments.requests)


def race(recipe: Recipe, count: int) -> None:
    traffic = SampledTraffic(Dataset(recipe.workload, recipe.model), 1, None)
    space = Space.of(recipe)
    start = time.monotonic()
    result = SearchJob(recipe, default_search_budget_s(recipe)).run(SearchProgress(start), start, certify=False)
    ours, ours_s = result.selection.after, result.elapsed_s

    note("Random search")
    lucky, lucky_qps = random_search(recipe, traffic, ours_s)

    note("The grid")
    start = time.monotonic()
    cell, claim = grid_search(recipe, traffic)
    grid_s = time.monotonic() - start

    rows = {
        "tune search": (space.changes(ours.settings), ours_s, ours.qps),
        "grid": (cell, grid_s, claim),
        "random search": (space.changes(lucky), ours_s, lucky_qps),
        "default recipe": ({}, 0, math.nan),
    }
    note("The winners on fresh traffic")
    entrants = list({describe_changes(row[0]): row[0] for row in rows.values()}.values())
    found = capacities(recipe, traffic, entrants, ours.qps, count)
    carried = {name: found[entrants.index(row[0])] for name, row in rows.items()}
    print(f"{recipe.model.name} on {machine()}, {' and '.join(map(str, recipe.slos))}")
    print("| method | winner | time | claimed, requests/s | carried | against the default |\n|---|---|---|---|---|---|")
    for name, (settings, seconds, claimed) in rows.items():
        gain = carried[name] / carried["default recipe"] if carried["default recipe"] else math.inf
        figures = f"{seconds:.0f} s | {claimed:.3g} | {carried[name]:.3g} | {gain:.2f}×"
        print(f"| {name} | {describe_changes(settings)} | {figures} |")
    print(f"tune search took {ours_s / grid_s:.1%} of the grid's time.", flush=True)

    if claim:
        start = time.monotonic()
        tested = run_verification(recipe.changed(cell), claim, start + 300, SearchProgress(start)).attempt
        shares = ", ".join(f"{each.slo.name} {each.late / each.samples:.1%}" for each in tested.slo_result.evidence)
        print(f"Verifying the grid: {tested.verdict} after {tested.slo_result.requests} requests; late: {shares}")


if __name__ == "__main__":
    main()
