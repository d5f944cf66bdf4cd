"""The formats that `model.quantization` gives a model's matrices."""

from dataclasses import dataclass

from tune.engine.config.model import ModelConfig
from tune.engine.errors import ConfigError
from tune.engine.models.spec.model import ModelSpec
from tune.engine.models.spec.quantization import Quantization
from tune.engine.models.spec.shard import Shard
from tune.kernels.quantized.format import FP8, INT8, Q4_K, Q5_K, Q6_K, WeightFormat

_SENSITIVE = ("v_proj", "down_proj", "out_proj")  # the last ends a recurrence
# These are a small share of a model's weights, and all heads, experts or layers depend on each.
_BOTTLENECKS = ("kv_a_proj", "q_a_proj", "fc1_latent_proj", "fc2_latent_proj", "per_layer_model_proj")


@dataclass(frozen=True)
class EightBits:
    """One format for all matrices."""

    format: WeightFormat

    @property
    def name(self) -> str:
        return self.format.name

    def format_of(self, weight_name: str) -> WeightFormat:
        return self.format


@dataclass(frozen=True)
class Int4:
    """K-quants of 4 bits, with more for the matrices whose errors change the answers most."""

    model: ModelSpec
    name = "int4"

    def format_of(self, weight_name: str) -> WeightFormat:
        module = weight_name.removesuffix(".weight").rpartition(".")[2]
        if module == "lm_head" or (module == "embed_tokens" and self.model.tied):
            return Q6_K
        if module in _BOTTLENECKS or ".per_layer_input." in weight_name:
            return Q6_K
        return Q5_K if module in _SENSITIVE else Q4_K


def chosen(settings: ModelConfig, model: ModelSpec) -> Quantization | None:
    """Returns the quantization to apply to a model as it loads, if any. Nothing is ever quantized twice."""
    if settings.quantization == "none" or model.quantization:
        return None
    return (
        Int4(model) if settings.quantization == "int4" else EightBits({"int8": INT8, "fp8": FP8}[settings.quantization])
    )


def check(settings: ModelConfig, model: ModelSpec) -> None:
    """Refuses `model.quantization` for a checkpoint that is quantized already, unless it is of that kind."""
    if settings.quantization == "none" or not model.quantization:
        return
    formats = (model.quantization.format_of(f"{each.name}.weight") for each in model.matrices_on(Shard()))
    narrowest = min(filter(None, formats), key=lambda format: format.bits, default=None)
    if not narrowest or settings.quantization != ("fp8" if narrowest.is_fp8 else f"int{narrowest.bits}"):
        raise ConfigError(
            f"{settings.name} is already quantized, as {model.quantization.name}, and runs as it is. "
            f"Remove model.quantization={settings.quantization}, or name the 16-bit original."
        )
