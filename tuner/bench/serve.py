"""`tune bench serve` and `sweep`: picks the server and the arrivals, and runs the load."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

import msgspec

from tune.engine.errors import ConfigError, EngineError
from tune.tuner.bench.acceptance import Acceptance
from tune.tuner.bench.client import Result
from tune.tuner.bench.load import Interrupted, Schedule, refuse, run_alone, run_load
from tune.tuner.bench.metrics import round_down
from tune.tuner.bench.summary import Figures, Summary
from tune.tuner.bench.target import Target
from tune.tuner.deploy.registry import records as registry
from tune.tuner.deploy.temporary import deploy, on_free_port
from tune.tuner.recipe import files
from tune.tuner.recipe.schema import Recipe
from tune.tuner.report.terminal import progress_bar, say
from tune.tuner.workload.arrivals import MAX_REQUESTS, arrival_times, arrivals_within
from tune.tuner.workload.dataset import Dataset

DEFAULT_DURATION_S = 30.0
_SWEEP_SHARES = (0.1, 0.3, 0.5, 0.7, 0.85, 1.0, 1.2)  # of the saturated rate
_MIN_SWEEP_REQUESTS = 10
_HOPELESS = ("HTTP 401", "HTTP 403", "HTTP 404")  # as the first answer of a run


@dataclass(frozen=True)
class Load:
    qps: float | None  # None replays a trace at its own times
    num_prompts: int | None = None
    duration_s: float | None = None
    drain_s: float = 30.0
    max_concurrency: int | None = None
    speed: float = 1.0
    seed: int = 0

    def check(self, burstiness: float) -> None:
        """Refuses a load before a server is started for it."""
        for flag, value in (("--qps", self.qps), ("--speed", self.speed)):
            if value is not None and not value > 0:
                raise ConfigError(f"{flag} must be above 0, got {value:g}")
        if self.num_prompts is not None and self.duration_s is not None:
            raise ConfigError("give --num-prompts or --duration, not both")
        if self.qps == math.inf and not (self.num_prompts or self.max_concurrency):
            raise ConfigError("--qps inf sends everything at once, so it needs --num-prompts or --max-concurrency")
        if self.qps is not None:
            self._arrivals(self.qps, burstiness)

    def schedule(self, dataset: Dataset, burstiness: float, context_len: int | None) -> Schedule:
        waits = (self.drain_s, self.max_concurrency)
        if self.qps is None:
            until_s = (self.duration_s or math.inf) * self.speed
            rows = list(itertools.islice(dataset.replay(context_len, until_s), self.num_prompts))
            return Schedule(rows, [((row.time_s or 0) - (rows[0].time_s or 0)) / self.speed for row in rows], *waits)
        samples, arrivals = dataset.draw(self.seed, context_len), self._arrivals(self.qps, burstiness)
        if count := len(arrivals) if arrivals else self.num_prompts:
            return Schedule(list(itertools.islice(samples, count)), arrivals, *waits)
        return Schedule(itertools.islice(samples, MAX_REQUESTS), None, *waits, self.duration_s or DEFAULT_DURATION_S)

    def _arrivals(self, qps: float, burstiness: float) -> list[float] | None:
        if math.isinf(qps):
            return None
        if self.num_prompts:
            return arrival_times(qps, burstiness, self.num_prompts, self.seed)
        return arrivals_within(qps, burstiness, self.duration_s or DEFAULT_DURATION_S, self.seed)


@contextmanager
def server_for(recipe: Recipe, base_url: str | None, connect: Callable[[str], Target]) -> Iterator[Target]:
    """Yields the given server, else a deployment that runs the recipe's engine settings, else a new one."""
    deployments = [] if base_url else registry.running()
    running = {d.url: files.of_deployment(d) for d in deployments}
    matching = [
        url for url, other in running.items() if (other.engine, other.external) == (recipe.engine, recipe.external)
    ]
    if url := base_url or next(iter(matching), None):
        target = connect(url)
        say(f"Server: {target.url}, serving {target.model}")
        if target.model not in (recipe.model.name, *recipe.server.served_model_name):
            say("That is not the recipe's model, so only the recipe's workload applies.")
        yield target
        return
    why = "no running deployment has these settings" if deployments else "no deployment is running"
    say(f"Server: one started for this run, since {why}")
    with deploy(on_free_port(recipe), progress=lambda _: None) as deployment:
        for note in deployment.notes:
            say(note)
        yield connect(deployment.url)


@dataclass(frozen=True)
class Bench:
    target: Target
    dataset: Dataset
    burstiness: float
    figures: Figures

    def warm_up(self, count: int, timeout_s: float) -> None:
        """Also finds out at once whether the server takes this kind of request."""
        for sample in itertools.islice(self.dataset.draw(0, self.target.context_len), count):
            run_alone(self.target, msgspec.structs.replace(sample, output_len=min(sample.output_len, 4)), timeout_s)

    def measure(self, load: Load) -> Summary:
        """After Ctrl-C, sums up the requests that had ended."""
        schedule = load.schedule(self.dataset, self.burstiness, self.target.context_len)
        count = len(schedule.samples) if isinstance(schedule.samples, list) else None
        pace = f"over {schedule.arrivals[-1]:,.0f} s" if schedule.arrivals else "as fast as they are taken"
        say(f"Sending {f'{count:,} requests' if count else f'for {schedule.duration_s:g} s,'} {pace}")
        ended: list[Result] = []
        before = Acceptance.of_server(self.target)
        with progress_bar("Requests", count) as tick:

            def on_result(result: Result) -> bool:
                tick()
                ended.append(result)
                return (ended[0].error or "").startswith(_HOPELESS)

            try:
                results, interrupted = run_load(self.target, schedule, on_result), False
            except Interrupted as stop:
                if not stop.results:
                    raise
                results, interrupted = stop.results, True
        if ended and (error := ended[0].error) and error.startswith(_HOPELESS):
            refuse(self.target, error)
        drafts = Acceptance.of_server(self.target).since(before)
        return Summary(results, self.figures, schedule.arrivals is None, interrupted, self.dataset.num_too_long, drafts)

    def sweep(self, load: Load, rates: Sequence[float] | None, saturating: int) -> list[Summary]:
        """Without rates, finds what `saturating` requests at once get through, and climbs until that is passed."""
        points: list[Summary] = []
        try:
            for qps in rates or self._rates_up_to_saturation(load, saturating):
                count = max(2, load.num_prompts or max(_MIN_SWEEP_REQUESTS, round(qps * (load.duration_s or 0))))
                points.append(self.measure(replace(load, qps=qps, num_prompts=count, duration_s=None)))
                if points[-1].interrupted or (points[-1].overloaded and not rates):
                    break
        except KeyboardInterrupt:
            if not points:
                raise
            points[-1].interrupted = True
        return points

    def _rates_up_to_saturation(self, load: Load, saturating: int) -> list[float]:
        say("Finding the saturated rate")
        full = self.measure(replace(load, qps=math.inf, max_concurrency=load.max_concurrency or saturating))
        if full.interrupted:
            raise KeyboardInterrupt
        if not full.completed:
            raise EngineError(f"no request completed: {next(iter(full.failures))}")
        return [round_down(share * full.served_qps) for share in _SWEEP_SHARES]
