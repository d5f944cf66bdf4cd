"""Chooses between a model's native family and transformers' own modules, as `model.implementation` asks."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tune.engine.config.model import ModelConfig
from tune.engine.errors import ConfigError, InvalidModelConfig
from tune.engine.models import families
from tune.engine.models.families.classifier import VERDICT_TOKENS_KEY
from tune.engine.models.spec.model import ModelSpec
from tune.engine.models.tracing.traces import fallback_spec


def read_spec(config: Mapping[str, Any], settings: ModelConfig, folder: Path | None) -> ModelSpec:
    """Returns the spec for a config.json, or refuses a model that cannot run. `folder` has the model's files."""
    model_type = f"{config.get('model_type')!r:.60}"
    if settings.implementation == "transformers":
        reason = "model.implementation says so"
        refusal = f"{settings.name}, of model_type {model_type}, cannot run through transformers"
    else:
        wanted_len = None if settings.max_model_len == "auto" else settings.max_model_len
        try:
            return families.read(config, wanted_len, settings.name)
        except ConfigError as error:
            if settings.implementation == "native" or isinstance(error, InvalidModelConfig):
                raise
            reason = str(error).partition("; supported")[0]
            refusal = f"{str(error).removesuffix('.')}. Nor can it run through transformers"
        if str(config.get("model_type")) not in families.FAMILIES:
            reason = f"the model_type {model_type} has no native implementation"
    if config.get(VERDICT_TOKENS_KEY) is not None:
        raise ConfigError(f"{refusal}: {VERDICT_TOKENS_KEY} needs a native family")
    try:
        return fallback_spec(config, settings, folder, reason)
    except ConfigError as error:
        raise ConfigError(f"{refusal}: {error}") from None
