"""The model that a ModelSpec describes, which serves every family."""

from collections.abc import Callable, Sequence

from torch import Tensor

from tune.engine.kv_cache.spec import CacheSpec
from tune.engine.models.layers.attention import SelfAttention
from tune.engine.models.layers.context import BuildContext
from tune.engine.models.layers.dense import Dense
from tune.engine.models.layers.embedding import InputEmbedding
from tune.engine.models.layers.feed_forward import Mlp, Moe
from tune.engine.models.layers.interface import LayerInputs
from tune.engine.models.layers.linear import VocabParallelMatrix
from tune.engine.models.layers.norm import Norm
from tune.engine.models.spec.layer import AttentionSpec, FeedForwardSpec, LayerSpec, MixerSpec, MlpSpec, MoeSpec
from tune.engine.models.spec.model import ModelSpec
from tune.engine.models.spec.rope import Rope
from tune.kernels.interface import TokenBatch

Sublayer = Callable[[Tensor, LayerInputs], Tensor]  # a mixer or a feed-forward

_UNUSED_TENSORS = ("rotary_emb.inv_freq", "lm_head.weight")  # some checkpoints store rope's frequencies, or a tied head


def build_sublayer(build: BuildContext, spec: MixerSpec | FeedForwardSpec, layer_name: str) -> Sublayer:
    """Loads the sublayer that a spec describes. A new kind of sublayer is added here."""
    match spec:
        case AttentionSpec():
            return SelfAttention(build, spec, f"{layer_name}.self_attn")
        case MlpSpec():
            return Mlp(build, spec, f"{layer_name}.mlp")
        case MoeSpec():
            return Moe(build, spec, f"{layer_name}.mlp")


class Layer:
    """The layer that a LayerSpec describes. Its caller applies `input_norm`, and may look at the residual then."""

    def __init__(self, build: BuildContext, spec: LayerSpec, name: str) -> None:
        def norm(own_name: str) -> Norm:
            return Norm(build, spec.norm, f"{name}.{own_name}_layernorm")

        self.input_norm = norm("input")
        self._mixer = build_sublayer(build, spec.mixer, name)
        self._feed_forward_norm = norm("pre_feedforward" if spec.has_output_norms else "post_attention")
        self._feed_forward = build_sublayer(build, spec.feed_forward, name)
        self._mixer_output_norm = norm("post_attention") if spec.has_output_norms else None
        self._feed_forward_output_norm = norm("post_feedforward") if spec.has_output_norms else None

    def __call__(self, x: Tensor, residual: Tensor, inputs: LayerInputs) -> Tensor:
        """Takes the normalised input. Returns the feed-forward's output, which the next norm adds to the residual."""
        x = self._mixer(x, inputs)
        if self._mixer_output_norm:
            x = self._mixer_output_norm(x)
        x = self._feed_forward_norm(x, residual)
        x = self._feed_forward(x, inputs)
        if self._feed_forward_output_norm:
            x = self._feed_forward_output_norm(x)
        return x


class PooledLastLayer:
    """The last layer of an encoder that classifies, whose head reads only the first token of each text.

    After the attention no token affects another. So the MLP waits until the pooling has picked those tokens, which
    saves a ninth of the work of six layers.
    """

    def __init__(self, build: BuildContext, spec: LayerSpec, name: str) -> None:
        assert isinstance(spec.feed_forward, MlpSpec) and not spec.has_output_norms
        self.input_norm = Norm(build, spec.norm, f"{name}.input_layernorm")
        self._mixer = build_sublayer(build, spec.mixer, name)
        self._mlp_norm = Norm(build, spec.norm, f"{name}.post_attention_layernorm")
        self._mlp = Mlp(build, spec.feed_forward, f"{name}.mlp")

    def __call__(self, x: Tensor, residual: Tensor, inputs: LayerInputs) -> Tensor:
        """Takes the normalised input, and returns the mixer's output."""
        return self._mixer(x, inputs)

    def finish(self, residual: Tensor) -> Tensor:
        """Takes rows of the residual to which the mixer's output was added, and returns the MLP's output for them."""
        return self._mlp.apply(self._mlp_norm(residual))


