"""The model families. Each is one function from a config.json to a ModelSpec, with transformers' defaults."""

import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from tune.engine.errors import ConfigError
from tune.engine.models.families import (
    bert,
    bloom,
    classifier,
    gemma,
    gpt2,
    llama,
    mistral,
    phi3,
    qwen,
    roberta,
    smollm3,
)
from tune.engine.models.quantization.stored.checkpoint import with_quantization
from tune.engine.models.spec.hf_config import HfConfig
from tune.engine.models.spec.layer import LayerSpec, MoeSpec
from tune.engine.models.spec.model import ModelSpec

FAMILIES: dict[str, Callable[[HfConfig], ModelSpec]] = {
    "bert": bert.read,
    "bloom": bloom.read,
    "gemma2": gemma.read_2,
    "gemma3": gemma.read_3_without_vision,
    "gemma3_text": gemma.read_3,
    "gpt2": gpt2.read,
    "llama": llama.read,
    "mistral": mistral.read,
    "mixtral": mistral.read_mixtral,
    "phi3": phi3.read,
    "qwen2": qwen.read_2,
    "qwen3": qwen.read_3,
    "qwen3_moe": qwen.read_3_moe,
    "roberta": roberta.read,
    "smollm3": smollm3.read,
    "xlm-roberta": roberta.read_xlm,
}
_OTHER_TASKS = re.compile("Classification|QuestionAnswering|Reward|MultipleChoice")


def read(config: Mapping[str, Any], max_model_len: int | None = None, name: str = "the model") -> ModelSpec:
    """Returns the spec for a config.json. Refuses a model that the engine cannot run, and calls it `name`."""
    settings = HfConfig(config, max_model_len)
    family = FAMILIES.get(str(config.get("model_type")))
    if not family:
        raise ConfigError(f"{name} has model_type {config.get('model_type')!r:.60}; supported: {', '.join(FAMILIES)}")
    kind = _class_of(config)
    classifies = kind.endswith("ForSequenceClassification")
    if _OTHER_TASKS.search(kind) and not classifies:
        raise ConfigError(
            f"{name} is a {kind:.80}; supported: models that generate, embed, or classify a whole text, "
            f"of {', '.join(FAMILIES)}"
        )
    model = family(settings)
    layers = tuple(_without_idle_window(layer, max_model_len or model.context_len) for layer in model.layers)
    for layer in layers:
        _check(layer, settings, name)
    model = replace(model, layers=layers, has_head=model.is_causal and (model.tied or not is_bare(config)))
    if settings.get(classifier.VERDICT_TOKENS_KEY) is not None:
        model = classifier.with_verdict_head(model, settings)
    elif classifies:
        model = classifier.with_head(model, settings)
    return with_quantization(model, settings, name)


def is_bare(config: Mapping[str, Any]) -> bool:
    """Says whether a model was saved without a task's head, as embedding models are."""
    kind = _class_of(config)
    return kind.endswith("Model") and "LMHead" not in kind


def _without_idle_window(layer: LayerSpec, context_len: int) -> LayerSpec:
    """A window that holds the whole context is full attention, which needs no cache group of its own."""
    if layer.mixer.window < context_len:
        return layer
    return replace(layer, mixer=replace(layer.mixer, window=0))


def _check(layer: LayerSpec, settings: HfConfig, name: str) -> None:
    attention = layer.mixer
    if attention.heads % attention.kv_heads:
        settings.refuse(f"{attention.heads} attention heads cannot share {attention.kv_heads} KV heads")
    if attention.window and not attention.is_causal:
        raise ConfigError(f"{name} has a sliding window and is_causal=false, which is not supported")
    moe = layer.feed_forward
    if isinstance(moe, MoeSpec) and moe.experts_per_token > moe.experts:
        settings.refuse(f"a token cannot choose {moe.experts_per_token} of {moe.experts} experts")


def _class_of(config: Mapping[str, Any]) -> str:
    return str(next(iter(HfConfig(config).items("architectures")), ""))
