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
from tune.tuner.certify.verify import verify
from tune.tuner.recipe import files
from tune.tuner.recipe.schema import Recipe
from tune.tuner.report.progress import Progress
from tune.tuner.report.verdict import describe
from tune.tuner.search.job import Job, default_budget_s
from tune.tuner.search.space import Settings, Space
from tune.tuner.simulate.forecast import interpolated
from tune.tuner.trial.probe import Probe, probe
from tune.tuner.trial.server import TrialServer
from tune.tuner.workload.dataset import Dataset
from tune.tuner.workload.traffic import Drawn

GRID = [
    {"scheduler.max_num_seqs": seqs, "scheduler.max_num_batched_tokens": tokens}
    for seqs, tokens in itertools.product((128, 256), (512, 1024, 2048, 4096))
]
RUN = 100  # requests in each run of the grid
STEPS = 10  # from the saturated rate down to nothing
RANDOM_RUN_S, RANDOM_GAIN = 15, 1.15


def write_workload(file: Path) -> None:
    draw = random.Random(0)
    lengths = [draw.randint(192, 320) if draw.random() < 0.08 else draw.randint(8, 24) for _ in range(4000)]
    file.write_text("in,out\n" + "".join(f"{length},{draw.randint(4, 12)}\n" for length in lengths))


def grid_search(recipe: Recipe, traffic: Drawn) -> tuple[Settings, float]:
    """The usual method. Returns the best cell, and the rate at which one run of it passed."""
    claims, seeds = [], itertools.count(1000)
    for cell in GRID:
        with closing(TrialServer(recipe, traffic.dataset, Space({}, {}))) as stage:
            server, claim = stage.serve(cell, exactly=True), 0.0
            burst = server.run(Schedule(traffic.samples(next(seeds)), [0.0] * RUN, 600))
            saturated_qps = RUN / (max(result.ended for result in burst) - burst[0].due)
            for step, seed in zip(range(STEPS, 0, -1), seeds, strict=False):
                qps = saturated_qps * step / STEPS
                results = server.run(Schedule(traffic.samples(seed), traffic.arrivals(qps, RUN, seed), 600))
                if Probe.of(qps, results, recipe.slos).strain <= 1:
                    claim = qps
                    break
        note(f"  {describe(cell)}: saturated at {saturated_qps:.3g}/s, passed at {claim:.3g}/s")
        claims.append((cell, claim))
    return max(claims, key=lambda pair: pair[1])


def random_search(recipe: Recipe, traffic: Drawn, budget_s: float) -> tuple[Settings, float]:
    """Gets tune's space, live changes and early stops, and starts from the recipe. It lacks only the simulator."""
    space, draw, deadline = Space.of(recipe), random.Random(0), time.monotonic() + budget_s
    best, best_qps, settings = space.own, 0.0, space.own
    with closing(TrialServer(recipe, traffic.dataset, space)) as stage:
        while time.monotonic() + stage.restart_s(settings) + RANDOM_RUN_S < deadline:
            qps = best_qps * RANDOM_GAIN or 2.0
            while done := probe(stage.serve(settings), traffic, recipe.slos, qps, RANDOM_RUN_S, 0, deadline):
                if not done[0].met:
                    break
                best, best_qps, qps = settings, qps, qps * (1.5 if settings == space.own else RANDOM_GAIN)
            settings = {name: draw.choice(values) for name, values in space.choices.items()}
    return best, best_qps


def capacities(recipe: Recipe, traffic: Drawn, entrants: list[Settings], guess: float, count: int) -> list[float]:
    """Finds each one's highest rate on the same requests, in turns. Whole runs, so that their strains compare."""
    space, points = Space.of(recipe), [[] for _ in entrants]
    with closing(TrialServer(recipe, traffic.dataset, space)) as stage:
        while pending := [pair for pair in zip(entrants, points, strict=True) if _next_rate(pair[1], guess)]:
            for settings, known in pending:
                qps, server = _next_rate(known, guess), stage.serve(space.own | settings)
                results = server.run(Schedule(traffic.samples(77), traffic.arrivals(qps, count, 77), 600))
                known.append((qps, Probe.of(qps, results, recipe.slos).strain))
                note(f"  {describe(settings)} at {qps:.3g}/s: {known[-1][1]:.2f} of the limits")
    return [interpolated(*_bracket(known)) if all(_bracket(known)) else 0.0 for known in points]


def _bracket(known: list[tuple[float, float]]) -> tuple:
    return max((p for p in known if p[1] <= 1), default=None), min((p for p in known if p[1] > 1), default=None)


def _next_rate(known: list[tuple[float, float]], guess: float) -> float | None:
    met, missed = _bracket(known)
    if met and missed:
        return None
    return met[0] * 1.3 if met else guess if not missed else missed[0] / 1.4 if len(known) < 6 else None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOLLM2)
    parser.add_argument("--ttft", default="2s")
    parser.add_argument("--itl", default="600ms")
    parser.add_argument("--requests", type=int, default=300, help="in each run that compares the winners")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TUNE_HOME"] = folder
        write_workload(file := Path(folder, "mix.csv"))
        slos = [f"slo.p99_ttft={arguments.ttft}", f"slo.p99_itl={arguments.itl}"]
        workload = [f"workload.dataset={file}", "workload.columns={input_tokens: in, output_tokens: out}"]
        race(files.load([arguments.model, *slos, *workload]).recipe, arguments.requests)


def race(recipe: Recipe, count: int) -> None:
    traffic, space = Drawn(Dataset(recipe.workload, recipe.model), 1, None), Space.of(recipe)
    start = time.monotonic()
    outcome = Job(recipe, default_budget_s(recipe)).run(Progress(start), start, certify=False)
    ours, ours_s = outcome.choice.after, outcome.elapsed_s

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
    entrants = list({describe(row[0]): row[0] for row in rows.values()}.values())
    found = capacities(recipe, traffic, entrants, ours.qps, count)
    carried = {name: found[entrants.index(row[0])] for name, row in rows.items()}
    print(f"{recipe.model.name} on {machine()}, {' and '.join(map(str, recipe.slos))}")
    print("| method | winner | time | claimed, requests/s | carried | against the default |\n|---|---|---|---|---|---|")
    for name, (settings, seconds, claimed) in rows.items():
        gain = carried[name] / carried["default recipe"] if carried["default recipe"] else math.inf
        print(
            f"| {name} | {describe(settings)} | {seconds:.0f} s | {claimed:.3g} | {carried[name]:.3g} | {gain:.2f}× |"
        )
    print(f"tune search took {ours_s / grid_s:.1%} of the grid's time.", flush=True)

    if claim:
        start = time.monotonic()
        tested = verify(recipe.changed(cell), claim, start + 300, Progress(start)).attempt
        shares = ", ".join(f"{each.slo.name} {each.late / each.samples:.1%}" for each in tested.standing.evidence)
        print(f"Verifying the grid: {tested.verdict} after {tested.standing.requests} requests; late: {shares}")


if __name__ == "__main__":
    main()
