"""Compares a loaded model with transformers' own eager forward pass, which catches what a trace cannot see."""

import torch
from torch import Tensor

from tune.engine.errors import ConfigError
from tune.engine.models.fallback.model import FallbackModel
from tune.engine.models.layers.interface import LayerInputs
from tune.engine.models.tracing.modules import ATTENTION
from tune.kernels.interface import CacheShape, Ops, TokenBatch

_LENGTH = 8  # of each of two requests
# Each step's tokens, as a request and a position. Few have the neighbour or the index that they would have alone.
_STEPS = (
    [(0, 0), (0, 1), (0, 2), (1, 0), (1, 1)],
    *([(1, position - 1), (0, position)] for position in range(3, _LENGTH)),
)
# For the error of a token's logits, as a share of their spread. 16 bits leave room only to notice gross faults.
_FLOAT32_TOLERANCE = 0.01
_HALF_TOLERANCE = 0.3


def compare_with_eager(model: FallbackModel, ops: Ops, block_size: int) -> None:
    """Refuses a model whose logits change when two requests run together, in chunks, on the paged cache."""
    generator = torch.Generator().manual_seed(0)
    prompts = torch.randint(model.spec.vocab_size, (2, _LENGTH), generator=generator).to(ops.device.place)
    name = model.spec.trace.architecture
    try:
        got = _paged_logits(model, ops, block_size, prompts)
        expected = _own_logits(model, prompts, "eager")
        # Eager attention holds its scores in the model's type, and Pythia's overflow float16.
        if not expected.isfinite().all() and model.modules._supports_sdpa:
            expected = _own_logits(model, prompts, "sdpa")
    except (RuntimeError, TypeError, IndexError, AttributeError) as error:
        if isinstance(error, torch.OutOfMemoryError):
            raise
        raise ConfigError(f"{name} cannot run through transformers: its first step failed: {error!s:.300}") from error
    if not expected.isfinite().all():
        raise ConfigError(f"the output of {name} is not finite; try a wider model.dtype, or another checkpoint")
    expected = torch.stack([expected[token] for step in _STEPS for token in step])
    # The median, since rounding may send a few tokens to other experts.
    difference = float(((got - expected).std(1) / expected.std(1).clamp(min=1e-12)).median())
    is_float32 = ops.dtype == torch.float32
    if not difference <= (_FLOAT32_TOLERANCE if is_float32 else _HALF_TOLERANCE):
        remedy = "" if is_float32 else "; if rounding is the cause, model.dtype=float32 helps"
        raise ConfigError(
            f"{name} cannot run through transformers: in a batch on the paged cache, its logits differ from "
            f"transformers' own by {difference:.0%} of their spread{remedy}"
        )


def _paged_logits(model: FallbackModel, ops: Ops, block_size: int, prompts: Tensor) -> Tensor:
    def integers(values: object) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=ops.device.place)

    blocks = -(-_LENGTH // block_size)  # of each request
    tables = integers([list(range(blocks)), list(range(blocks, 2 * blocks))])
    caches = [
        ops.cache(
            CacheShape(num_blocks=2 * blocks, block_size=block_size, kv_heads=call.kv_heads, head_size=call.head_size)
        )
        for call in model.spec.trace.calls
    ]
    states = []
    for step in _STEPS:
        rows, positions = map(integers, zip(*step, strict=True))
        batch = TokenBatch(positions=positions, table_rows=rows, block_tables=tables)
        token_ids = prompts[rows, positions]
        inputs = [LayerInputs(batch=batch, cache=cache, rope=None) for cache in caches]
        states.append(model.forward(model.embed(token_ids, batch), inputs, token_ids=token_ids)[0])
    return model.logits(torch.cat(states))


@torch.no_grad()
def _own_logits(model: FallbackModel, prompts: Tensor, attention: str) -> Tensor:
    """Returns [request, position, token]. The model is given nothing but the tokens, and finds their positions."""
    model.modules.set_attn_implementation(attention)
    try:
        with model.using_threads():
            return model.modules(input_ids=prompts, use_cache=False).logits.float()  # type: ignore[no-any-return]
    finally:
        model.modules.set_attn_implementation(ATTENTION)
