"""Reads a server's Prometheus metrics."""

from collections.abc import Sequence

import httpx
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

from tune.tuner.bench.target import Target, tls_context


def read_metrics(target: Target, names: Sequence[str]) -> list[Sample]:
    """Returns the series of these names from /metrics. A server that has no such page has none."""
    if not target.root:
        return []
    try:
        response = httpx.get(
            f"{target.root}/metrics", headers=target.headers, timeout=2, trust_env=False, verify=tls_context()
        )
        lines = "".join(line + "\n" for line in response.text.splitlines() if line.startswith(tuple(names)))
        families = list(text_string_to_metric_families(lines))
    except (httpx.HTTPError, ValueError):
        return []
    return [each for family in families for each in family.samples if each.name in names]
