"""`tune bench latency`, `throughput` and `sweep --batch`: run the engine in this process.

Each returns its exit code. They import the engine, and with it torch, only once their input has been checked.
"""

import math
from collections.abc import Sequence
from typing import Any

from tune.engine.errors import ConfigError
from tune.tuner.commands import exit_codes
from tune.tuner.commands.bench.flags import OutputFlags, ServerFlags, WorkloadFlags
from tune.tuner.commands.bench.prepare import parse_numbers, prepare
from tune.tuner.report.bench import TerminalReporter, batch_sheet, latency_sheet, throughput_sheet

_MAX_BATCH_SIZE = 4096
_LATENCY_WORKLOAD = "workload={input_len: 32, output_len: 128}"  # as in `vllm bench latency`


def latency(
    arguments: Sequence[str],
    workload: WorkloadFlags,
    output: OutputFlags,
    *,
    batch_size: int,
    num_warmups: int,
    num_iterations: int,
) -> int:
    setup = prepare(arguments, workload, output, defaults=[_LATENCY_WORKLOAD], with_arrivals=False)
    from tune.tuner.bench import offline

    reporter = TerminalReporter()
    llm = offline.start_engine(setup.recipe.engine, reporter)
    result = offline.latency(
        llm,
        setup.dataset,
        reporter,
        batch_size=batch_size,
        num_warmups=num_warmups,
        num_iterations=num_iterations,
        seed=workload.seed,
    )
    samples_s = {"Batch": result["latencies"]}
    setup.writer.write("latency", result, latency_sheet(result), lambda plots: [plots.distributions(samples_s)])
    return _exit_code(result)


def throughput(arguments: Sequence[str], workload: WorkloadFlags, output: OutputFlags, *, num_prompts: int) -> int:
    setup = prepare(arguments, workload, output, with_arrivals=False)
    num_requests = workload.requests_for(num_prompts)
    from tune.tuner.bench import offline

    reporter = TerminalReporter()
    llm = offline.start_engine(setup.recipe.engine, reporter)
    result = offline.throughput(llm, setup.dataset, reporter, num_prompts=num_requests, seed=workload.seed)
    setup.writer.write("throughput", result, throughput_sheet(result), lambda plots: [plots.rate_over_time(result)])
    return _exit_code(result)


def batch_sweep(
    arguments: Sequence[str],
    workload: WorkloadFlags,
    server: ServerFlags,
    output: OutputFlags,
    *,
    qps: str | None,
    batch_sizes: str,
) -> int:
    setup = prepare(arguments, workload, output, server, with_arrivals=False)
    if qps or server != ServerFlags() or setup.recipe.workload.dataset != "random":
        raise ConfigError("--batch runs the engine here on random prompts, so it takes no server, rate or dataset")
    if not setup.recipe.workload.generates:
        raise ConfigError("--batch times decode steps, which only generation has; use `tune bench latency`")
    sizes = sorted({math.ceil(size) for size in parse_numbers("--batch-sizes", batch_sizes, _MAX_BATCH_SIZE)})
    from tune.tuner.bench import steps

    result = steps.batch_sweep(setup.recipe, sizes, TerminalReporter())
    setup.writer.write("batch_sweep", result, batch_sheet(result), lambda plots: [plots.roofline(result)])
    return _exit_code(result)


def _exit_code(result: dict[str, Any]) -> int:
    return exit_codes.INTERRUPTED if result["interrupted"] else exit_codes.DONE
