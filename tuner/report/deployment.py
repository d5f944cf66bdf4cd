"""What commands say about a recipe and its deployment."""

from tune.engine.knobs import format_bytes
from tune.tuner.deploy.supervisor import Deployment
from tune.tuner.recipe.files import Loaded
from tune.tuner.recipe.schema import Recipe
from tune.tuner.report.terminal import say
from tune.tuner.search import fingerprints

WAYS_WITHOUT_ACCESS = """\
These work without access to it:
  tune up smollm2                           # a small open model
  tune up llama8b model.load_format=dummy   # Llama 8B's size, no download; the output is noise"""


def show_recipe(loaded: Loaded) -> None:
    say(f"Model: {loaded.recipe.model.name}, from {loaded.origin}")
    say(f"Workload: {loaded.recipe.workload}")


def show_certificate(recipe: Recipe) -> bool:
    """Returns whether it has passed and still applies."""
    if not (certificate := recipe.certificate):
        return False
    claim = f"{certificate.verdict} at {certificate.qps:g} requests/s"
    if changes := fingerprints.mismatches(recipe):
        say(
            f"The certificate ({claim}) no longer applies: {'; '.join(changes)}. `tune verify` tests it again.",
            "yellow",
        )
    else:
        say(f"Certificate: {claim}, for {', '.join(map(str, recipe.slos))}")
    return certificate.verdict == "pass" and not changes


def show_ready(deployment: Deployment, elapsed_s: float) -> None:
    for note in deployment.notes:
        say(note, "yellow")
    say(f"Ready in {elapsed_s:.1f} s at {deployment.url}/v1", "bold green", stderr=False)
    if deployment.engine:
        info = deployment.engine.info
        say(f"  Backend:  {info.backend}, {info.dtype}", stderr=False)
        say(f"  KV cache: {format_bytes(info.cache_bytes)}, {info.num_blocks * info.block_size:,} tokens", stderr=False)
        say(f"  Context:  {info.max_model_len:,} tokens", stderr=False)
    say("Ctrl-C stops it.")
