"""Finds the recipe that a command means, and writes recipes."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import yaml

from tune.engine.errors import ConfigError
from tune.engine.knobs import nearest
from tune.tuner.deploy import registry
from tune.tuner.recipe.document import MAX_BYTES, Document
from tune.tuner.recipe.schema import FORMAT_VERSION, Recipe
from tune.tuner.recipe.validation import validate

_BUILT_IN = Path(__file__).resolve().parents[2] / "recipes"
_SUFFIXES = (".yaml", ".yml")


@dataclass(frozen=True)
class Loaded:
    recipe: Recipe
    origin: str  # for people
    file: Path | None


def built_in_names() -> list[str]:
    return sorted(path.stem for path in _BUILT_IN.glob("*.yaml"))


def load(arguments: Sequence[str], defaults: Sequence[str] = ()) -> Loaded:
    """Reads a command's `[RECIPE] [key=value ...]`. `defaults` are the command's own, and only overrides beat them."""
    overrides = [text for text in arguments if re.match(r"[\w.-]+=", text) and not Path(text[:255]).is_file()]
    names = [text for text in arguments if text not in overrides]
    if len(names) > 1:
        raise ConfigError(f"expected one recipe and then key=value overrides, got {names[0]} and {names[1]}")
    document = Document()
    origin, file, default_name = _read_named(names[0], document) if names else _read_default(document)
    for assignment in (*defaults, *overrides):
        document.override(assignment)
    if document.data.get("name") is None:
        document.data["name"] = re.sub(r"[^\w.-]+", "-", default_name).strip("._-")[:100] or "model"
    return Loaded(validate(document), origin + (f", with {' '.join(overrides)}" if overrides else ""), file)


def dump(recipe: Recipe) -> str:
    """Returns YAML with the format's version and the settings that were given."""
    data = {"version": FORMAT_VERSION, "name": recipe.name} | recipe.model_dump(mode="json", exclude_unset=True)
    return yaml.safe_dump(data, sort_keys=False, allow_unicode=True)


def _read_default(document: Document) -> tuple[str, Path | None, str]:
    if Path("recipe.yaml").is_file():
        return _read_named("./recipe.yaml", document)
    if len(deployments := registry.running()) == 1:
        origin = f"the running deployment at {deployments[0].url}"
        document.read(deployments[0].recipe_yaml.encode(), origin)
        return origin, None, ""
    return _read_built_in("smollm2", document)


def _read_named(name: str, document: Document) -> tuple[str, Path | None, str]:
    path = Path(name)
    try:
        if path.exists() and not path.is_dir():
            with path.open("rb") as file:
                document.read(file.read(MAX_BYTES + 1), name)
            return name, path, path.stem
    except OSError as error:
        raise ConfigError(f"cannot read {name}: {error.strerror}") from error
    stem = path.stem if path.suffix in _SUFFIXES else path.name
    if stem in built_in_names() and str(path.parent) in (".", "recipes") and not (path / "config.json").is_file():
        return _read_built_in(stem, document)
    if path.is_dir() or ("/" in name and path.suffix not in _SUFFIXES):
        document.set(("model", "name"), name, f"argument {name}")
        return "the command line", None, path.resolve().name
    guess = nearest(stem, built_in_names())
    raise ConfigError(
        f"{name} is not a file, a folder, a hub id like OWNER/MODEL or a built-in recipe "
        f"({', '.join(built_in_names())})" + (f"; did you mean {guess}?" if guess else "")
    )


def _read_built_in(name: str, document: Document) -> tuple[str, Path | None, str]:
    file = _BUILT_IN / f"{name}.yaml"
    document.read(file.read_bytes(), f"recipes/{file.name}")
    return f"the built-in recipe {name}", file, name
