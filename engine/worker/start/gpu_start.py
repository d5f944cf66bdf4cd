"""What can go wrong when an engine starts on a GPU, and what to tell the user."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from subprocess import CalledProcessError

from tune.engine.config.schema import EngineConfig
from tune.engine.errors import EngineError, NotEnoughMemory
from tune.engine.models.footprint import Footprint
from tune.engine.models.spec.layer import LayerSpec, MlpSpec, MoeSpec
from tune.engine.models.spec.model import ModelSpec
from tune.kernels.gpu import selfcheck
from tune.kernels.interface import Ops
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
    attention = model.layers[0].mixer
    sizes = selfcheck.Sizes(
        width=model.hidden_size,
        heads=attention.heads,
        kv_heads=attention.kv_heads,
        head_size=attention.head_size,
        block_size=config.cache.block_size,
        vocab_size=model.vocab_size,
        beyond_llama=bool(config.lora.slots) or not all(map(_needs_only_a_llamas_kernels, model.layers)),
        has_experts=any(isinstance(layer.feed_forward, MoeSpec) for layer in model.layers),
        cache_quantization=None if config.cache.dtype == "auto" else config.cache.dtype,
    )
    wrong = [name for name, error in selfcheck.errors(ops, sizes).items() if error > selfcheck.TOLERANCE]
    for format in sorted(Footprint(config=config, spec=model).formats, key=lambda format: format.name):
        errors = selfcheck.format_errors(ops, sizes, format)
        wrong += [f"{format.name} {name}" for name, error in errors.items() if error > selfcheck.tolerance_of(format)]
    if wrong:
        raise EngineError(
            f"the Triton kernels failed their self-check ({', '.join(wrong)}). Run with device.type=cuda "
            "device.backend=reference, and report this with your GPU and the versions of torch and Triton."
        )


def _needs_only_a_llamas_kernels(layer: LayerSpec) -> bool:
    has_silu_mlp = isinstance(layer.feed_forward, MlpSpec) and layer.feed_forward.activation == "silu"
    return has_silu_mlp and layer.norm.kind == "rms" and not layer.mixer.qk_norm and not layer.mixer.window
