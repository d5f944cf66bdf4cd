"""`tune down`: stops a deployment."""

from tune.tuner.deploy.registry import records as registry
from tune.tuner.report.terminal import say


def run(name: str | None, *, now: bool) -> None:
    outcome = registry.take_down(name, at_once=now)
    say(outcome)
