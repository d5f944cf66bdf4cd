"""Finds, reads and writes recipe files, the built-in ones among them."""

import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import yaml

from tune.engine.config.knobs import nearest
from tune.engine.errors import ConfigError
from tune.engine.models.gguf.file_names import stem_of
from tune.engine.models.loading.hub import is_a_path, is_gguf
from tune.tuner.recipe.document import MAX_BYTES, Document
from tune.tuner.recipe.passwords import has_secret, without_passwords
from tune.tuner.recipe.schema import FORMAT_VERSION, Recipe
from tune.tuner.recipe.validation import check_version, validate
from tune.tuner.storage import saving

_BUILT_IN = Path(__file__).resolve().parents[2] / "recipes"
_SUFFIXES = (".yaml", ".yml")
_DEFAULT_FILE = "./recipe.yaml"
_DEFAULT_BUILT_IN = "smollm2"
_MAX_CHAIN = 8  # of files that extend each other


@dataclass(frozen=True)
class Loaded:
    """A validated recipe, and where it came from."""

    recipe: Recipe
    origin: str  # for messages
    files: list[Path]  # its own, if it has one, and those that it extends


@dataclass(frozen=True)
class RecipeText:
    """A recipe that `dump` wrote and that is in no file, such as a running deployment's."""

    yaml: str
    origin: str  # for messages
    variables: Mapping[str, str]  # the values of its ${VARIABLES}, which beat the environment's


@dataclass(frozen=True)
class _Unvalidated:
    """A recipe as it was found, before `extends` and overrides are applied."""

    document: Document
    origin: str
    file: Path | None
    default_name: str


def built_in_names() -> list[str]:
    return sorted(path.stem for path in _BUILT_IN.glob("*.yaml"))


def load(
    arguments: Sequence[str],
    defaults: Sequence[str] = (),
    find_default: Callable[[], RecipeText | None] = lambda: None,
) -> Loaded:
    """Reads `[RECIPE] [KEY=VALUE]...`, where RECIPE is a file, a built-in recipe or a model.

    Without a RECIPE it is ./recipe.yaml, else what `find_default` returns, else smollm2.
    `defaults` are further KEY=VALUE settings, which beat the recipe and lose to the arguments.
    """
    overrides = [text for text in arguments if re.match(r"[\w.-]+=", text) and not os.path.isfile(text)]
    names = [text for text in arguments if text not in overrides]
    if len(names) > 1:
        raise ConfigError(f"expected one recipe and then key=value overrides, got {names[0]} and {names[1]}")

    environment = dict(os.environ)
    if names:
        found = _read_named(names[0])
    elif os.path.isfile(_DEFAULT_FILE):
        found = _read_named(_DEFAULT_FILE)
    elif default := find_default():
        found = _Unvalidated(_document(default.yaml.encode(), default.origin), default.origin, None, "")
        environment |= default.variables
    else:
        found = _read_built_in(_DEFAULT_BUILT_IN)

    document = found.document
    chain = _extend(document, [found.file] if found.file else [])
    for assignment in (*defaults, *overrides):
        document.override(assignment)
    if document.data.get("name") is None:
        document.data["name"] = name_from(found.default_name)
    origin = found.origin
    if overrides:
        origin += f", with {' '.join(map(without_passwords, overrides))}"
    return Loaded(validate(document, environment), origin, chain)


def parse(text: str, source: str, environment: Mapping[str, str], *overrides: str) -> Recipe:
    """Reads what `dump` wrote. `source` names it in messages."""
    document = _document(text.encode(), source)
    for assignment in overrides:
        document.override(assignment)
    return validate(document, environment)


def dump(recipe: Recipe) -> str:
    """Returns YAML with the format's version and the settings that were given, also by a recipe that it extends."""
    data = {"version": FORMAT_VERSION, "name": recipe.name} | recipe.as_written()
    return yaml.safe_dump(data, sort_keys=False, allow_unicode=True)


def name_from(text: str) -> str:
    """Makes a valid recipe name out of any text."""
    return re.sub(r"[^\w.-]+", "-", text).strip("._-")[:100] or "model"


def read_bytes(path: Path) -> bytes:
    """Reads a recipe's file, but no more of it than it takes to see that it is too large."""
    try:
        with path.open("rb") as file:
            return file.read(MAX_BYTES + 1)
    except (OSError, ValueError) as error:
        raise ConfigError(f"cannot read {path}: {getattr(error, 'strerror', error)}") from error


def write(text: str, out: Path, force: bool, sources: Iterable[Path] = ()) -> None:
    """Writes a recipe or what was made from one. Only `force` replaces a file. See `saving.save` for `sources`."""
    if out.is_file() and not force:
        raise ConfigError(f"{out} exists; choose another file, or add --force")
    try:
        saving.save(out, text, may_lose=lambda _: force, sources=sources, mode=mode_for(text))
    except OSError as error:
        raise ConfigError(f"cannot write {out}: {error.strerror}") from error


