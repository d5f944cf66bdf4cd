"""`tune validate`: checks a recipe and its certificate."""

from collections.abc import Sequence

from tune.tuner.commands import exit_codes
from tune.tuner.commands.loading import load_recipe
from tune.tuner.recipe import files
from tune.tuner.report.deployment import show_certificate, show_recipe
from tune.tuner.report.terminal import say


def run(arguments: Sequence[str] | None, *, require_certificate: bool) -> int:
    """Returns the exit code."""
    loaded = load_recipe(arguments)
    recipe = loaded.recipe
    recipe.check_slos()
    show_recipe(loaded)
    for knob, path in files.missing_paths(recipe).items():
        say(f"{knob}: {path} does not exist here; it must where the recipe runs.", "yellow")
    if (recipe.kv_store.url or recipe.kv_store.path) and not recipe.connector:
        say("kv_store is not used without cache.offload or disaggregation.", "yellow")
    is_certified = show_certificate(recipe)
    if require_certificate and not is_certified:
        say("error: the recipe has no certificate that passed and applies here; `tune search` writes one", "red")
        has_failed = recipe.certificate and recipe.certificate.verdict == "fail"
        return exit_codes.SLO_MISSED if has_failed else exit_codes.INCONCLUSIVE
    say("The recipe is valid.", stderr=False)
    return exit_codes.DONE
