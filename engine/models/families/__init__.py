"""The model families. Each is one function from a config.json to an Architecture, with transformers' defaults."""

import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from tune.engine.errors import ConfigError
from tune.engine.models.families import bert, bloom, gemma, gpt2, llama, mistral, phi3, qwen
from tune.engine.models.spec.architecture import Architecture
from tune.engine.models.spec.hf_config import HfConfig

FAMILIES: dict[str, Callable[[HfConfig], Architecture]] = {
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
}
_OTHER_TASKS = re.compile("Classification|QuestionAnswering|Reward|MultipleChoice")


def read(config: Mapping[str, Any], max_model_len: int | None = None, name: str = "the model") -> Architecture:
    """Refuses a model that the engine cannot run."""
    settings = HfConfig(config, max_model_len)
    if not (family := FAMILIES.get(str(config.get("model_type")))):
        raise ConfigError(f"{name} has model_type {config.get('model_type')!r:.60}; supported: {', '.join(FAMILIES)}")
    if config.get("quantization_config"):
        method = settings.section("quantization_config").get("quant_method", "an unknown method")
        raise ConfigError(
            f"{name} is already quantized, with {method!s:.40}; supported: float32, bfloat16 and float16 weights. "
            "Use its 16-bit original, with model.quantization=int8 to halve it."
        )
    if _OTHER_TASKS.search(kind := _class_of(config)):
        raise ConfigError(f"{name} is a {kind:.80}; supported: models that generate or embed, of {', '.join(FAMILIES)}")
    model = family(settings)
    if model.heads % model.kv_heads:
        settings.refuse(f"{model.heads} attention heads cannot share {model.kv_heads} KV heads")
    if model.mixture and model.mixture.choices > model.mixture.experts:
        settings.refuse(f"a token cannot choose {model.mixture.choices} of {model.mixture.experts} experts")
    window = model.window if model.sliding and model.window < (max_model_len or model.context_len) else 0
    if window and not model.is_causal:
        raise ConfigError(f"{name} has a sliding window and is_causal=false, which is not supported")
    return replace(model, has_head=model.is_causal and (model.tied or not is_bare(config)), window=window)


def is_bare(config: Mapping[str, Any]) -> bool:
    """Says whether it was saved without a task's head, as embedding models are."""
    kind = _class_of(config)
    return kind.endswith("Model") and "LMHead" not in kind


def _class_of(config: Mapping[str, Any]) -> str:
    return str(next(iter(HfConfig(config).items("architectures")), ""))
