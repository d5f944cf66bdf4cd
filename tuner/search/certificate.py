"""The tuned recipe with its certificate, and whether a certificate still applies."""

import contextlib
import os
import shlex
import shutil
from collections.abc import Callable
from datetime import date
from pathlib import Path

import yaml

from tune.engine.errors import EngineError
from tune.tuner.bench.metrics import round_down
from tune.tuner.recipe import files
from tune.tuner.recipe.schema import Certificate, Recipe
from tune.tuner.search import fingerprints
from tune.tuner.search.judge import CONFIDENCE
from tune.tuner.search.search import Outcome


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


def _keep_earlier(out: Path) -> Path | None:
    """Copies aside what is at `out`, unless that is the result of a search that did not pass."""
    if not out.is_file():
        return None
    with contextlib.suppress(yaml.YAMLError, RecursionError, LookupError, TypeError, ValueError):
        if yaml.safe_load(files.read_bytes(out))["certificate"]["verdict"] != "pass":
            return None
    return Path(shutil.copyfile(out, out.with_name(f"{out.name}.old")))


def write(recipe: Recipe, out: Path, note: Callable[[str], None]) -> list[str]:
    """Returns the commands that serve it, measure it and test it again."""
    assert recipe.certificate
    text = files.dump(recipe)
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        if kept := _keep_earlier(out):
            note(f"The earlier {out} is kept as {kept}.")
        out.write_text(text, encoding="utf-8")
    except OSError as error:
        raise EngineError(f"cannot write {out}: {error.strerror}. The tuned recipe is:\n{text}") from error
    path = shlex.quote(os.path.join(".", out) if str(out).startswith("-") else str(out))
    return [f"tune up {path}", f"tune bench serve {path} --qps {recipe.certificate.qps:g}", f"tune verify {path}"]
