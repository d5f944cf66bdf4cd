"""Applies `model.overrides` to a config.json."""

from collections.abc import Mapping
from typing import Any

_ROPE_KEYS = {"rope_parameters", "rope_scaling", "rope_theta", "partial_rotary_factor"}
_TEXT_CONFIG = "text_config"


def overridden(config: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the config with each of the overrides' keys replaced. Those in a `text_config` are replaced one by one.

    A rope has two spellings, and an override in either changes a config in either.
    """
    if overrides.keys() & _ROPE_KEYS:
        config = _with_older_rope(config)
        overrides = _with_older_rope(overrides)
    merged = {**config, **overrides}
    if isinstance(config.get(_TEXT_CONFIG), dict) and isinstance(overrides.get(_TEXT_CONFIG), dict):
        merged[_TEXT_CONFIG] = overridden(config[_TEXT_CONFIG], overrides[_TEXT_CONFIG])
    return merged


def _with_older_rope(config: Mapping[str, Any]) -> dict[str, Any]:
    """Splits `rope_parameters` into `rope_theta` and `rope_scaling`, so that each can be replaced without the other.

    Where the kinds of layer have a rope each, those two keys mean that of full attention.
    """
    older = dict(config)
    rope = older.pop("rope_parameters", {})
    if isinstance(rope, dict) and rope.keys() & {"full_attention", "sliding_attention"}:
        if "sliding_attention" in rope:
            older["rope_parameters"] = {"sliding_attention": rope["sliding_attention"]}
        rope = rope.get("full_attention", {})
    rope = older.get("rope_scaling") or rope
    if not isinstance(rope, dict):  # null for no scaling, or something for the family to refuse
        return older | {"rope_scaling": rope}
    scaling = dict(rope)
    for key in scaling.keys() & {"rope_theta", "partial_rotary_factor"}:
        older[key] = scaling.pop(key)
    if scaling:
        older["rope_scaling"] = scaling
    return older
