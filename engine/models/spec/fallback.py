"""The spec of a model that runs through transformers' own modules, and the settings that such a model cannot have."""

from dataclasses import dataclass

from msgspec import Struct

from tune.engine.config.schema import EngineConfig
from tune.engine.errors import ConfigError
from tune.engine.models.spec.attention import AttentionSpec
from tune.engine.models.spec.feed_forward import MlpSpec
from tune.engine.models.spec.layer import LayerSpec
from tune.engine.models.spec.model import ModelSpec
from tune.engine.models.spec.shard import Shard
from tune.engine.models.spec.sublayer import Matrices, MatrixShape, NormSpec

_HEAD_ALIGNMENT = 16  # every backend has kernels for heads that are a multiple of this


class ModelSource(Struct, frozen=True, kw_only=True):
    """All that transformers builds a model from, but for its weights."""

    config_json: str
    code: str  # names the code that runs it, with its version
    code_folder: str | None  # if the model brings its own code, and that is trusted


class AttentionCall(Struct, frozen=True, kw_only=True):
    """One call of the attention interface in a forward pass. Each has a cache of its own."""

    heads: int
    kv_heads: int
    key_size: int
    value_size: int
    window: int  # 0 for none

    @property
    def head_size(self) -> int:
        """The size to which queries, keys and values are padded with zeros."""
        return -(-max(self.key_size, self.value_size) // _HEAD_ALIGNMENT) * _HEAD_ALIGNMENT


class Trace(Struct, frozen=True, kw_only=True):
    """What a forward pass without weights has shown of a model."""

    architecture: str  # the name of its class
    vocab_size: int
    hidden_size: int  # of the states that its head reads
    widest_output: int  # of a linear layer other than the head
    context_len: int
    parameters: int
    table_parameters: int  # those of the embedding and the head
    calls: tuple[AttentionCall, ...]
    settings: frozenset[str]  # the keys that its class of config declares


@dataclass(frozen=True, kw_only=True)
class FallbackSpec(ModelSpec):
    """A model that transformers builds from its config.

    Its layers stand for its calls of attention. They give the exact size of the cache and a rough one of the
    activations, and nothing is built from them.
    """

    trace: Trace
    source: ModelSource
    reason: str  # why it does not run natively

    @classmethod
    def of(cls, trace: Trace, source: ModelSource, *, dtype: str, reason: str) -> "FallbackSpec":
        norm = NormSpec(eps=0.0, is_learned=False)
        layers = tuple(
            LayerSpec(
                mixer=AttentionSpec(
                    heads=call.heads, kv_heads=call.kv_heads, head_size=call.head_size, window=call.window
                ),
                feed_forward=MlpSpec(intermediate_size=trace.widest_output),
                norm=norm,
            )
            for call in trace.calls
        )
        return cls(
            vocab_size=trace.vocab_size,
            hidden_size=trace.hidden_size,
            context_len=trace.context_len,
            dtype=dtype,
            layers=layers,
            final_norm=norm,
            tied=False,  # transformers does the tying
            trace=trace,
            source=source,
            reason=reason,
        )

    @property
    def note(self) -> str:
        return (
            f"{self.trace.architecture} runs through the modules of {self.source.code}, because {self.reason}. "
            "Neither speed nor the same tokens in every batch are promised."
        )

    @property
    def max_ranks(self) -> int:
        return 1

    @property
    def parameters(self) -> int:
        return self.trace.parameters

    def matrices_on(self, shard: Shard) -> list[Matrices]:
        """All weights have one type and lie on one worker, so they count as one matrix."""
        return [Matrices("model", MatrixShape(self.parameters, 1), is_precise=True)]

    def layer_weights(self, tokens: int | None = None) -> int:
        """A trace does not show how many experts a step reads, so all count."""
        return self.parameters - self.trace.table_parameters

    def check_settings(self, config: EngineConfig) -> None:
        """Refuses the settings that need the engine's own layers."""
        method = config.speculative.method
        is_set = {
            "parallel.tensor": config.parallel.tensor > 1,
            "parallel.pipeline": config.parallel.pipeline > 1,
            "parallel.expert": config.parallel.expert,
            "lora": config.lora.slots > 0,
            f"speculative.method={method}": method not in ("none", "ngram"),
            "device.deterministic": config.device.deterministic,
            "device.compile": config.device.compile,
        }
        for setting in filter(is_set.get, is_set):
            raise self.refusal(setting)

    def refusal(self, feature: str) -> ConfigError:
        return ConfigError(
            f"{feature} does not apply to a model that runs through transformers, as this one does because "
            f"{self.reason}"
        )
