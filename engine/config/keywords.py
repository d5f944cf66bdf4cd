"""Knobs as Python's keyword arguments: without their sections, and under vLLM's names too."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from tune.engine.config.knobs import nearest, percent_of
from tune.engine.errors import ConfigError

AUTO_LORAS = 4

# vLLM's keyword arguments, where they differ from the knob's name.
_ALIASES = {
    "enable_prefix_caching": "prefix_caching",
    "scheduling_policy": "policy",
    "kv_cache_memory_bytes": "memory",
    "cache_memory": "memory",
    "device": "type",
    "device_ids": "ids",
    "gpu_memory_utilization": "memory",
    "tensor_parallel_size": "tensor",
    "pipeline_parallel_size": "pipeline",
    "data_parallel_size": "data",
    "enable_expert_parallel": "expert",
}
# The sections that come whole, by their keywords.
_WHOLE = {"speculative_config": "speculative", "disaggregation": "disaggregation", "kv_store": "kv_store"}


def put(knobs: Mapping[str, object], data: dict[str, Any], sections: Mapping[str, Iterable[str]]) -> None:
    """Puts each knob in its section of `data`. `sections` has the names of their knobs."""
    homes = {name: home for home, names in sections.items() if home not in _WHOLE.values() for name in names}
    for given, value in knobs.items():
        name = _ALIASES.get(given, given)
        if name in _WHOLE:
            data[_WHOLE[name]] = speculative_from_vllm(value or {}) if name == "speculative_config" else value or {}
            continue
        if name == "enable_lora":
            name, value = "max_loras", AUTO_LORAS if value and "max_loras" not in knobs else None
        if name not in homes:
            guess = nearest(given, [*homes, *_ALIASES, *_WHOLE, "enable_lora"])
            raise ConfigError(f"unknown setting {given}" + (f"; did you mean {guess}?" if guess else ""))
        if value is not None:
            data.setdefault(homes[name], {})[name] = percent_of(value) if given == "gpu_memory_utilization" else value


def speculative_from_vllm(given: object) -> object:
    """vLLM has two more names for methods, and tells the method from a lone model's name."""
    if not isinstance(given, Mapping):
        return given
    name = str(given.get("model") or "").lower()
    guessed = "ngram" if name in ("ngram", "[ngram]") else next(iter(re.findall("eagle|medusa", name)), "draft")
    method = given.get("method") or (guessed if name else None)
    settings = {**given, "method": {"eagle3": "eagle", "draft_model": "draft"}.get(str(method), method)}
    settings.pop("draft_tensor_parallel_size", None)  # a draft is always split as the model is
    if method == "ngram":
        settings["model"] = None
        if re.fullmatch("[5-9]|1[0-6]", least := str(given.get("prompt_lookup_min"))):
            settings.setdefault("prompt_lookup_max", least)
    return {key: value for key, value in settings.items() if value is not None}
