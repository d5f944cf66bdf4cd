"""`tune plan`: what a recipe would take, and what `tune up` would change."""

import math
from typing import Any

from tune.engine.knobs import format_bytes
from tune.engine.placement import backend_of
from tune.kernels import host
from tune.tuner.deploy.layout import Layout
from tune.tuner.deploy.plan import Plan
from tune.tuner.recipe.schema import Recipe
from tune.tuner.report.sheet import Sheet

FORMAT_VERSION = 1
_ACTIONS = {
    "start": "`tune up` would start {name}.",
    "none": "{name} is running and up to date; `tune up` would change nothing.",
    "live": "`tune up` would change {name} in place:",
    "replace": "`tune up` would start a new engine for {name}, switch to it, and drain the old one:",
    "recreate": "`tune up --recreate` would stop {name} and start it anew, since {obstacle}:",
}


def to_json(plan: Plan) -> dict[str, Any]:
    recipe, action = plan.recipe, "recreate" if plan.obstacle else plan.change.action if plan.change else "start"
    document = {"version": FORMAT_VERSION, "kind": "layout", "name": recipe.name, "action": action}
    document |= {"changes": plan.change.lines if plan.change else [], "obstacle": plan.obstacle}
    if not (layout := plan.layout):
        return document | {"processes": ["supervisor", "server"], "command_line": recipe.command_line()}
    return document | {
        "processes": ["supervisor", "API server", "engine"],
        "devices": [_device(layout)],
        "parameters": layout.footprint.dimensions.parameters,
        "weight_bytes": layout.footprint.weight_bytes,
        "draft_weight_bytes": layout.footprint.draft_bytes,
        "cache_bytes": layout.cache.size_bytes,
        "overhead_bytes": layout.overhead_bytes,
        "available_bytes": layout.available_bytes + layout.held_bytes,
        "cache_tokens": layout.cache.tokens,
        "max_model_len": layout.cache.max_model_len,
        "requests_at_full_context": layout.requests_of(layout.cache.max_model_len),
        "requests_of_workload": layout.requests_of(tokens) if (tokens := _request_tokens(recipe)) else None,
    }


def sheet(plan: Plan) -> Sheet:
    document, server = to_json(plan), plan.recipe.server
    facts = {"Processes": f"{', '.join(document['processes'])}; on {server.host}, port {server.port or 'to be chosen'}"}
    facts |= _facts(plan.recipe, plan.layout) if plan.layout else {"Command": document["command_line"]}
    notes = [_ACTIONS[document["action"]].format(**document), *(f"  {line}" for line in document["changes"])]
    return Sheet("Plan", [*plan.layout.notes, *plan.layout.cache.notes] if plan.layout else [], facts, notes=notes)


def _device(layout: Layout) -> dict[str, Any]:
    if gpu := layout.gpu:
        return {"type": "cuda", "name": gpu.name, "id": gpu.index, "total_bytes": gpu.total_bytes}
    return {"type": "cpu", "name": host.processor_name(), "threads": layout.threads}


def _facts(recipe: Recipe, layout: Layout) -> dict[str, str]:
    footprint, cache = layout.footprint, layout.cache
    lengths = dict.fromkeys(filter(None, (_request_tokens(recipe), cache.max_model_len)))
    fitting = ", or ".join(f"{layout.requests_of(tokens):,} of {tokens:,} tokens" for tokens in lengths)
    kind = "int8" if footprint.is_int8 else footprint.dtype
    return {
        "Device": f"GPU {gpu.index}, {gpu.name} with {format_bytes(gpu.total_bytes)}"
        if (gpu := layout.gpu)
        else f"CPU, {layout.threads} thread{'s' * (layout.threads != 1)} on {host.processor_name()}",
        "Backend": backend_of(recipe.device, bool(layout.gpu)) + ", deterministic" * recipe.device.deterministic,
        "Weights": f"{format_bytes(footprint.weight_bytes)}, {footprint.dimensions.parameters:,} parameters in {kind}"
        + f", and {format_bytes(footprint.draft_bytes)} of that for the draft" * bool(footprint.draft),
        "KV cache": f"{format_bytes(cache.size_bytes)}, {cache.tokens:,} tokens",
        "Memory": f"{format_bytes(layout.total_bytes)} once the cache is full, "
        f"of {format_bytes(layout.available_bytes + layout.held_bytes)} available",
        "Requests": f"the cache holds {fitting}; at most {recipe.scheduler.max_num_seqs:,} run at once",
    }


def _request_tokens(recipe: Recipe) -> int | None:
    workload = recipe.workload
    tokens = (workload.prefix_len + workload.input_len + workload.output_len) * workload.length_scale
    return math.ceil(tokens) if workload.dataset == "random" else None
