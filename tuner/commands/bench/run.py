"""The `tune bench` commands, from their flags to their exit codes. Only those that run an engine here load torch."""

import math
from collections.abc import Sequence

from tune.engine.errors import ConfigError
from tune.tuner.bench.summary import Summary
from tune.tuner.commands import exit_codes
from tune.tuner.commands.bench import prepare
from tune.tuner.commands.bench.flags import FigureFlags, OutputFlags, ServerFlags, WorkloadFlags
from tune.tuner.report import bench as sheets

_MOST_QPS, _LARGEST_BATCH = 1e5, 4096


def serve(
    arguments: Sequence[str],
    workload: WorkloadFlags,
    server: ServerFlags,
    shown: FigureFlags,
    output: OutputFlags,
    qps: float | None,
    speed: float | None,
) -> int:
    recipe, dataset, out = prepare.load_workload(arguments, workload, output, server)
    figures = prepare.figures_of(shown, recipe, arguments)
    load = prepare.load_of(qps, speed, dataset, workload, server)
    load.check(recipe.workload.burstiness)
    with prepare.warm_bench(recipe, dataset, figures, workload, server) as run:
        summary = run.measure(load)
    about = {"model_id": run.target.model, "request_rate": load.qps, "max_concurrency": load.max_concurrency}
    result = about | {"num_prompts": len(summary.results)} | summary.to_json(output.save_detailed)
    out.deliver("serve", result, sheets.serve_sheet(summary), lambda plots: plots.serve_plots(summary))
    return _exit_code([summary], judged=bool(shown.slo))


def sweep(
    arguments: Sequence[str],
    workload: WorkloadFlags,
    server: ServerFlags,
    shown: FigureFlags,
    output: OutputFlags,
    qps: str | None,
) -> int:
    recipe, dataset, out = prepare.load_workload(arguments, workload, output, server)
    rates, load = prepare.numbers("--qps", qps, _MOST_QPS) if qps else None, prepare.sweep_load(workload, server)
    figures = prepare.figures_of(shown, recipe, arguments)
    with prepare.warm_bench(recipe, dataset, figures, workload, server) as run:
        points = run.sweep(load, rates, recipe.scheduler.max_num_seqs)
    result = {"model_id": run.target.model, "interrupted": points[-1].interrupted}
    result["points"] = [point.to_json(output.save_detailed) for point in points]
    out.deliver("sweep", result, sheets.sweep_sheet(points), lambda plots: plots.sweep_plots(points))
    return _exit_code(points, judged=bool(shown.slo))


def batch_sweep(
    arguments: Sequence[str],
    workload: WorkloadFlags,
    server: ServerFlags,
    output: OutputFlags,
    qps: str | None,
    batch_sizes: str,
) -> int:
    recipe, _, out = prepare.load_workload(arguments, workload, output, server, with_arrivals=False)
    if qps or server != ServerFlags() or recipe.workload.dataset != "random":
        raise ConfigError("--batch runs the engine here on random prompts, so it takes no server, rate or dataset")
    sizes = sorted({math.ceil(size) for size in prepare.numbers("--batch-sizes", batch_sizes, _LARGEST_BATCH)})
    from tune.tuner.bench import steps

    result = steps.batch_sweep(recipe, sizes)
    out.deliver("batch_sweep", result, sheets.batch_sheet(result), lambda plots: [plots.roofline(result)])
    return exit_codes.INTERRUPTED if result["interrupted"] else exit_codes.DONE


def latency(
    arguments: Sequence[str], workload: WorkloadFlags, output: OutputFlags, batch_size: int, warmups: int, times: int
) -> int:
    defaults = ["workload={input_len: 32, output_len: 128}"]
    recipe, dataset, out = prepare.load_workload(arguments, workload, output, defaults=defaults, with_arrivals=False)
    from tune.tuner.bench import offline

    result = offline.latency(offline.start_engine(recipe.engine), dataset, batch_size, warmups, times, workload.seed)
    samples = {"Batch": result["latencies"]}
    out.deliver("latency", result, sheets.latency_sheet(result), lambda plots: [plots.distributions(samples)])
    return exit_codes.INTERRUPTED if result["interrupted"] else exit_codes.DONE


def throughput(arguments: Sequence[str], workload: WorkloadFlags, output: OutputFlags, num_prompts: int) -> int:
    recipe, dataset, out = prepare.load_workload(arguments, workload, output, with_arrivals=False)
    from tune.tuner.bench import offline

    result = offline.throughput(offline.start_engine(recipe.engine), dataset, num_prompts, workload.seed)
    sheet = sheets.throughput_sheet(result)
    out.deliver("throughput", result, sheet, lambda plots: [plots.rate_over_time(result)])
    return exit_codes.INTERRUPTED if result["interrupted"] else exit_codes.DONE


def _exit_code(runs: list[Summary], judged: bool) -> int:
    """A sweep misses its SLOs only if every rate does."""
    if runs[-1].interrupted:
        return exit_codes.INTERRUPTED
    if not any(run.completed for run in runs):
        return exit_codes.FAILED
    if judged and all(run.missed_an_slo for run in runs):
        return exit_codes.SLO_MISSED
    return exit_codes.INCONCLUSIVE if judged and any(map(math.isnan, runs[0].slo_s.values())) else exit_codes.DONE