def mode_for(text: str) -> int:
    """Returns the mode of a recipe's file. One that spells out a password is for its owner alone."""
    return saving.PRIVATE if has_secret(text) else saving.SHARED


def copy(source: str, destination: Path, force: bool) -> Path:
    """Copies a recipe to a file or into a folder, and returns the new file.

    A built-in recipe keeps its comments. Any other is written whole, with what it extends.
    The copy is named after its own file, so that bringing it up does not replace the original's deployment.
    """
    loaded = load([source])
    out = destination / f"{loaded.recipe.name}.yaml" if os.path.isdir(destination) else destination
    is_built_in = loaded.files and loaded.files[0].parent == _BUILT_IN
    text = loaded.files[0].read_text() if is_built_in else dump(loaded.recipe)
    if out.stem != loaded.recipe.name:
        text = re.sub(r"(?m)^name: .*\n", "", text, count=1)
    write(text, out, force, loaded.files)
    return out


def built_ins() -> list[dict[str, str]]:
    """Returns each built-in recipe's name, its model, and its first line as a description."""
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
    template = recipe.model.chat_template
    dataset = recipe.workload.dataset
    paths = {knob: name for knob, name in models.items() if name and is_a_path(name)} | {
        "model.chat_template": None if template and "{" in template else template,
        "server.ssl_certfile": recipe.server.ssl_certfile,
        "server.ssl_keyfile": recipe.server.ssl_keyfile,
        "workload.dataset": None if dataset == "random" else dataset,
    }
    return {knob: path for knob, path in paths.items() if path and not os.path.exists(os.path.expanduser(path))}


def _extend(document: Document, chain: list[Path]) -> list[Path]:
    """Merges into `document` the recipes that it extends. A name and a certificate are not inherited.

    `chain` holds the files read so far, and ends with this document's. Returns it with the further ones.
    """
    name = document.data.pop("extends", None)
    if name is None:
        return chain
    location = document.location(("extends",))
    if not isinstance(name, str) or "\0" in name:
        raise ConfigError(f"{location}: extends takes one file or built-in recipe")
    file = chain[-1].parent / os.path.expanduser(name)
    stem = name.removeprefix("recipes/").removesuffix(".yaml")
    if not os.path.isfile(file) and stem in built_in_names():
        file = _BUILT_IN / f"{stem}.yaml"
    if not os.path.isfile(file):
        raise ConfigError(f"{location}: extends: {name} is neither a file beside this one nor a built-in recipe")
    if any(map(file.samefile, chain)) or len(chain) >= _MAX_CHAIN:
        raise ConfigError(f"{location}: extends goes in a circle, or through more than {_MAX_CHAIN} files")
    base = _document(read_bytes(file), os.path.normpath(file))
    check_version(base)
    chain = _extend(base, [*chain, file])
    base.data = {key: value for key, value in base.data.items() if key not in ("name", "certificate")}
    document.inherit(base)
    return chain


def _read_named(name: str) -> _Unvalidated:
    """Takes `name` for a GGUF, else for a recipe's file, else for a built-in recipe, else for a folder or hub id."""
    path = Path(name)
    if is_gguf(name):
        return _of_model(name, default_name=stem_of(path.name))
    if os.path.exists(path) and not os.path.isdir(path):
        document = _document(read_bytes(path), name)
        # A recipe.yaml is named after its folder, so that one project's does not update another's deployment.
        default_name = path.resolve().parent.name if path.stem == "recipe" else path.stem
        return _Unvalidated(document, origin=name, file=path, default_name=default_name)

    stem = path.stem if path.suffix in _SUFFIXES else path.name
    if stem in built_in_names() and str(path.parent) in (".", "recipes") and not (path / "config.json").is_file():
        return _read_built_in(stem)

    if os.path.isdir(path) or ("/" in name and path.suffix not in _SUFFIXES):
        return _of_model(name, default_name=path.resolve().name)

    if name.endswith(".tuned.yaml"):
        raise ConfigError(f"there is no file {name}; `tune search` writes it")
    with_suffix = (f"{stem}{suffix}" for suffix in _SUFFIXES if os.path.isfile(f"{stem}{suffix}"))
    guess = next(with_suffix, None) or nearest(stem, built_in_names())
    hint = f"; did you mean {guess}?" if guess else ""
    raise ConfigError(
        f"{name} is not a file, a folder, a hub id like OWNER/MODEL or a built-in recipe "
        f"({', '.join(built_in_names())}){hint}"
    )


def _of_model(name: str, default_name: str) -> _Unvalidated:
    document = Document()
    document.set(("model", "name"), name, f"argument {name}")
    return _Unvalidated(document, origin="the command line", file=None, default_name=default_name)


def _read_built_in(name: str) -> _Unvalidated:
    file = _BUILT_IN / f"{name}.yaml"
    document = _document(file.read_bytes(), f"recipes/{file.name}")
    return _Unvalidated(document, origin=f"the built-in recipe {name}", file=file, default_name=name)


def _document(content: bytes, source: str) -> Document:
    document = Document()
    document.read(content, source)
    return document
