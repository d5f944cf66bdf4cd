"""Finds the recipe that a command means, and writes recipes."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import yaml

from tune.engine.config.knobs import nearest
from tune.engine.errors import ConfigError
from tune.engine.models.loading.hub import is_a_path
from tune.tuner.deploy.registry import control
from tune.tuner.deploy.registry import records as registry
from tune.tuner.recipe.document import MAX_BYTES, Document
from tune.tuner.recipe.passwords import has_secret, without_passwords
from tune.tuner.recipe.schema import FORMAT_VERSION, Recipe
from tune.tuner.recipe.validation import check_version, validate
from tune.tuner.storage import saving

_BUILT_IN = Path(__file__).resolve().parents[2] / "recipes"
_SUFFIXES = (".yaml", ".yml")
_MAX_CHAIN = 8


@dataclass(frozen=True)
class Loaded:
    recipe: Recipe
    origin: str  # for people
    files: list[Path]  # its own, if it has one, and those that it extends


def built_in_names() -> list[str]:
    return sorted(path.stem for path in _BUILT_IN.glob("*.yaml"))


def load(arguments: Sequence[str], defaults: Sequence[str] = ()) -> Loaded:
    """Reads a command's `[RECIPE] [key=value ...]`. `defaults` are the command's own, and only overrides beat them."""
    overrides = [text for text in arguments if re.match(r"[\w.-]+=", text) and not os.path.isfile(text)]
    names = [text for text in arguments if text not in overrides]
    if len(names) > 1:
        raise ConfigError(f"expected one recipe and then key=value overrides, got {names[0]} and {names[1]}")
    document, environment = Document(), dict(os.environ)
    if not names and not Path("recipe.yaml").is_file() and len(deployments := registry.running()) == 1:
        origin, chain, default_name = f"the running deployment at {deployments[0].url}", [], ""
        document.read(deployments[0].recipe_yaml.encode(), origin)
        environment |= _variables_of(deployments[0])
    else:
        names = names or ["./recipe.yaml"] * Path("recipe.yaml").is_file()
        origin, file, default_name = _read_named(names[0], document) if names else _read_built_in("smollm2", document)
        chain = _extend(document, [file] if file else [])
    for assignment in (*defaults, *overrides):
        document.override(assignment)
    if document.data.get("name") is None:
        document.data["name"] = name_from(default_name)
    origin += f", with {' '.join(map(without_passwords, overrides))}" if overrides else ""
    return Loaded(validate(document, environment), origin, chain)


def parse(text: str, source: str, environment: Mapping[str, str], *overrides: str) -> Recipe:
    """Reads what `dump` wrote."""
    document = Document()
    document.read(text.encode(), source)
    for assignment in overrides:
        document.override(assignment)
    return validate(document, environment)


def of_deployment(record: registry.Record) -> Recipe:
    return parse(record.recipe_yaml, f"the deployment at {record.url}", _variables_of(record))


def dump(recipe: Recipe) -> str:
    """Returns YAML with the format's version and the settings that were given, also by a recipe that it extends."""
    data = {"version": FORMAT_VERSION, "name": recipe.name} | recipe.as_written()
    return yaml.safe_dump(data, sort_keys=False, allow_unicode=True)


def name_from(text: str) -> str:
    return re.sub(r"[^\w.-]+", "-", text).strip("._-")[:100] or "model"


def read_bytes(path: Path) -> bytes:
    """Reads no more than it takes to see that a file is too large."""
    try:
        with path.open("rb") as file:
            return file.read(MAX_BYTES + 1)
    except (OSError, ValueError) as error:
        raise ConfigError(f"cannot read {path}: {getattr(error, 'strerror', error)}") from error


def write(text: str, out: Path, force: bool, sources: Iterable[Path] = ()) -> None:
    if out.is_file() and not force:
        raise ConfigError(f"{out} exists; choose another file, or add --force")
    try:
        saving.save(out, text, may_lose=lambda _: force, sources=sources, mode=mode_for(text))
    except OSError as error:
        raise ConfigError(f"cannot write {out}: {error.strerror}") from error


def mode_for(text: str) -> int:
    """A recipe that spells out a password is for its owner alone."""
    return saving.PRIVATE if has_secret(text) else saving.SHARED


def copy(source: str, destination: Path, force: bool) -> Path:
    """A built-in recipe keeps its comments. Any other is written whole, with what it extends.

    The copy goes by its own file's name, so that bringing it up does not replace the original's deployment.
    """
    loaded = load([source])
    out = destination / f"{loaded.recipe.name}.yaml" if os.path.isdir(destination) else destination
    text = loaded.files[0].read_text() if loaded.files and loaded.files[0].parent == _BUILT_IN else dump(loaded.recipe)
    if out.stem != loaded.recipe.name:
        text = re.sub(r"(?m)^name: .*\n", "", text, count=1)
    write(text, out, force, loaded.files)
    return out


