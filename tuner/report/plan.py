"""`tune plan`: what a recipe would take, and what `tune up` would change."""

import math
from collections import Counter
from typing import Any
from urllib.parse import urlsplit

from tune.engine.config.knobs import format_bytes
from tune.engine.models.footprint import Footprint
from tune.engine.runtime.nodes import places
from tune.engine.runtime.placement import backend_of
from tune.kernels import host
from tune.tuner.deploy.plan.layout import Layout
from tune.tuner.deploy.plan.plan import Plan
from tune.tuner.recipe.schema import Recipe
from tune.tuner.report.sheet import Sheet

FORMAT_VERSION = 1
_ACTIONS = {
    "start": "`tune up` would start {name}.",
    "none": "{name} is running and up to date; `tune up` would change nothing.",
    "live": "`tune up` would change {name} in place:",
    "roll": "`tune up` would add, replace or drain the replicas of {name}, while the others serve:",
    "replace": "`tune up` would start a new engine for {name}, switch to it, and drain the old one:",
    "recreate": "`tune up --recreate` would stop {name} and start it anew, since {obstacle}:",
}


def to_json(plan: Plan) -> dict[str, Any]:
    recipe, action = plan.recipe, "recreate" if plan.obstacle else plan.change.action if plan.change else "start"
    document = {"version": FORMAT_VERSION, "kind": "layout", "name": recipe.name, "action": action}
    document |= {"changes": plan.change.lines if plan.change else [], "obstacle": plan.obstacle or plan.misfit}
    if recipe.external:
        return document | {"processes": ["supervisor", "server"], "command_line": recipe.command_line()}
    processes = [
        "supervisor",
        *["API server"] * recipe.server.api_servers,
        *["KV store"] * recipe.needs_own_store,
        *(
            role
            for shape in recipe.slots
            for role in ["engine", *["worker"] * shape.workers * shape.has_worker_processes]
        ),
    ]
    document |= {
        "processes": processes,
        "parameters": plan.footprints[0][0].shape.parameters,
        "workers": _workers(plan),
        "pools": [
            {"role": each.role, "min": each.min, "max": each.max, "tensor": each.tensor} for each in recipe.pools
        ],
        "kv_store": _store(plan),
    }
    if not (layout := plan.layout):
        return document
    return document | {
        "devices": _devices(layout),
        "weight_bytes": layout.weight_bytes,
        "draft_weight_bytes": plan.footprints[0][-1].draft_bytes,
        "cache_bytes": layout.cache_bytes,
        "overhead_bytes": layout.overhead_bytes,
        "available_bytes": layout.available_bytes + layout.held_bytes,
        "cache_tokens": layout.cache.tokens,
        "max_model_len": layout.cache.max_model_len,
        "requests_at_full_context": layout.requests_of(layout.cache.max_model_len),
        "requests_of_workload": layout.requests_of(tokens) if (tokens := _request_tokens(recipe)) else None,
    }


def sheet(plan: Plan) -> Sheet:
    document, server = to_json(plan), plan.recipe.server
    processes = (f"{count} {role}s" if count > 1 else role for role, count in Counter(document["processes"]).items())
    facts = {"Processes": f"{', '.join(processes)}; on {server.host}, port {server.port or 'to be chosen'}"}
    facts |= (
        {"Command": document["command_line"]}
        if plan.recipe.external
        else _layout_facts(plan.recipe, document["workers"])
    )
    facts |= {} if plan.recipe.external else _pool_facts(plan.recipe, document["kv_store"])
    facts |= _facts(plan, plan.layout) if plan.layout else {}
    notes = [_ACTIONS[document["action"]].format(**document), *(f"  {line}" for line in document["changes"])]
    if plan.misfit:
        return Sheet("Plan", [f"`tune up` would fail here: {plan.misfit}"], facts)
    return Sheet("Plan", [*plan.layout.notes, *plan.layout.cache.notes] if plan.layout else [], facts, notes=notes)


def _workers(plan: Plan) -> list[dict[str, Any]]:
    found, cluster = [], plan.recipe.cluster
    for slot, replica in enumerate(places(plan.recipe.slots, cluster.nodes)):
        for footprint, place in zip(plan.footprints[slot], replica, strict=True):
            shard, whole = footprint.shard, footprint.shape
            own, layers = shard.part_of(whole), shard.layers(whole.layers)
            where: dict[str, Any] = {"replica": slot, "stage": shard.stage, "rank": shard.rank}
            where |= {"node": None if cluster.launcher == "ray" else place.node}
            sizes = {"heads": own.heads, "kv_heads": own.kv_heads, "weight_bytes": footprint.weight_bytes}
            sizes |= {"experts": own.mixture.experts} if own.mixture else {}
            found.append(where | {"layers": [layers[0], layers[-1]]} | sizes)
    return found


