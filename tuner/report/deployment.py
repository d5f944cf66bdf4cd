"""What commands say about a recipe and its deployment."""

from tune.engine.config.knobs import format_bytes
from tune.engine.errors import ConfigError, EngineError
from tune.engine.runtime.children import WORKER
from tune.tuner.deploy.registry.control import Done, Said, Status
from tune.tuner.recipe.files import Loaded
from tune.tuner.recipe.schema import Recipe
from tune.tuner.report.terminal import say

WAYS_WITHOUT_ACCESS = """\
These work without access to it:
  tune up smollm2                           # a small open model
  tune up llama8b model.load_format=dummy   # Llama 8B's size, no download; the output is noise"""


def show_recipe(loaded: Loaded, with_workload: bool = True) -> None:
    say(f"Model: {loaded.recipe.model.name}, from {loaded.origin}")
    if with_workload:
        say(f"Workload: {loaded.recipe.workload}")


def show_certificate(recipe: Recipe) -> bool:
    """Returns whether it has passed and still applies."""
    if not (certificate := recipe.certificate):
        return False
    from tune.tuner.recipe import fingerprints

    claim = f"{certificate.verdict} at {certificate.qps:g} requests/s"
    if changes := fingerprints.mismatches(recipe):
        say(
            f"The certificate ({claim}) no longer applies: {'; '.join(changes)}. `tune verify` tests it again.",
            "yellow",
        )
    else:
        say(f"Certificate: {claim}, for {', '.join(map(str, recipe.slos))}")
    return certificate.verdict == "pass" and not changes


def warn_about_certificate(recipe: Recipe) -> None:
    try:
        show_certificate(recipe)
    except (ConfigError, EngineError) as error:  # no reason not to serve
        say(f"The certificate could not be checked: {error}", "yellow")


def show_said(said: Said) -> None:
    say(said.text, "yellow" if said.is_warning else None)


def show_ready(status: Status, elapsed_s: float, *, detached: bool) -> None:
    say(f"Ready in {elapsed_s:.1f} s at {status.url}/v1", "bold green", stderr=False)
    _show_engine(status)
    later = f"`tune logs -f {status.name}` follows it, and `tune down {status.name}` stops it."
    say(later if detached else "Ctrl-C stops it.")


def show_update(done: Done, elapsed_s: float) -> None:
    assert done.change
    status, action = done.status, done.change.action
    how = {"none": "is up to date", "live": "was updated in place"}.get(action, f"was updated in {elapsed_s:.1f} s")
    say(f"{status.name} {how}, at {status.url}/v1", "bold green", stderr=False)
    if not done.change.is_in_place:
        _show_engine(status)
    if any(process.is_draining for process in status.processes):
        say("An old engine is still finishing its requests.")


def _show_engine(status: Status) -> None:
    if info := status.info:
        say(f"  Backend:  {info.backend}, {info.dtype}", stderr=False)
        workers = sum(each.role == WORKER and not each.is_draining for each in status.processes) // status.replicas
        if len(status.pools) > 1:
            say(
                f"  Replicas: {status.pools[1].replicas} to prefill, {status.pools[0].replicas} to decode", stderr=False
            )
        elif workers or status.replicas > 1:
            say(f"  Replicas: {status.replicas}" + f", of {workers} workers" * (workers > 1), stderr=False)
        size = format_bytes(info.cache_bytes) + " a worker" * bool(workers)
        say(
            f"  KV cache: {size}, {info.cache_tokens:,} tokens{' a replica' * (status.replicas > 1)}",
            stderr=False,
        )
        say(f"  Context:  {info.max_model_len:,} tokens", stderr=False)
        if not info.generates:
            say(
                f"  Embeds:   {info.width:,} dimensions, pooled by {info.pooling.mode}, at /v1/embeddings", stderr=False
            )
