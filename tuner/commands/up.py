"""`tune up`: starts a deployment, or brings the one of that name in line with its recipe."""

import os
import time

from tune.engine.errors import ConfigError
from tune.tuner.deploy.plan.plan import Plan
from tune.tuner.deploy.registry import records as registry
from tune.tuner.deploy.registry.control import Done, Reply, Said
from tune.tuner.deploy.registry.listener import listen
from tune.tuner.deploy.supervisor import detached
from tune.tuner.deploy.supervisor.supervisor import supervise
from tune.tuner.recipe import files
from tune.tuner.recipe.schema import Recipe
from tune.tuner.report.deployment import show_ready, show_recipe, show_said, show_update, warn_about_certificate
from tune.tuner.report.terminal import say


def run(
    arguments: list[str] | None,
    detach: bool,
    recreate: bool,
    headless: bool,
    node_rank: int | None,
    head: str | None,
    start: float,
) -> None:
    """Runs `tune up`. `start` is when the command began, by `time.monotonic`."""
    misplaced_flag = (detach or recreate) if headless else (node_rank or head)
    if misplaced_flag:
        raise ConfigError("--node-rank and --head go with --headless, and --detach and --recreate without it")
    loaded = files.load(arguments or [])
    show_recipe(loaded, with_workload=not headless)
    if headless:
        from tune.tuner.deploy.cluster.headless import serve_as_node

        serve_as_node(loaded.recipe, node_rank, head)
    else:
        up(loaded.recipe, start, detach=detach, recreate=recreate)


def up(recipe: Recipe, start: float, *, detach: bool, recreate: bool) -> None:
    """In the foreground, a new deployment runs until it is stopped. An update always returns."""
    if not registry.find(recipe.name):
        listen(recipe.server).close()  # a taken port is reported before anything is downloaded
        if recipe.cluster.nodes > 1:
            from tune.tuner.deploy.cluster.headless import cluster_key

            cluster_key(os.environ)  # and so is a missing secret
    plan = Plan.of(recipe, always_sized=recreate)
    warn_about_certificate(recipe)
    if plan.record:
        try:
            return show_update(plan.update(recreate, show_said), time.monotonic() - start)
        except KeyboardInterrupt:
            say("An update that has begun goes on; `tune ps` shows when it is done.")
            raise
    wanted = plan.download()
    if detach:
        return show_ready(
            detached.start(recipe.name, wanted, show_said).status, time.monotonic() - start, detached=True
        )

    def tell(reply: Reply) -> None:
        if isinstance(reply, Said):
            show_said(reply)
        elif isinstance(reply, Done):
            show_ready(reply.status, time.monotonic() - start, detached=False)

    return supervise(wanted, tell, prints_log=True)
