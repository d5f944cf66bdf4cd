"""Benchmark results as JSON files."""

import json
import os
from datetime import datetime
from pathlib import Path
from typing import Any

from tune.engine.errors import ConfigError
from tune.tuner.recipe.schema import Recipe

FORMAT_VERSION = 1


def document(kind: str, recipe: Recipe, figures: dict[str, Any]) -> dict[str, Any]:
    """`figures` may name another model."""
    head = {"version": FORMAT_VERSION, "kind": kind, "date": f"{datetime.now():%Y%m%d-%H%M%S}"}
    workload = recipe.workload
    about = {"model_id": recipe.model.name, "burstiness": workload.burstiness, "workload": workload.model_dump()}
    return head | about | figures


def check_writable(path: Path) -> None:
    """Is called before a run, so that a result is not lost at its end."""
    folder = next(parent for parent in path.absolute().parents if parent.exists())
    if path.is_dir() or not folder.is_dir() or not os.access(path if path.exists() else folder, os.W_OK):
        raise ConfigError(f"cannot write {path}")


def load(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except json.JSONDecodeError as error:
        raise ConfigError(f"{path}:{error.lineno}: not valid JSON: {error.msg}") from None
    except (OSError, ValueError, RecursionError) as error:
        raise ConfigError(f"cannot read {path}: {getattr(error, 'strerror', error)}") from None
    if not isinstance(content, dict):
        raise ConfigError(f"{path}: expected what `tune bench` writes with --json or --save-result")
    if isinstance(version := content.get("version"), int) and version > FORMAT_VERSION:
        raise ConfigError(
            f"{path} has format version {version}, and this tune reads up to {FORMAT_VERSION}; upgrade tune"
        )
    return content
