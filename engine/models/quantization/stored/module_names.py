"""The names that a quantization config may use for a matrix which the layers know by its name in a Llama.

This undoes a family's renames, which are patterns and cannot be run backwards. A module has several names where
transformers loads it under another than it saves.
"""

import re

from tune.engine.models.quantization.methods.rules import Module, Role

Renames = tuple[tuple[str, str], ...]

_STACKED_EXPERTS: Renames = ((r"experts\.\d+\.(gate|up)_proj", "experts.gate_up_proj"), (r"experts\.\d+", "experts"))


def _as_in_bert(base_model: str) -> tuple[Renames, ...]:
    """The names have the base model's in front only if it was saved with a head."""
    return tuple(
        (
            (r"^model\.embed_tokens", f"{prefix}embeddings.word_embeddings"),
            (r"^model\.layers", f"{prefix}encoder.layer"),
            (r"self_attn\.q_proj", "attention.self.query"),
            (r"self_attn\.k_proj", "attention.self.key"),
            (r"self_attn\.v_proj", "attention.self.value"),
            (r"self_attn\.o_proj", "attention.output.dense"),
            (r"mlp\.up_proj", "intermediate.dense"),
            (r"mlp\.down_proj", "output.dense"),
        )
        for prefix in ("", f"{base_model}.")
    )


_SPELLINGS: dict[str, tuple[Renames, ...]] = {
    "bert": _as_in_bert("bert"),
    "bloom": (
        (
            (r"^model\.embed_tokens", "transformer.word_embeddings"),
            (r"^model\.layers", "transformer.h"),
            (r"self_attn\.[qkv]_proj", "self_attention.query_key_value"),
            (r"self_attn\.o_proj", "self_attention.dense"),
            ("up_proj", "dense_h_to_4h"),
            ("down_proj", "dense_4h_to_h"),
        ),
    ),
    "gemma3": ((("^", "language_model."),), ((r"^model\.", "model.language_model."),)),
    "gpt2": (
        (
            (r"^model\.embed_tokens", "transformer.wte"),
            (r"^model\.layers", "transformer.h"),
            (r"self_attn\.[qkv]_proj", "attn.c_attn"),
            (r"self_attn\.o_proj", "attn.c_proj"),
            ("up_proj", "c_fc"),
            ("down_proj", "c_proj"),
        ),
    ),
    "mixtral": (
        ((r"\.mlp\.", ".block_sparse_moe."), ("gate_proj", "w1"), ("down_proj", "w2"), ("up_proj", "w3")),
        (),
        _STACKED_EXPERTS,
    ),
    "phi3": ((("[qkv]_proj", "qkv_proj"), ("(gate|up)_proj", "gate_up_proj")),),
    "qwen3_moe": ((), _STACKED_EXPERTS),
    "roberta": _as_in_bert("roberta"),
    "xlm-roberta": _as_in_bert("roberta"),
}
_ROLES: dict[str, Role] = {"lm_head": "head", "model.embed_tokens": "embedding"}


def module_of(weight_name: str, model_type: str) -> Module | None:
    """Returns the module that holds a matrix; or None for a router or a table of positions, which always run wide."""
    name = weight_name.removesuffix(".weight")
    if name not in _ROLES and not name.endswith("_proj"):
        return None
    names = (_renamed(name, renames) for renames in _SPELLINGS.get(model_type, ((),)))
    return Module(tuple(dict.fromkeys(names)), _ROLES.get(name, "projection"))


def _renamed(name: str, renames: Renames) -> str:
    for pattern, replacement in renames:
        name = re.sub(pattern, replacement, name)
    return name
