"""Checks a document against the schema, and says where each fault was written."""

from collections.abc import Iterator, Mapping
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from tune.engine.config.knobs import Span, describe, nearest
from tune.engine.config.schema import EngineConfig, ServerConfig
from tune.engine.errors import ConfigError
from tune.tuner.recipe.document import Document, KeyPath
from tune.tuner.recipe.external import PARAM_PREFIX
from tune.tuner.recipe.passwords import without_passwords
from tune.tuner.recipe.schema import FORMAT_VERSION, Recipe, declared_knobs
from tune.tuner.recipe.slo import SLO_NAMES, Slo
from tune.tuner.recipe.variables import Expansion

_MAX_FAULTS = 10

_KNOBS = declared_knobs(inside_optional=True)

Fault = tuple[KeyPath, str]


def check_version(document: Document) -> None:
    version = str(document.data.get("version", FORMAT_VERSION))
    if version.isdecimal() and int(version[:9]) > FORMAT_VERSION:
        raise ConfigError(
            f"{document.place(('version',))}: this recipe has format version {version}, "
            f"and this tune reads up to {FORMAT_VERSION}; upgrade tune"
        )


def validate(document: Document, environment: Mapping[str, str]) -> Recipe:
    check_version(document)
    (expansion := Expansion(document, environment)).run()
    try:
        recipe = Recipe.model_validate(_without_nulls(document.data))
        faults = [*_column_faults(recipe), *_slo_faults(recipe), *_space_faults(recipe), *_external_faults(recipe)]
    except ValidationError as error:
        faults = [_explain(details) for details in error.errors()[:_MAX_FAULTS]]
    if faults:
        raise ConfigError("\n".join(f"{document.place(path)}: {text}" for path, text in faults[:_MAX_FAULTS]))
    recipe.remember(expansion.templates, expansion.used)
    return recipe


def _without_nulls(data: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Null restores a default, and so does a section whose lines are all commented out. A misspelt key stays."""
    known = {name for knob in _KNOBS for name in (knob, knob.partition(".")[0], knob.rpartition(".")[0])} | {
        *(f"slo.{name}" for name in SLO_NAMES),
        *(f"search.space.{knob}" for knob in declared_knobs(EngineConfig)),
    }
    return {
        key: _without_nulls(value, f"{prefix}{key}.") if isinstance(value, dict) and prefix + key in known else value
        for key, value in data.items()
        if value is not None or prefix + key not in known
    }


def _explain(error: ErrorDetails) -> Fault:
    path = tuple(map(str, error["loc"]))
    key = ".".join(path)
    if error["type"] == "extra_forbidden":
        return path, _unknown_key(path)
    if error["type"] == "missing":
        return path, f"{'model.name' if key == 'model' else key} is required"
    if error["type"] == "model_type":
        example = next((name for name in _KNOBS if name.startswith(f"{key}.")), f"{key}.settings")
        return path, f"{key} is a section; set its keys, such as {example}"
    return path, f"{key}: {without_passwords(describe(error))}"


def _unknown_key(path: KeyPath) -> str:
    key, knobs = ".".join(path), _KNOBS
    if key in knobs:
        return f"write {key} as nested keys: `{key.replace('.', ': {')}: ...}}`"
    depth = len(path) - 1
    siblings = {parts[depth] for name in knobs if (parts := tuple(name.split(".")))[:depth] == path[:depth]}
    elsewhere = {name.rpartition(".")[2]: name for name in knobs if not name.startswith("certificate.")}
    guess = nearest(path[-1], siblings) or elsewhere.get(nearest(path[-1], elsewhere) or "")
    if path[-1] in elsewhere:
        guess = elsewhere[path[-1]]
    return f"unknown key {key}; " + (f"did you mean {guess}?" if guess else f"expected {', '.join(sorted(siblings))}")


def _column_faults(recipe: Recipe) -> Iterator[Fault]:
    columns = recipe.workload.columns
    if (columns.input_tokens is None) != (columns.output_tokens is None):
        yield ("workload", "columns"), "workload.columns needs both input_tokens and output_tokens"


def _external_faults(recipe: Recipe) -> Iterator[Fault]:
    own = [*(name for name in EngineConfig.model_fields if name != "model"), "cluster", "autoscaling"]
    for section in own if recipe.external else ():
        if getattr(recipe, section).model_fields_set:
            yield (section,), f"{section} sets up tune's own engine; with `external`, use that server's flags"
    for name in ("ssl_certfile", "allowed_origins", "allowed_hosts", "api_servers") if recipe.external else ():
        if getattr(recipe.server, name) != ServerConfig.model_fields[name].default:
            yield ("server", name), f"server.{name} sets up tune's own server; with `external`, use that server's flags"


def _slo_faults(recipe: Recipe) -> Iterator[Fault]:
    for name, limit in recipe.slo.items():
        try:
            Slo.parse(name, limit)
        except ValueError as error:
            yield ("slo", name), str(error)


def _space_faults(recipe: Recipe) -> Iterator[Fault]:
    searchable = declared_knobs(EngineConfig).keys() - {
        "model.name",
        "model.revision",
        "model.config",
        "lora.adapters",
        "parallel.layers",
        "parallel.start_timeout",
        "speculative.model",
        "speculative.revision",
        "model.chat_template",
        "model.load_format",
        "model.trust_remote_code",
        "model.default_prompt",
        "kv_store.url",
        "kv_store.path",
    }
    if recipe.external:
        searchable = {PARAM_PREFIX + name for name in recipe.external.params}
    for name, values in recipe.search.space.items():
        path = ("search", "space", name)
        if name not in searchable:
            yield (
                path,
                f"cannot search {name}; did you mean {nearest(name, searchable, 0) or 'one of external.params'}?",
            )
            continue
        if any(isinstance(value, Span | dict) for value in (recipe.get(name), *values)):
            yield path, f"cannot search {name} as a range; give it fixed numbers"
            continue
        try:
            for value in values:
                recipe.changed({name: value})
        except ValidationError as error:
            yield path, f"search.space.{name}: {describe(error.errors()[0])}"