class Transformer:
    """One worker's shard of the model, which implements `Model`.

    It has its stage's layers. The first stage also has the embedding, and the last all that follows the layers.
    """

    def __init__(self, build: BuildContext, spec: ModelSpec) -> None:
        self.spec = spec
        self.shard = shard = build.shard
        self.hidden_size = spec.hidden_size
        self.has_head = shard.is_last and spec.has_head
        self.layer_range = shard.layers(spec.num_layers)
        self._ops = build.ops
        self._cache_dtype = build.cache_dtype
        # The largest tensors come first, while there is most room for a copy in passing.
        if shard.has_embedding or (self.has_head and spec.tied):
            self.embedding = VocabParallelMatrix(build, "model.embed_tokens", spec.vocab_size)
        if self.has_head:
            self._head = self.embedding if spec.tied else VocabParallelMatrix(build, "lm_head", spec.vocab_size)
        if shard.is_first:
            self._input_embedding = InputEmbedding(build, spec.embedding)
        else:
            build.weights.skip(("model.embed_",))
        if shard.is_last:
            self._final_norm = Norm(build, spec.final_norm, "model.norm")
            self._dense = [Dense(build, each, f"model.dense.{index}") for index, each in enumerate(spec.dense)]
        else:
            build.weights.skip(("model.norm.", "model.dense."))
        self._layers = [_build_layer(build, spec, index) for index in self.layer_range]
        others = (index for index in range(spec.num_layers) if index not in self.layer_range)
        build.weights.skip(tuple(f"model.layers.{index}." for index in others))
        build.weights.finish(_UNUSED_TENSORS)

    def cache_specs(self) -> list[CacheSpec]:
        return self.spec.cache_specs(self._cache_dtype, self.shard)

    def ropes(self) -> list[Rope | None]:
        return self.spec.ropes

    def embed(self, token_ids: Tensor, batch: TokenBatch, token_types: Tensor | None = None) -> Tensor:
        return self._input_embedding(self.embedding.lookup(token_ids), batch, token_types)

    def forward(
        self, residual: Tensor, inputs: Sequence[LayerInputs], taps: Sequence[int] = ()
    ) -> tuple[Tensor, dict[int, Tensor]]:
        x = residual
        tapped = {}
        for index, layer, layer_inputs in zip(self.layer_range, self._layers, inputs, strict=True):
            is_first = index == self.layer_range.start  # then x is the residual itself, and must not be added to it
            x = layer.input_norm(x, None if is_first else residual)
            if index in taps:
                tapped[index] = self._ops.copy(residual)
            x = layer(x, residual, layer_inputs)
        return x, tapped

    def final_norm(self, x: Tensor, residual: Tensor) -> Tensor:
        if isinstance(self._layers[-1], PooledLastLayer):
            return self._ops.scale_and_add(residual, 1.0, x)  # `project` goes on from here
        return self._final_norm(x, residual)

    def logits(self, hidden: Tensor) -> Tensor:
        logits = self._head.logits(hidden)
        return self._ops.soft_cap(logits, self.spec.logits_cap) if self.spec.logits_cap else logits

    def project(self, pooled: Tensor) -> Tensor:
        if isinstance(last := self._layers[-1], PooledLastLayer):
            residual = pooled.to(self._ops.activation_dtype)
            pooled = self._final_norm(last.finish(residual), residual)
        for dense in self._dense:
            pooled = dense(pooled)
        return pooled


def _build_layer(build: BuildContext, spec: ModelSpec, index: int) -> Layer | PooledLastLayer:
    reads_first_token = spec.classifier is not None and spec.classifier_layout.pooling == "cls"
    # Adapters and the sums over tensor-parallel ranks work only on the tokens of a step.
    can_wait = build.adapters is None and build.shard.ranks == 1
    kind = PooledLastLayer if index == spec.num_layers - 1 and reads_first_token and can_wait else Layer
    return kind(build, spec.layers[index], f"model.layers.{index}")
