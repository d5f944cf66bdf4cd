"""The tables of `tune ps`, made from its JSON."""

from typing import Any

from tune.tuner.recipe.slo import format_duration
from tune.tuner.report.terminal import say

_HEADER = ["NAME", "STATE", "URL", "UP", "REPLICAS", "RESTARTS", "RUNNING", "WAITING", "KV", "SLO", "MODEL"]
_POOL_HEADER = ["NAME", "POOL", "REPLICAS", "RANGE", "RUNNING", "WAITING", "TRANSFERS", "LOADED", "SAVED", "FAILED"]


def show_deployments(deployments: list[dict[str, Any]]) -> None:
    """Prints a row for each deployment, then one for each pool, then any errors."""
    if not deployments:
        say("No deployment is running.")
        return
    _show_table([_HEADER, *map(_deployment_row, deployments)])
    pool_rows = [_pool_row(each["name"], pool) for each in deployments for pool in each.get("pools", ())]
    if pool_rows:
        say("", stderr=False)
        _show_table([_POOL_HEADER, *pool_rows])
    for each in deployments:
        if "error" in each:
            say(f"{each['name']}: {each['error']}\nSee `tune logs {each['name']}`.", "red")


def _show_table(rows: list[list[str]]) -> None:
    """Prints aligned columns. Rows are never wrapped or cut, so that they can be searched and copied."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        say("  ".join(map(str.ljust, row, widths)).rstrip(), stderr=False)


def _pool_row(name: str, pool: dict[str, Any]) -> list[str]:
    replicas = f"{pool['ready_replicas']}/{pool['replicas']}"
    size_range = f"{pool['min']}-{pool['max']}" if pool["min"] < pool["max"] else "-"
    counts = ("running", "waiting", "transfers", "loaded_tokens", "saved_tokens", "failed_transfers")
    return [name, pool["role"], replicas, size_range, *(str(pool[key]) for key in counts)]


def _deployment_row(deployment: dict[str, Any]) -> list[str]:
    def cell(key: str, format_spec: str = "") -> str:
        value = deployment.get(key)
        return "-" if value is None else format(value, format_spec)

    return [
        deployment["name"],
        deployment["state"],
        cell("url"),
        format_duration(deployment["uptime_s"]) if "uptime_s" in deployment else "-",
        f"{deployment['ready_replicas']}/{deployment['replicas']}" if "replicas" in deployment else "-",
        cell("restarts"),
        cell("running"),
        cell("waiting"),
        cell("cache_usage", ".0%"),
        cell("within_slo", ".1%"),
        cell("model"),
    ]
