"""`tune ps`: lists the deployments, with what each one's supervisor says of it."""

import time
from typing import Any

import msgspec

from tune.engine.errors import EngineError
from tune.tuner.deploy.registry import control, log
from tune.tuner.deploy.registry import records as registry
from tune.tuner.report.ps import show_deployments
from tune.tuner.report.terminal import print_json

FORMAT_VERSION = 1


def run(*, json: bool) -> None:
    deployments = list_deployments()
    if json:
        print_json({"version": FORMAT_VERSION, "kind": "ps", "deployments": deployments})
    else:
        show_deployments(deployments)


def list_deployments() -> list[dict[str, Any]]:
    """Returns the JSON of each deployment that is starting, is running or has failed, in order of name."""
    failed = [{"name": name, "state": "failed", "error": cause} for name, cause in registry.failures().items()]
    running = [_describe(record) for record in registry.running(or_starting=True)]
    deployments = [each | {"log": str(log.file_of(each["name"]))} for each in running + failed]
    return sorted(deployments, key=lambda each: each["name"])


def _describe(record: registry.DeploymentRecord) -> dict[str, Any]:
    recorded = {"name": record.name, "url": record.url, "pid": record.pid, "uptime_s": time.time() - record.started}
    try:
        status = control.ask(record, control.Describe()).status
    except EngineError as error:
        return recorded | {"state": "unresponsive", "error": str(error)}
    reported = {
        "state": status.state,
        "model": status.model,
        "restarts": status.restarts,
        "processes": status.processes,
        "replicas": status.replicas,
        "ready_replicas": status.ready_replicas,
        "pools": status.pools,
    }
    activity = msgspec.to_builtins(status.activity or {})
    activity.pop("latencies", None)
    return dict(msgspec.to_builtins(recorded | reported | activity))
