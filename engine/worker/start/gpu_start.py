"""What can go wrong when an engine starts on a GPU, and what to tell the user."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from subprocess import CalledProcessError

from tune.engine.config.schema import EngineConfig
from tune.engine.errors import EngineError, NotEnoughMemory
from tune.engine.models.footprint import Footprint
from tune.engine.models.spec.attention import AttentionSpec, LatentAttentionSpec
from tune.engine.models.spec.feed_forward import MlpSpec, MoeSpec
from tune.engine.models.spec.layer import LayerSpec
from tune.engine.models.spec.model import ModelSpec
from tune.engine.models.spec.recurrence import DeltaNetSpec, Mamba1Spec, Mamba2Spec, RecurrenceSpec
from tune.kernels.gpu import selfcheck
from tune.kernels.gpu.selfcheck_parts import ConvolutionPart, LatentAttentionPart, MoePart, Part, ScanPart
from tune.kernels.interface import ExpertActivation, Ops, Routing
from tune.kernels.reference import ReferenceBackend

# torch's allocator, the CUDA runtime, cuBLAS and Triton each say it in their own way.
_NO_MEMORY = re.compile("out of memory|ALLOC_FAILED")


@dataclass(frozen=True)
class Advice:
    """What to change when the memory runs out."""

    config: EngineConfig
    others = "Stop what else runs on this GPU, or choose another with device.ids."
    cache = "Lower cache.memory."

    @property
    def weights(self) -> str:
        if self.config.model.quantization == "none":
            return "Use model.quantization=int8 or int4, or a smaller model."
        return "Use a smaller model."

    @property
    def step(self) -> str:
        limits = self.config.scheduler
        lower = (
            f"Lower scheduler.max_num_batched_tokens (now {limits.max_num_batched_tokens}) or scheduler.max_num_seqs "
            f"(now {limits.max_num_seqs})"
        )
        return f"{lower}." if self.config.device.enforce_eager else f"{lower}, or set device.enforce_eager=true."


@contextmanager
def explained(doing: str, advice: str) -> Iterator[None]:
    """Turns a lack of GPU memory, or of a C compiler, into an error that says what to do."""
    try:
        yield
    except (RuntimeError, CalledProcessError) as error:  # Triton builds its launchers with a C compiler
        if _NO_MEMORY.search(str(error)):
            raise NotEnoughMemory(f"the GPU ran out of memory while {doing}. {advice}") from error
        if isinstance(error, CalledProcessError) or "C compiler" in str(error):
            raise EngineError("Triton needs a C compiler and Python's headers: install gcc and python3-dev") from error
        raise


def check_kernels(ops: Ops, model: ModelSpec, config: EngineConfig) -> None:
    """Compares the Triton kernels with the reference backend, at this model's sizes and in its formats."""
    if isinstance(ops, ReferenceBackend):
        return
    of_model, *of_other_heads = _sizes(model, config)
    results = [selfcheck.errors(ops, of_model)]
    results += [selfcheck.attention_errors(ops, sizes) for sizes in of_other_heads]
    parts = dict.fromkeys(part for layer in model.layers for part in _parts_of(layer))
    results += [selfcheck.part_errors(ops, of_model, part) for part in parts]
    wrong = [name for errors in results for name, error in errors.items() if error > selfcheck.TOLERANCE]
    for format in sorted(Footprint(config=config, spec=model).formats, key=lambda format: format.name):
        errors = selfcheck.format_errors(ops, of_model, format)
        wrong += [f"{format.name} {name}" for name, error in errors.items() if error > selfcheck.tolerance_of(format)]
    if wrong:
        raise EngineError(
            f"the Triton kernels failed their self-check ({', '.join(wrong)}). Run with device.type=cuda "
            "device.backend=reference, and report this with your GPU and the versions of torch and Triton."
        )


def _sizes(model: ModelSpec, config: EngineConfig) -> list[selfcheck.Sizes]:
    """Returns the model's sizes once for each shape of attention that it has, and at least once."""
    without_attention = selfcheck.Sizes(
        width=model.hidden_size,
        heads=0,
        kv_heads=0,
        head_size=0,
        block_size=config.cache.block_size,
        vocab_size=model.vocab_size,
        beyond_llama=bool(config.lora.slots) or not all(map(_needs_only_a_llamas_kernels, model.layers)),
        has_experts=any(layer.moe for layer in model.layers),
        cache_quantization=None if config.cache.dtype == "auto" else config.cache.dtype,
    )
    with_attention = [
        replace(without_attention, heads=each.heads, kv_heads=each.kv_heads, head_size=each.head_size)
        for layer in model.layers
        if (each := layer.attention)
    ]
    return list(dict.fromkeys(with_attention)) or [without_attention]


def _needs_only_a_llamas_kernels(layer: LayerSpec) -> bool:
    attention = layer.attention
    mlp = layer.feed_forward
    has_silu_mlp = isinstance(mlp, MlpSpec) and mlp.activation == "silu" and mlp.gated
    has_more_parts = bool(layer.parallel_moe or layer.per_layer_input)
    if not attention or not has_silu_mlp or has_more_parts or layer.norm.kind != "rms":
        return False
    rope = attention.rope
    if rope and (2 * len(rope.frequencies) != attention.head_size or rope.pair_step != 1):
        return False
    plain = AttentionSpec(heads=attention.heads, kv_heads=attention.kv_heads, head_size=attention.head_size)
    return replace(attention, rope=None, scale=None, qkv_bias=False, output_bias=False) == plain


def _parts_of(layer: LayerSpec) -> Iterator[Part]:
    mixer = layer.mixer
    if isinstance(mixer, LatentAttentionSpec):
        yield LatentAttentionPart(
            heads=mixer.heads, latent_size=mixer.latent_size, key_size=mixer.key_size, rotated_size=mixer.rotated_size
        )
    if isinstance(mixer, RecurrenceSpec):
        yield ConvolutionPart(shape=mixer.state.convolution)
    if isinstance(mixer, DeltaNetSpec):
        yield ScanPart(shape=mixer.scan, kind="delta rule")
    elif isinstance(mixer, Mamba2Spec):
        yield ScanPart(shape=mixer.scan, kind="Mamba-2")
    elif isinstance(mixer, Mamba1Spec):
        yield ScanPart(shape=mixer.scan, kind="Mamba-1")
    if layer.moe:
        yield _moe_part(layer.moe)


def _moe_part(moe: MoeSpec) -> MoePart:
    router = moe.router
    routing = Routing(
        choices=router.experts_per_token,
        normalises=router.normalises,
        scoring=router.scoring,
        groups=router.groups,
        chosen_groups=router.chosen_groups,
    )
    activation = ExpertActivation(
        kind=moe.expert.activation, gated=moe.expert.gated, limit=moe.swiglu_limit, sharpness=moe.swiglu_sharpness
    )
    return MoePart(experts=moe.experts, routing=routing, activation=activation)
