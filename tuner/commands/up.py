"""`tune up`: starts a deployment, or brings the one of that name in line with its recipe."""

import os
import time

from tune.engine.errors import ConfigError
from tune.tuner.commands.loading import load_recipe
from tune.tuner.deploy.plan.plan import Plan
from tune.tuner.deploy.registry import records as registry
from tune.tuner.deploy.registry.control import ControlReply, Done, Notice
from tune.tuner.deploy.registry.listener import listen
from tune.tuner.deploy.supervisor import detached
from tune.tuner.recipe.schema import Recipe
from tune.tuner.report.deployment import show_notice, show_ready, show_recipe, show_update, warn_about_certificate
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
    """Runs `tune up`. `start` is when the command began, by `time.monotonic`.

    In the foreground, a new deployment runs until it is stopped. An update always returns.
    """
    misplaced_flag = (detach or recreate) if headless else (node_rank or head)
    if misplaced_flag:
        raise ConfigError("--node-rank and --head go with --headless, and --detach and --recreate without it")
    loaded = load_recipe(arguments or [])
    show_recipe(loaded, with_workload=not headless)
    recipe = loaded.recipe
    if headless:
        from tune.tuner.deploy.cluster.headless import serve_as_node

        serve_as_node(recipe, node_rank, head, say)
        return

    if not registry.find(recipe.name):
        _check_before_downloading(recipe)
    plan = Plan.of(recipe, always_sized=recreate)
    warn_about_certificate(recipe)
    if plan.record:
        _update(plan, recreate, start)
    elif detach:
        done = detached.start(recipe.name, plan.prepare(), show_notice)
        show_ready(done.status, time.monotonic() - start, detached=True)
    else:
        _serve_in_foreground(plan, start)


def _check_before_downloading(recipe: Recipe) -> None:
    """Raises for a taken port or a missing cluster secret, which a user should not learn of after a long download."""
    listen(recipe.server).close()
    if recipe.cluster.nodes > 1:
        from tune.tuner.deploy.cluster.headless import cluster_key

        cluster_key(os.environ)


def _update(plan: Plan, recreate: bool, start: float) -> None:
    try:
        done = plan.update(recreate, show_notice)
    except KeyboardInterrupt:
        say("An update that has begun goes on; `tune ps` shows when it is done.")
        raise
    show_update(done, time.monotonic() - start)


def _serve_in_foreground(plan: Plan, start: float) -> None:
    from tune.tuner.deploy.supervisor.supervisor import supervise

    def show(reply: ControlReply) -> None:
        if isinstance(reply, Notice):
            show_notice(reply)
        elif isinstance(reply, Done):
            show_ready(reply.status, time.monotonic() - start, detached=False)

    supervise(plan.prepare(), show, prints_log=True)