def _layout_facts(recipe: Recipe, workers: list[dict[str, Any]]) -> dict[str, str]:
    parallel, cluster = recipe.parallel, recipe.cluster
    if len(workers) == 1 and cluster.is_one_machine:
        return {}
    machines = (
        f"placed by Ray at {cluster.address}"
        if cluster.launcher == "ray"
        else f"on {_counted(cluster.nodes, 'machine')}"
    )
    facts = {
        "Layout": f"tensor {parallel.tensor} × pipeline {parallel.pipeline} × data {len(recipe.slots)}, {machines}"
    }
    if parallel.in_lockstep > 1:
        facts["Experts"] = (
            " + ".join(str(each["experts"]) for each in workers[:: parallel.workers]) + ", on replicas in lockstep"
        )
    for stage in range(parallel.pipeline):
        ranks = workers[stage * parallel.tensor :][: parallel.tensor]
        heads, kv_heads = (" + ".join(str(each[key]) for each in ranks) for key in ("heads", "kv_heads"))
        facts[f"Stage {stage}"] = (
            "layers {} to {}; ".format(*ranks[0]["layers"])
            + f"{heads} heads over {kv_heads} KV heads; " * (parallel.tensor > 1)
            + f"{format_bytes(max(each['weight_bytes'] for each in ranks))} of weights on a worker"
        )
    for node in range(cluster.nodes) if cluster.nodes > 1 else ():
        own = [each for each in workers if each["node"] == node]
        parts = (f"{each['replica']}" + f" (stage {each['stage']})" * (parallel.pipeline > 1) for each in own)
        facts[f"Node {node}"] = f"{_counted(len(own), 'worker')}, of replica {', '.join(dict.fromkeys(parts))}"
    return facts


def _store(plan: Plan) -> dict[str, Any] | None:
    recipe, first = plan.recipe, plan.footprints[0][0]
    if not recipe.connector:
        return None
    draft = plan.footprints[0][-1].draft if recipe.speculative.method == "eagle" else None
    token_bytes = (
        Footprint(first.config, first.shape, draft, is_on_gpu=first.is_on_gpu).block_bytes // recipe.cache.block_size
    )
    url = urlsplit(recipe.kv_store.url or "")
    where = recipe.kv_store.path or url.netloc.rpartition("@")[2] or url.path  # without a password
    sizes = {"max_bytes": recipe.kv_store.max_bytes, "token_bytes": token_bytes}
    return {"connector": recipe.connector, "location": where or None, "offload": recipe.cache.offload != "none"} | sizes


def _pool_facts(recipe: Recipe, store: dict[str, Any] | None) -> dict[str, str]:
    facts, pools = {}, recipe.pools
    for pool in pools[::-1] if len(pools) > 1 or recipe.autoscales else ():
        size = f"{pool.min} to {pool.max} replicas, by load" if pool.min < pool.max else _counted(pool.min, "replica")
        prompts = f", for prompts with {recipe.disaggregation.min_prompt_tokens:,} uncached tokens or more"
        facts[pool.role.title() if len(pools) > 1 else "Replicas"] = (
            size + f", tensor {pool.tensor}" * (pool.tensor > 1) + prompts * (pool.role == "prefill")
        )
    if store:
        facts["KV store"] = (
            f"{store['location'] or 'embedded'}{', also a second cache tier' * store['offload']}; "
            f"{format_bytes(store['max_bytes'])} for {store['max_bytes'] // store['token_bytes']:,} tokens; "
            f"a transfer of 1,000 tokens moves {format_bytes(1000 * store['token_bytes'])}"
        )
    return facts


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def _devices(layout: Layout) -> list[dict[str, Any]]:
    gpus = [{"type": "cuda", "name": gpu.name, "id": gpu.index, "total_bytes": gpu.total_bytes} for gpu in layout.gpus]
    return gpus or [{"type": "cpu", "name": host.processor_name(), "threads": layout.threads}]


def _facts(plan: Plan, layout: Layout) -> dict[str, str]:
    """With several machines, they are the head's."""
    recipe, footprint, cache, gpus = plan.recipe, layout.footprint, layout.cache, layout.gpus
    lengths = dict.fromkeys(filter(None, (_request_tokens(recipe), cache.max_model_len)))
    fitting = ", or ".join(f"{layout.requests_of(tokens):,} of {tokens:,} tokens" for tokens in lengths)
    kind, draft_bytes = "int8" if footprint.is_int8 else footprint.dtype, plan.footprints[0][-1].draft_bytes
    is_several = recipe.num_workers > 1
    scope, each = (" on a GPU" if gpus else " here") * is_several, " in each replica" * (len(recipe.slots) > 1)
    indices, parameters = ", ".join(str(gpu.index) for gpu in gpus), footprint.shape.parameters
    return {
        "Device": f"GPU {indices}, {gpus[0].name} with {format_bytes(gpus[0].total_bytes)}"
        if gpus
        else f"CPU, {_counted(layout.threads, 'thread')}{' a worker' * is_several} on {host.processor_name()}",
        "Backend": backend_of(recipe.device, bool(gpus)) + ", deterministic" * recipe.device.deterministic,
        "Weights": f"{format_bytes(layout.weight_bytes)}{scope}, {parameters / 1e6:,.1f} million parameters in {kind}"
        + f", and {format_bytes(draft_bytes)} {'on a worker' if is_several else 'of that'} for the draft"
        * bool(draft_bytes)
        + f", with up to {format_bytes(footprint.adapter_bytes)}{' a worker' * is_several} for adapters"
        * bool(recipe.lora.slots),
        "KV cache": f"{format_bytes(layout.cache_bytes)}{scope}, {cache.tokens:,} tokens{each}",
        "Memory": f"{format_bytes(layout.total_bytes)}{scope} once the cache is full, "
        f"of {format_bytes(layout.available_bytes + layout.held_bytes)} available",
        "Requests": f"the cache holds {fitting}; at most {recipe.scheduler.max_num_seqs:,} run at once{each}",
    }


def _request_tokens(recipe: Recipe) -> int | None:
    workload = recipe.workload
    tokens = (workload.prefix_len + workload.input_len + workload.output_len) * workload.length_scale
    return math.ceil(tokens) if workload.dataset == "random" else None
