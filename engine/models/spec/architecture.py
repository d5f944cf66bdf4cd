"""What a model is made of. It imports neither torch nor transformers, so that a plan is made in a moment."""

from dataclasses import dataclass
from typing import Literal

from tune.engine.models.spec.rope import Rope


@dataclass(frozen=True)
class MoeConfig:
    experts: int
    choices: int  # of each token
    width: int  # of an expert
    normalises: bool  # whether the chosen experts' weights add up to 1
    layers: frozenset[int]  # the others have a plain MLP


@dataclass(frozen=True)
class Architecture:
    """The defaults are a Llama's. A layer is norm, attention, norm, MLP, and each block adds to the residual."""

    vocab_size: int
    width: int
    mlp_width: int
    layers: int
    heads: int
    kv_heads: int
    head_size: int
    context_len: int
    tied: bool
    dtype: str  # of the checkpoint
    eps: float
    has_head: bool = True  # or else it only embeds

    embedding_scale: float = 1.0
    embedding_norm: bool = False

    rope: Rope | None = None
    sliding_rope: Rope | None = None  # if the sliding layers have their own
    learned_positions: int = 0  # the rows of a table that is added to the embeddings
    token_types: int = 0  # likewise; every token has the first
    alibi: bool = False

    norm: Literal["rms", "layer"] = "rms"
    norm_offset: float = 0.0  # is added to the stored gains
    norms_residual: bool = False  # a norm's result replaces the residual
    output_norms: bool = False  # each block also ends in one
    head_norms: bool = False  # of queries and keys

    attention_scale: float | None = None  # by default, 1 over the root of the head size
    attention_cap: float = 0.0
    window: int = 0
    sliding: frozenset[int] = frozenset()  # the layers that see only the window
    is_causal: bool = True

    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    activation: Literal["silu", "gelu", "gelu_tanh"] = "silu"
    gated: bool = True
    mixture: MoeConfig | None = None
    logits_cap: float = 0.0

    # Patterns and replacements that turn the checkpoint's names into a Llama's, in order. An empty name is not used.
    renames: tuple[tuple[str, str], ...] = ()
    transposed: str | None = None  # a pattern for the weights that are stored as [inputs, outputs]

    def window_of(self, layer: int) -> int:
        return self.window if layer in self.sliding else 0

    def rope_of(self, layer: int) -> Rope | None:
        return (self.sliding_rope if layer in self.sliding else None) or self.rope

    def mixture_of(self, layer: int) -> MoeConfig | None:
        return self.mixture if self.mixture and layer in self.mixture.layers else None

    def projections(self, layer: int) -> dict[str, tuple[int, int]]:
        """Returns the outputs and inputs of a layer's matrices, other than those of experts."""
        queries, keys = self.heads * self.head_size, self.kv_heads * self.head_size
        found = {
            f"self_attn.{part}_proj": (size, self.width) for part, size in (("q", queries), ("k", keys), ("v", keys))
        }
        found["self_attn.o_proj"] = (self.width, queries)
        if not self.mixture_of(layer):
            found |= {f"mlp.{part}_proj": (self.mlp_width, self.width) for part in ("gate", "up")[not self.gated :]}
            found["mlp.down_proj"] = (self.width, self.mlp_width)
        return found

    def parameters_of(self, layers: range, tokens: int | None = None) -> int:
        """Leaves out norms and biases. Given a step's `tokens`, it counts only the experts that so many will choose."""
        total = sum(outputs * inputs for layer in layers for outputs, inputs in self.projections(layer).values())
        if mixture := self.mixture:
            used = 1 if tokens is None else 1 - (1 - mixture.choices / mixture.experts) ** tokens
            each = round(self.width * mixture.experts * (1 + 3 * mixture.width * used))
            total += each * len(mixture.layers.intersection(layers))
        return total

    @property
    def layer_parameters(self) -> int:
        return self.parameters_of(range(self.layers))

    @property
    def parameters(self) -> int:
        tables = self.vocab_size * (1 + (self.has_head and not self.tied)) + self.learned_positions
        return self.layer_parameters + self.width * tables