def built_ins() -> list[dict[str, str]]:
    """Describes each by its first line."""
    found = {name: (_BUILT_IN / f"{name}.yaml").read_text() for name in built_in_names()}
    return [
        {"name": name, "model": yaml.safe_load(text)["model"]["name"], "about": text.partition("\n")[0].lstrip("# ")}
        for name, text in found.items()
    ]


def missing_paths(recipe: Recipe) -> dict[str, str]:
    """Returns, by knob, the local files and folders that a recipe reads and that are not here."""
    models = {
        "model.name": None if recipe.external else recipe.model.name,
        "speculative.model": recipe.speculative.model,
    }
    models |= {f"lora.adapters.{name}": source for name, source in recipe.lora.adapters.items()}
    template, dataset = recipe.model.chat_template, recipe.workload.dataset
    paths = {knob: name for knob, name in models.items() if name and is_a_path(name)} | {
        "model.chat_template": None if template and "{" in template else template,
        "server.ssl_certfile": recipe.server.ssl_certfile,
        "server.ssl_keyfile": recipe.server.ssl_keyfile,
        "workload.dataset": None if dataset == "random" else dataset,
    }
    return {knob: path for knob, path in paths.items() if path and not os.path.exists(os.path.expanduser(path))}


def _variables_of(record: registry.Record) -> dict[str, str]:
    """They are in no file, so the supervisor is asked."""
    return control.ask(record, control.Describe()).status.variables if "${" in record.recipe_yaml else {}


def _extend(document: Document, chain: list[Path]) -> list[Path]:
    """Completes `chain`, the files from the first to this document's. A name and a certificate are not inherited."""
    if (name := document.data.pop("extends", None)) is None:
        return chain
    place = document.place(("extends",))
    if not isinstance(name, str) or "\0" in name:
        raise ConfigError(f"{place}: extends takes one file or built-in recipe")
    file, stem = chain[-1].parent / os.path.expanduser(name), name.removeprefix("recipes/").removesuffix(".yaml")
    if not os.path.isfile(file) and stem in built_in_names():
        file = _BUILT_IN / f"{stem}.yaml"
    if not os.path.isfile(file):
        raise ConfigError(f"{place}: extends: {name} is neither a file beside this one nor a built-in recipe")
    if any(map(file.samefile, chain)) or len(chain) >= _MAX_CHAIN:
        raise ConfigError(f"{place}: extends goes in a circle, or through more than {_MAX_CHAIN} files")
    base = Document()
    base.read(read_bytes(file), os.path.normpath(file))
    check_version(base)
    chain = _extend(base, [*chain, file])
    base.data = {key: value for key, value in base.data.items() if key not in ("name", "certificate")}
    document.inherit(base)
    return chain


def _read_named(name: str, document: Document) -> tuple[str, Path | None, str]:
    path = Path(name)
    if os.path.exists(path) and not os.path.isdir(path):
        document.read(read_bytes(path), name)
        # So that the recipe.yaml of one project does not update the deployment of another.
        return name, path, path.resolve().parent.name if path.stem == "recipe" else path.stem
    stem = path.stem if path.suffix in _SUFFIXES else path.name
    if stem in built_in_names() and str(path.parent) in (".", "recipes") and not (path / "config.json").is_file():
        return _read_built_in(stem, document)
    if os.path.isdir(path) or ("/" in name and path.suffix not in _SUFFIXES):
        document.set(("model", "name"), name, f"argument {name}")
        return "the command line", None, path.resolve().name
    if name.endswith(".tuned.yaml"):
        raise ConfigError(f"there is no file {name}; `tune search` writes it")
    beside = (f"{stem}{suffix}" for suffix in _SUFFIXES if os.path.isfile(f"{stem}{suffix}"))
    guess = next(beside, None) or nearest(stem, built_in_names())
    raise ConfigError(
        f"{name} is not a file, a folder, a hub id like OWNER/MODEL or a built-in recipe "
        f"({', '.join(built_in_names())})" + (f"; did you mean {guess}?" if guess else "")
    )


def _read_built_in(name: str, document: Document) -> tuple[str, Path | None, str]:
    file = _BUILT_IN / f"{name}.yaml"
    document.read(file.read_bytes(), f"recipes/{file.name}")
    return f"the built-in recipe {name}", file, name
