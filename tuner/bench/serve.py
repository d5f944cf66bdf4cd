"""`tune bench serve`: picks the server and the arrivals, and runs the load."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import yaml

from tune.engine.errors import ConfigError
from tune.tuner.bench.arrivals import arrival_times, arrivals_within
from tune.tuner.bench.client import Result
from tune.tuner.bench.load import run_alone, run_load
from tune.tuner.bench.metrics import Summary, summarize
from tune.tuner.bench.target import Target, connect
from tune.tuner.deploy import registry
from tune.tuner.deploy.supervisor import deploy, on_free_port
from tune.tuner.recipe.schema import Recipe

DEFAULT_DURATION_S = 30.0


@dataclass(frozen=True)
class Load:
    qps: float
    num_prompts: int | None
    duration_s: float | None
    drain_s: float
    seed: int

    def arrivals(self, burstiness: float) -> list[float]:
        if not self.qps > 0:
            raise ConfigError(f"--qps must be above 0, got {self.qps:g}")
        if self.num_prompts is not None and self.duration_s is not None:
            raise ConfigError("give --num-prompts or --duration, not both")
        if self.num_prompts is not None:
            return arrival_times(self.qps, burstiness, self.num_prompts, self.seed)
        if math.isinf(self.qps):
            raise ConfigError("--qps inf sends everything at once, so it needs --num-prompts")
        return arrivals_within(self.qps, burstiness, self.duration_s or DEFAULT_DURATION_S, self.seed)


@contextmanager
def server_for(recipe: Recipe, base_url: str | None, say: Callable[[str], None]) -> Iterator[Target]:
    """Yields the given server, else a deployment that runs the recipe's engine settings, else a new one."""
    deployments = [] if base_url else registry.running()
    matching = [
        d.url for d in deployments if Recipe.model_validate(yaml.safe_load(d.recipe_yaml)).engine == recipe.engine
    ]
    if url := base_url or next(iter(matching), None):
        target = connect(url, recipe)
        say(f"Server: {url}, serving {target.model}")
        if target.model not in (recipe.model.name, *recipe.server.served_model_name):
            say("That is not the recipe's model, so only the recipe's workload applies.")
        yield target
        return
    why = "no running deployment has these settings" if deployments else "no deployment is running"
    say(f"Server: one started for this run, since {why}")
    with deploy(on_free_port(recipe), progress=lambda _: None) as deployment:
        for note in deployment.info.notes:
            say(note)
        yield connect(deployment.url, recipe)


def measure(target: Target, recipe: Recipe, arrivals: list[float], drain_s: float, tick: Callable[[], None]) -> Summary:
    """Runs the load after a warm-up request, which is not counted. Calls `tick` as each request ends."""

    def on_result(_: Result) -> bool:
        tick()
        return False

    short = recipe.workload.model_copy(update={"output_len": min(recipe.workload.output_len, 4)})
    run_alone(target, short, drain_s)
    return summarize(run_load(target, recipe.workload, arrivals, drain_s, on_result), recipe.slos)
