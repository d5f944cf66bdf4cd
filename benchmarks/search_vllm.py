"""`tune search` of a real vLLM against the usual grid, on short chats mixed with long prompts.

`vllm` must be on the PATH, from an environment of its own. The search runs to its certificate. Every cell of the grid
then gets the same requests at the winner's limit, and the cell that does best is compared with the winner.
"""

import argparse
import itertools
import os
import tempfile
import time
from contextlib import closing

from harness import machine, note
from search_race import capacities, write_workload

from tune.tuner.bench.load import Schedule
from tune.tuner.recipe import files
from tune.tuner.report.progress import SearchProgress
from tune.tuner.report.verdict import describe_changes
from tune.tuner.search.running.job import SearchJob
from tune.tuner.trial.probe import Probe
from tune.tuner.trial.server import TrialServer
from tune.tuner.workload.dataset import Dataset
from tune.tuner.workload.traffic import SampledTraffic

GRID = [
    {"external.params.max_num_seqs": str(seqs), "external.params.max_num_batched_tokens": str(tokens)}
    for seqs, tokens in itertools.product((128, 256), (512, 1024, 2048, 4096))
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", default=["slo={p90_ttft: 2s, p90_itl: 200ms}"], help="of the recipe")
    parser.add_argument("--budget", type=float, default=1200, help="of the search, in seconds")
    parser.add_argument("--requests", type=int, default=150, help="in each run that compares settings")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TUNE_HOME"] = folder
        workload = write_workload(folder)
        recipe = files.load(["vllm", *workload, *options.overrides]).recipe
        start = time.monotonic()
        result = SearchJob(recipe, options.budget).run(SearchProgress(start), start)
        winner = result.selection.after.settings
        print(f"{recipe.model.name} on {machine()}, {' and '.join(map(str, recipe.slos))}")
        print(
            f"{describe_changes(result.selection.changes)}: {result.verdict} at {result.deciding_attempt.qps:g}/s, "
            f"after {result.server_starts - 1} restarts and {result.elapsed_s:.0f} s",
            flush=True,
        )

        traffic = SampledTraffic(Dataset(recipe.workload, recipe.model), 1, None)
        arrivals = traffic.arrivals(result.breaks_at_qps, options.requests, 7)
        strains = []
        with closing(TrialServer(recipe, traffic.dataset)) as trial_server:
            for cell in GRID:
                results = trial_server.serve(cell).run(Schedule(traffic.samples(7), arrivals, 600))
                strains.append(Probe.of(result.breaks_at_qps, results, recipe.slos).strain)
                note(f"  {describe_changes(cell)}: {strains[-1]:.2f} of the limits")
        best_cell = GRID[strains.index(min(strains))]
        ours, grids = capacities(recipe, traffic, [winner, best_cell], result.breaks_at_qps, options.requests)
        print(f"The winner carries {ours:.3g}/s, and the best cell ({describe_changes(best_cell)}) {grids:.3g}/s")


if __name__ == "__main__":
    main()
