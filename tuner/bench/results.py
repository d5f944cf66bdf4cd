"""Benchmark results as JSON files."""

import json
from datetime import datetime
from pathlib import Path
from typing import Any

from tune.engine.errors import ConfigError
from tune.tuner.recipe.schema import Recipe

FORMAT_VERSION = 1


def document(kind: str, recipe: Recipe, figures: dict[str, Any]) -> dict[str, Any]:
    """Returns a result as it is saved: a header, then `figures`, whose `model_id` overrides the recipe's."""
    return {
        "version": FORMAT_VERSION,
        "kind": kind,
        "date": f"{datetime.now():%Y%m%d-%H%M%S}",
        "model_id": recipe.model.name,
        "burstiness": recipe.workload.burstiness,
        "workload": recipe.workload.model_dump() | {"task": recipe.workload.known_task},
        **figures,
    }


def load(path: Path) -> dict[str, Any]:
    """Reads a result that tune or `vllm bench` saved."""
    try:
        content = json.loads(path.read_bytes())
    except json.JSONDecodeError as error:
        raise ConfigError(f"{path}:{error.lineno}: not valid JSON: {error.msg}") from None
    except (OSError, ValueError, RecursionError) as error:
        raise ConfigError(f"cannot read {path}: {getattr(error, 'strerror', error)}") from None
    if not isinstance(content, dict):
        raise ConfigError(f"{path}: expected what `tune bench` writes with --json or --save-result")
    version = content.get("version")
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise ConfigError(
            f"{path} has format version {version}, and this tune reads up to {FORMAT_VERSION}; upgrade tune"
        )
    return content
