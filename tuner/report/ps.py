"""`tune ps`: the deployments, as a table or as JSON."""

import time
from typing import Any

import msgspec

from tune.engine.errors import EngineError
from tune.tuner.deploy.registry import control, log
from tune.tuner.deploy.registry import records as registry
from tune.tuner.recipe.slo import format_duration
from tune.tuner.report.terminal import say

FORMAT_VERSION = 1
_HEADER = ["NAME", "STATE", "URL", "UP", "REPLICAS", "RESTARTS", "RUNNING", "WAITING", "KV", "SLO", "MODEL"]
_POOL_HEADER = ["NAME", "POOL", "REPLICAS", "RANGE", "RUNNING", "WAITING", "TRANSFERS", "LOADED", "SAVED", "FAILED"]


def deployments() -> list[dict[str, Any]]:
    failed = [{"name": name, "state": "failed", "error": cause} for name, cause in registry.failures().items()]
    found = [*map(_describe, registry.running(or_starting=True)), *failed]
    return sorted((each | {"log": str(log.file_of(each["name"]))} for each in found), key=lambda each: each["name"])


def _describe(record: registry.Record) -> dict[str, Any]:
    known = {"name": record.name, "url": record.url, "pid": record.pid, "uptime_s": time.time() - record.started}
    try:
        status = control.ask(record, control.Describe()).status
    except EngineError as error:
        return known | {"state": "unresponsive", "error": str(error)}
    live = {"state": status.state, "model": status.model, "restarts": status.restarts, "processes": status.processes}
    live |= {"replicas": status.replicas, "ready_replicas": status.ready_replicas, "pools": status.pools}
    live |= {name: value for name, value in msgspec.to_builtins(status.activity or {}).items() if name != "latencies"}
    return dict(msgspec.to_builtins(known | live))


def show(found: list[dict[str, Any]]) -> None:
    """Rows are never folded or cut, so that they can be searched and copied."""
    if not found:
        return say("No deployment is running.")
    _show_table([_HEADER, *map(_row, found)])
    if pools := [_pool_row(each["name"], pool) for each in found for pool in each.get("pools", ())]:
        say("", stderr=False)
        _show_table([_POOL_HEADER, *pools])
    for each in found:
        if "error" in each:
            say(f"{each['name']}: {each['error']}\nSee `tune logs {each['name']}`.", "red")
    return None


def _show_table(rows: list[list[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        say("  ".join(map(str.ljust, row, widths)).rstrip(), stderr=False)


def _pool_row(name: str, pool: dict[str, Any]) -> list[str]:
    counts = ("running", "waiting", "transfers", "loaded_tokens", "saved_tokens", "failed_transfers")
    span = "{min}-{max}".format(**pool) if pool["min"] < pool["max"] else "-"
    return [name, pool["role"], "{ready_replicas}/{replicas}".format(**pool), span, *(str(pool[key]) for key in counts)]


def _row(each: dict[str, Any]) -> list[str]:
    def cell(key: str, form: str = "") -> str:
        return "-" if each.get(key) is None else format(each[key], form)

    up = format_duration(each["uptime_s"]) if "uptime_s" in each else "-"
    replicas = f"{each['ready_replicas']}/{each['replicas']}" if "replicas" in each else "-"
    counts = map(cell, ("restarts", "running", "waiting"))
    shares = (cell("cache_usage", ".0%"), cell("within_slo", ".1%"))
    return [each["name"], each["state"], cell("url"), up, replicas, *counts, *shares, cell("model")]
