"""The tuned recipe with its certificate, and whether a certificate still applies."""

import contextlib
import os
import shlex
from collections.abc import Callable, Iterable
from datetime import date
from pathlib import Path

import yaml

from tune.engine.errors import ConfigError, EngineError
from tune.tuner.bench.metrics import round_down
from tune.tuner.certify.sequential_test import CONFIDENCE
from tune.tuner.recipe import files, fingerprints
from tune.tuner.recipe.passwords import without_passwords
from tune.tuner.recipe.schema import Certificate, Recipe
from tune.tuner.search.search import Outcome
from tune.tuner.storage import saving


def tuned(recipe: Recipe, outcome: Outcome) -> Recipe | None:
    """Returns the best recipe, whatever its verdict. An external server's lists of values become the chosen ones."""
    if not (choice := outcome.choice):
        return None
    settings = choice.after.settings
    recipe = recipe.changed(
        {name: value for name, value in settings.items() if recipe.external or value != recipe.get(name)}
    )
    last = outcome.attempts[-1] if outcome.attempts else None
    qps = last.qps if last else round_down(choice.qps)
    times_peak = outcome.split.times_peak(qps) if outcome.split else None
    certificate = Certificate(
        verdict=outcome.verdict,
        qps=qps,
        requests=last.standing.requests if last else 0,
        late_requests=last.standing.late_requests if last else 0,
        confidence=CONFIDENCE,
        slos=last.verdicts if last else dict.fromkeys(recipe.slo, "inconclusive"),
        breaks_at_qps=float(f"{outcome.breaks_at_qps:.3g}") or None,
        times_observed_peak=times_peak and float(f"{times_peak:.3g}"),
        date=date.today().isoformat(),
        fingerprints=fingerprints.of(recipe),
    )
    return recipe.model_copy(update={"certificate": certificate})


def verdict_in(file: Path) -> str | None:
    """Returns None for a file that no search wrote."""
    with contextlib.suppress(ConfigError, yaml.YAMLError, RecursionError, LookupError, TypeError, ValueError):
        return str(yaml.safe_load(files.read_bytes(file))["certificate"]["verdict"])
    return None


def write(recipe: Recipe, out: Path, note: Callable[[str], None], sources: Iterable[Path] = ()) -> list[str]:
    """Returns the commands that serve it, measure it and test it again.

    What is at `out` is kept, unless it is the result of a search that did not pass.
    """
    assert recipe.certificate
    text = files.dump(recipe)
    try:
        kept = saving.save(
            out,
            text,
            may_lose=lambda file: verdict_in(file) not in (None, "pass"),
            sources=sources,
            mode=files.mode_for(text),
        )
    except OSError as error:
        shown = without_passwords(text)
        raise EngineError(f"cannot write {out}: {error.strerror}. The tuned recipe is:\n{shown}") from error
    if kept:
        note(f"The earlier {out} is kept as {kept}.")
    path = shlex.quote(os.path.join(".", out) if str(out).startswith("-") else str(out))
    return [f"tune up {path}", f"tune bench serve {path} --qps {recipe.certificate.qps:g}", f"tune verify {path}"]
