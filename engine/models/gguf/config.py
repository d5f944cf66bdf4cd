"""Rebuilds the config.json that a GGUF was converted from, so that the families read it like any other.

The converter leaves some settings out, which llama.cpp knows by the architecture. They are put back here.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from gguf import GGMLQuantizationType

from tune.engine.errors import ConfigError
from tune.engine.models.gguf.header import Array
from tune.engine.models.gguf.split_set import SplitSet
from tune.engine.models.spec.rope import FACTORS_ROPE_TYPE

Config = dict[str, Any]

EMBEDDING = "token_embd.weight"
HEAD = "output.weight"
ROPE_FACTORS = "rope_freqs.weight"
LONG_ROPE_FACTORS = {"long_factor": "rope_factors_long.weight", "short_factor": "rope_factors_short.weight"}

_MOST_HEAD_SIZE = 8192
_MOST_EXPERTS = 4096
# Settings that would change the answers, with the values at which they do nothing.
_UNSUPPORTED = {
    "attention.scale": 0,
    "attention.clamp_kqv": 0,
    "attention.max_alibi_bias": 0,
    "expert_gating_func": 1,  # softmax
    "expert_weights_scale": 1,
    "expert_shared_count": 0,
    "rope.dimension_sections": None,
    "rope.scaling.yarn_ext_factor": 1,
    "rope.scaling.yarn_log_multiplier": 0,
}
# Gemma scales its queries by the head's size. Only the models of 27B, which have these widths, take width over heads.
_GEMMA_27B_WIDTHS = {"gemma2": 4608, "gemma3": 5376}


class _Settings:
    """The keys that begin with a file's architecture, with the sizes that all architectures have."""

    def __init__(self, file: SplitSet) -> None:
        self.file = file
        self.hidden_size = self.size("embedding_length")
        self.heads = self.size("attention.head_count")
        self.head_size = self.size("attention.key_length", self.hidden_size // self.heads, most=_MOST_HEAD_SIZE)
        self.context_len = self.size("context_length")
        self.num_layers = self.size("block_count")
        if self.num_layers > len(file.tensors):
            file.metadata.refuse(f"it claims {self.num_layers} layers, and has {len(file.tensors)} tensors")

    def key(self, name: str) -> str:
        return f"{self.file.architecture}.{name}"

    def get(self, name: str, default: Any = None) -> Any:
        return self.file.metadata.get(self.key(name), default)

    def size(self, name: str, default: int | None = None, least: int = 1, most: int = 1 << 31) -> int:
        return self.file.metadata.size(self.key(name), default, least, most)

    def number(self, name: str, default: float | None = None) -> float:
        return self.file.metadata.number(self.key(name), default)

    def flag(self, name: str, default: bool) -> bool:
        return self.file.metadata.flag(self.key(name), default)

    def require(self, values: dict[str, Any]) -> None:
        self.file.metadata.require(**{self.key(name): value for name, value in values.items()})

    def has_tensor(self, name: str) -> bool:
        return name in self.file.tensors


def read(file: SplitSet) -> Config:
    """Returns the config. Refuses a file that is no model, or one of an architecture that no family runs."""
    _require_model(file)
    settings = _Settings(file)
    settings.require(_UNSUPPORTED)
    if not settings.has_tensor(EMBEDDING):
        file.metadata.refuse(f"it lacks the tensor {EMBEDDING}")
    common = {
        "vocab_size": file.tensors[EMBEDDING].shape[0],
        "tie_word_embeddings": not settings.has_tensor(HEAD),
        "dtype": _dtype(file),
    }
    return common | _ARCHITECTURES[file.architecture](settings)


def _require_model(file: SplitSet) -> None:
    kind = file.text("general.type", "model")
    if kind == "adapter":
        raise ConfigError(
            f"{file.path} is a LoRA adapter, and not a whole model. Serve its base model, and list the adapter's "
            "PEFT folder in lora.adapters."
        )
    if kind == "imatrix":
        raise ConfigError(f"{file.path} is an importance matrix, and not a model; name the model's own GGUF")
    if file.architecture == "clip":
        raise ConfigError(f"{file.path} is a projector for images or sound, and not a model; name the model's own GGUF")
    if file.architecture not in _ARCHITECTURES:
        raise ConfigError(
            f"{file.path} has the architecture {file.architecture!r:.60}; supported: {', '.join(_ARCHITECTURES)}"
        )


def _dtype(file: SplitSet) -> str:
    """A file of floats keeps their type. Routers and position tables are float32 in any file."""
    types = {tensor.type for tensor in file.tensors.values()} - {GGMLQuantizationType.F32}
    if not types:
        return "float32"
    return "float16" if types == {GGMLQuantizationType.F16} else "bfloat16"


def _like_llama(settings: _Settings, model_type: str, theta: float = 10_000.0) -> Config:
    return {
        "model_type": model_type,
        "hidden_size": settings.hidden_size,
        "intermediate_size": settings.size("feed_forward_length"),
        "num_hidden_layers": settings.num_layers,
        "num_attention_heads": settings.heads,
        "num_key_value_heads": settings.size("attention.head_count_kv", settings.heads),
        "head_dim": settings.head_size,
        "max_position_embeddings": settings.context_len,
        "rms_norm_eps": settings.number("attention.layer_norm_rms_epsilon"),
        "rope_parameters": _rope(settings, theta),
        "is_causal": settings.flag("attention.causal", True),
        "attention_bias": settings.has_tensor("blk.0.attn_output.bias"),
        "mlp_bias": settings.has_tensor("blk.0.ffn_down.bias"),
        "sliding_window": settings.size("attention.sliding_window", 0, least=0) or None,
    }


def _llama(settings: _Settings) -> Config:
    """Mistral and Mixtral are converted as Llamas."""
    config = _like_llama(settings, "llama")
    if experts := settings.size("expert_count", 0, least=0, most=_MOST_EXPERTS):
        chosen = settings.size("expert_used_count")
        return config | {"model_type": "mixtral", "num_local_experts": experts, "num_experts_per_tok": chosen}
    return config | {"model_type": "mistral"} if config["sliding_window"] else config


def _qwen3_moe(settings: _Settings) -> Config:
    return _like_llama(settings, "qwen3_moe") | {
        "num_experts": settings.size("expert_count", most=_MOST_EXPERTS),
        "num_experts_per_tok": settings.size("expert_used_count"),
        "moe_intermediate_size": settings.size("expert_feed_forward_length"),
        "norm_topk_prob": settings.flag("expert_weights_norm", True),
    }


def _gemma2(settings: _Settings) -> Config:
    return _like_llama(settings, "gemma2") | {
        "query_pre_attn_scalar": _gemma_query_scalar(settings),
        "sliding_window": settings.size("attention.sliding_window", 4096, least=0),
        "layer_types": _layer_types(settings, period=2),
        "attn_logit_softcapping": settings.number("attn_logit_softcapping", 50),
        "final_logit_softcapping": settings.number("final_logit_softcapping", 30),
    }


def _gemma3(settings: _Settings) -> Config:
    config = _like_llama(settings, "gemma3_text", theta=1e6)
    local_rope = {"rope_type": "default", "rope_theta": settings.number("rope.freq_base_swa", 10_000.0)}
    return config | {
        "query_pre_attn_scalar": _gemma_query_scalar(settings),
        "layer_types": _layer_types(settings, period=6 if config["sliding_window"] else 1),
        "rope_parameters": {"full_attention": config["rope_parameters"], "sliding_attention": local_rope},
        "final_logit_softcapping": settings.number("final_logit_softcapping", 0) or None,
    }


def _gemma_query_scalar(settings: _Settings) -> float:
    is_27b = settings.hidden_size == _GEMMA_27B_WIDTHS[settings.file.architecture]
    return settings.hidden_size / settings.heads if is_27b else settings.head_size


def _layer_types(settings: _Settings, period: int) -> list[str]:
    """The last layer of each period has full attention, unless the file says for each layer whether it slides."""
    name = "attention.sliding_window_pattern"
    if isinstance(settings.get(name), Array):
        slides = settings.file.numbers(settings.key(name), settings.num_layers)
    else:
        period = settings.size(name, period)
        slides = [(index + 1) % period for index in range(settings.num_layers)]
    return ["sliding_attention" if each else "full_attention" for each in slides]


def _phi3(settings: _Settings) -> Config:
    original_len = settings.size("rope.scaling.original_context_length", settings.context_len)
    return _like_llama(settings, "phi3") | {"original_max_position_embeddings": original_len}


def _gpt2(settings: _Settings) -> Config:
    # The converter writes four times the width as the feed-forward's size, whatever that is.
    up = settings.file.tensors.get("blk.0.ffn_up.weight")
    return {
        "model_type": "gpt2",
        "n_embd": settings.hidden_size,
        "n_head": settings.heads,
        "n_layer": settings.num_layers,
        "n_positions": settings.context_len,
        "n_inner": up.shape[0] if up else None,
        "layer_norm_epsilon": settings.number("attention.layer_norm_epsilon"),
    }


def _bloom(settings: _Settings) -> Config:
    return {
        "model_type": "bloom",
        "hidden_size": settings.hidden_size,
        "n_head": settings.heads,
        "n_layer": settings.num_layers,
        # Where the original states no context, the converter writes the width.
        "seq_length": None if settings.context_len == settings.hidden_size else settings.context_len,
        "layer_norm_epsilon": settings.number("attention.layer_norm_epsilon"),
    }


def _bert(settings: _Settings) -> Config:
    return {
        "model_type": "bert",
        "hidden_size": settings.hidden_size,
        "intermediate_size": settings.size("feed_forward_length"),
        "num_hidden_layers": settings.num_layers,
        "num_attention_heads": settings.heads,
        "max_position_embeddings": settings.context_len,
        "type_vocab_size": settings.file.metadata.size("tokenizer.ggml.token_type_count", 2),
        "layer_norm_eps": settings.number("attention.layer_norm_epsilon"),
    }


def _rope(settings: _Settings, theta: float) -> Config:
    settings.require({"rope.dimension_count": settings.head_size})
    scalings = [each for each in (_stated_scaling(settings), _scaling_by_tensors(settings)) if each]
    if len(scalings) > 1:
        settings.file.metadata.refuse("it scales its rope both by a factor and by a tensor of factors")
    scaling = scalings[0] if scalings else {"rope_type": "default"}
    if scaling["rope_type"] != "longrope":
        settings.require({"rope.scaling.attn_factor": 1})
    return scaling | {"rope_theta": settings.number("rope.freq_base", theta)}


def _stated_scaling(settings: _Settings) -> Config | None:
    kind = settings.file.text(settings.key("rope.scaling.type"), "linear")
    factor = settings.number("rope.scaling.factor", settings.number("rope.scale_linear", 0)) or 1.0
    has_long_factors = settings.has_tensor(LONG_ROPE_FACTORS["long_factor"])
    if kind == "none" or (kind == "linear" and factor == 1) or (kind == "longrope" and has_long_factors):
        return None
    if kind not in ("linear", "yarn"):
        settings.file.metadata.refuse(f"its rope scaling {kind!r:.40} is unknown, or lacks its factors")
    if kind == "linear":
        return {"rope_type": kind, "factor": factor}
    return {
        "rope_type": kind,
        "factor": factor,
        "original_max_position_embeddings": settings.size("rope.scaling.original_context_length", settings.context_len),
        "attention_factor": settings.number("rope.scaling.yarn_attn_factor", 0) or None,
        "beta_fast": settings.number("rope.scaling.yarn_beta_fast", 32),
        "beta_slow": settings.number("rope.scaling.yarn_beta_slow", 1),
        "truncate": settings.flag("rope.scaling.yarn_truncate", True),
    }


def _scaling_by_tensors(settings: _Settings) -> Config | None:
    """Llama 3's scaling is stored as the factors that it results in, and LongRoPE's as its two lists."""
    if any(map(settings.has_tensor, LONG_ROPE_FACTORS.values())):
        return {
            "rope_type": "longrope",
            "original_max_position_embeddings": settings.size("rope.scaling.original_context_length"),
            "attention_factor": settings.number("rope.scaling.attn_factor", 0) or None,
            **{key: _factors(settings, name) for key, name in LONG_ROPE_FACTORS.items()},
        }
    if settings.has_tensor(ROPE_FACTORS):
        return {"rope_type": FACTORS_ROPE_TYPE, "factors": _factors(settings, ROPE_FACTORS)}
    return None


def _factors(settings: _Settings, name: str) -> list[float]:
    file = settings.file
    pairs = settings.head_size // 2
    tensor = file.tensors.get(name)
    if not tensor or (tensor.type, tensor.shape) != (GGMLQuantizationType.F32, (pairs,)):
        file.metadata.refuse(f"its {name} must be a tensor of {pairs} float32 numbers")
    if not file.is_downloaded(tensor):  # a plan and dummy weights need only the sizes
        return [1.0] * pairs
    factors: list[float] = file.read(tensor, 0, pairs).view(np.float32).tolist()
    return factors


_ARCHITECTURES: dict[str, Callable[[_Settings], Config]] = {
    "bert": _bert,
    "bloom": _bloom,
    "gemma2": _gemma2,
    "gemma3": _gemma3,
    "gpt2": _gpt2,
    "llama": _llama,
    "phi3": _phi3,
    "qwen2": lambda settings: _like_llama(settings, "qwen2"),
    "qwen3": lambda settings: _like_llama(settings, "qwen3"),
    "qwen3moe": _qwen3_moe,
}
