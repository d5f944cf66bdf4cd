"""From a bench command's flags to its recipe, dataset, load and server."""

import functools
import json
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from tune.engine.config.schema import ModelConfig
from tune.engine.errors import ConfigError
from tune.tuner.bench.serve import Bench, Load, server_for
from tune.tuner.bench.summary import ALL_METRICS, Figures
from tune.tuner.bench.target import CHAT, COMPLETIONS, connect, is_chat
from tune.tuner.commands.bench.flags import GOODPUT_PAIR, FigureFlags, OutputFlags, ServerFlags, WorkloadFlags
from tune.tuner.recipe import files
from tune.tuner.recipe.schema import Recipe
from tune.tuner.recipe.slo import Slo, flag_seconds, parse_flags
from tune.tuner.report.deployment import show_recipe
from tune.tuner.report.output import Output
from tune.tuner.report.terminal import say
from tune.tuner.workload.dataset import Dataset

_DEFAULT_QPS = 10.0
_VLLM_NUM_PROMPTS = 1000


def load_workload(
    arguments: Sequence[str],
    flags: WorkloadFlags,
    output: OutputFlags,
    server: ServerFlags | None = None,
    defaults: Sequence[str] = (),
    with_arrivals: bool = True,
) -> tuple[Recipe, Dataset, Output]:
    """`defaults` are the command's own overrides. With a server's URL, the model is only a name and a tokenizer."""
    url = server and server.url
    if server and server.burstiness is not None:
        arguments = [*arguments, f"workload.burstiness={min(server.burstiness, 1e6)}"]
    arguments = [*(text for text in arguments if not GOODPUT_PAIR.fullmatch(text)), *flags.overrides()]
    loaded = files.load(arguments, defaults)
    if flags.model and not url and flags.model not in loaded.recipe.server.served_model_name:
        loaded = files.load([*arguments, f"model.name={json.dumps(flags.model, ensure_ascii=False)}"], defaults)
    out = Output(output, loaded)
    show_recipe(loaded, with_workload=False)
    say(f"Workload: {loaded.recipe.workload if with_arrivals else loaded.recipe.workload.requests}")
    other = flags.tokenizer or (url and flags.model)
    dataset = Dataset(loaded.recipe.workload, ModelConfig(name=other) if other else loaded.recipe.model, say)
    return loaded.recipe, dataset, out


def numbers(flag: str, text: str, most: float) -> list[float]:
    try:
        values = sorted({float(part) for part in text.split(",")})
    except ValueError:
        values = [math.nan]
    if not all(0 < value <= most for value in values):
        raise ConfigError(f"{flag} {text}: expected numbers above 0 and up to {most:g}, with commas between them")
    return values


def figures_of(flags: FigureFlags, recipe: Recipe, arguments: Sequence[str]) -> Figures:
    """All but the first of `--goodput ttft:200 tpot:50` arrive among the arguments."""
    metrics = [name.strip().replace("e2el", "e2e") for name in flags.percentile_metrics.split(",")]
    if unknown := set(metrics) - set(ALL_METRICS):
        raise ConfigError(f"--percentile-metrics: unknown {min(unknown)!r}; expected ttft, tpot, itl, max_itl or e2el")
    slos = [Slo.parse(*pair) for pair in parse_flags(flags.slo).items()] if flags.slo else recipe.slos
    limits = {}
    for pair in [*" ".join(flags.goodput or ()).split(), *filter(GOODPUT_PAIR.fullmatch, arguments)]:
        if not (match := GOODPUT_PAIR.fullmatch(pair)):
            raise ConfigError(f"--goodput {pair}: expected ttft, tpot, itl or e2el, a colon, and milliseconds")
        limits[match[1].replace("e2el", "e2e")] = float(match[2]) / 1e3
    limits = limits or {slo.metric: min(s.limit_s for s in slos if s.metric == slo.metric) for slo in slos}
    return Figures(metrics, numbers("--metric-percentiles", flags.metric_percentiles, 100), slos, limits)


def load_of(
    qps: float | None, speed: float | None, dataset: Dataset, workload: WorkloadFlags, flags: ServerFlags
) -> Load:
    if speed is not None and (qps is not None or not dataset.has_times):
        raise ConfigError("--speed replays a trace at its own times, so it needs a trace with times, and no --qps")
    count, duration_s = flags.num_prompts, flag_seconds("--duration", flags.duration) if flags.duration else None
    for_vllm = workload.dataset_name not in (None, "azure", "mooncake") or (flags.backend and not dataset.has_times)
    if for_vllm and not (duration_s or speed):
        qps, count = math.inf if qps is None else qps, count or _VLLM_NUM_PROMPTS
    if qps is None and not dataset.has_times:
        qps = math.inf if flags.max_concurrency else _DEFAULT_QPS
    drain_s = flag_seconds("--drain", flags.drain)
    return Load(qps, count, duration_s, drain_s, flags.max_concurrency, 1.0 if speed is None else speed, workload.seed)


def sweep_load(workload: WorkloadFlags, flags: ServerFlags) -> Load:
    """Its rate is set anew for each point."""
    duration_s = (
        flag_seconds("--duration", flags.duration or "10s") if flags.duration or not flags.num_prompts else None
    )
    drain_s = flag_seconds("--drain", flags.drain)
    load = Load(None, flags.num_prompts, duration_s, drain_s, flags.max_concurrency, seed=workload.seed)
    load.check(1)
    return load


@contextmanager
def warm_bench(
    recipe: Recipe, dataset: Dataset, figures: Figures, workload: WorkloadFlags, flags: ServerFlags
) -> Iterator[Bench]:
    endpoint = flags.endpoint or (CHAT if flags.backend == "openai-chat" or dataset.has_messages else COMPLETIONS)
    if dataset.has_messages and not is_chat(endpoint):
        raise ConfigError(f"{recipe.workload.dataset} has messages, which --endpoint {endpoint} does not take")
    name = flags.served_model_name or (workload.model if flags.url else None)
    reach = functools.partial(connect, recipe=recipe, endpoint=endpoint, model=name, ignore_eos=flags.ignore_eos)
    with server_for(recipe, flags.url, reach) as target:
        bench = Bench(target, dataset, recipe.workload.burstiness, figures)
        bench.warm_up(flags.num_warmups, flag_seconds("--drain", flags.drain))
        yield bench
