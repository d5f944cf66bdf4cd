"""The kernels that work on each head of a view, [tokens, heads, size]: norms, ropes, gates and products.

They are specialised neither on a view's address nor on its stride between tokens. torch gives a dimension of length 1
any stride, so a step of one token would otherwise get other machine code, and perhaps other bits.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tune.kernels.gpu.tokenwise.rowwise import apply_activation
from tune.kernels.gpu.weights.packing import Run
from tune.kernels.interface import Activation, NoKernel, RopePairs, TokenBatch

_VALUES_PER_PROGRAM = 1024


def head_stride(x: Tensor) -> int:
    """Returns a view's stride between heads, which is the same for any number of tokens."""
    return x.stride(1) if x.shape[1] > 1 else 0


def _heads_per_program(columns: int) -> int:
    return max(_VALUES_PER_PROGRAM // columns, 1)


@triton.jit
def _own_heads(tokens: int, HEADS: tl.constexpr, ROWS: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Numbers all tokens' heads end to end. Returns a column of this program's tokens, of its heads, and their mask."""
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    return (row // HEADS).to(tl.int64), row % HEADS, row < tokens * HEADS


@triton.jit(do_not_specialize=["x", "stride", "tokens"])
def _normalise(
    x: tl.tensor,
    stride: int,
    gains: tl.tensor,
    tokens: int,
    eps: float,
    HEAD_STRIDE: tl.constexpr,
    GAIN_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    token, head, is_head = _own_heads(tokens, HEADS, ROWS)
    column = tl.arange(0, COLUMNS)[None, :]
    inside = is_head & (column < SIZE)
    x += token * stride + head * HEAD_STRIDE + column
    values = tl.load(x, inside, 0.0).to(tl.float32)
    scale = tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / SIZE + eps)
    tl.store(x, values * scale * tl.load(gains + head * GAIN_STRIDE + column, inside, 0.0), inside)


def normalise(x: Tensor, gains: Tensor, eps: float) -> None:
    tokens, heads, size = x.shape
    columns = triton.next_power_of_2(size)
    rows = _heads_per_program(columns)
    _normalise[(triton.cdiv(tokens * heads, rows),)](
        x,
        x.stride(0),
        gains,
        tokens,
        eps,
        HEAD_STRIDE=head_stride(x),
        GAIN_STRIDE=head_stride(gains.expand(1, heads, size)),
        HEADS=heads,
        SIZE=size,
        ROWS=rows,
        COLUMNS=columns,
        num_warps=min(max(columns // 512, 4), 16),
    )


@triton.jit(do_not_specialize=["x", "stride", "tokens"])
def _rotate(
    x: tl.tensor,
    stride: int,
    rope: tl.tensor,
    rope_rows: tl.tensor,
    tokens: int,
    HEAD_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    PAIRS: tl.constexpr,
    STEP: tl.constexpr,
    DISTANCE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    token, head, is_head = _own_heads(tokens, HEADS, ROWS)
    pair = tl.arange(0, COLUMNS)[None, :]
    inside = is_head & (pair < PAIRS)
    angles = rope + tl.load(rope_rows + token, is_head, 0).to(tl.int64) * (2 * PAIRS) + pair
    cos = tl.load(angles, inside, 0.0)
    sin = tl.load(angles + PAIRS, inside, 0.0)
    x += token * stride + head * HEAD_STRIDE + pair * STEP
    low = tl.load(x, inside, 0.0).to(tl.float32)
    high = tl.load(x + DISTANCE, inside, 0.0).to(tl.float32)
    tl.store(x, low * cos - high * sin, inside)
    tl.store(x + DISTANCE, high * cos + low * sin, inside)


def rotate(x: Tensor, rope: Tensor, pairs: RopePairs, batch: TokenBatch) -> None:
    tokens, heads, _ = x.shape
    count = rope.shape[1] // 2
    columns = triton.next_power_of_2(count)
    rows = _heads_per_program(columns)
    _rotate[(triton.cdiv(tokens * heads, rows),)](
        x,
        x.stride(0),
        rope,
        batch.positions if batch.rope_rows is None else batch.rope_rows,
        tokens,
        HEAD_STRIDE=head_stride(x),
        HEADS=heads,
        PAIRS=count,
        STEP=pairs.step,
        DISTANCE=pairs.distance,
        ROWS=rows,
        COLUMNS=columns,
    )


@triton.jit(do_not_specialize=["x", "stride", "gates", "gate_stride", "tokens"])
def _gate(
    x: tl.tensor,
    stride: int,
    gates: tl.tensor,
    gate_stride: int,
    tokens: int,
    KIND: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    GATE_HEAD_STRIDE: tl.constexpr,
    GATE_COLUMN_STRIDE: tl.constexpr,  # 0 if a head has one gate
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    token, head, is_head = _own_heads(tokens, HEADS, ROWS)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside = is_head & (column < SIZE)
    gates += token * gate_stride + head * GATE_HEAD_STRIDE + column * GATE_COLUMN_STRIDE
    factors = apply_activation(tl.load(gates, inside, 0.0).to(tl.float32), KIND)
    x += token * stride + head * HEAD_STRIDE + column
    tl.store(x, tl.load(x, inside, 0.0).to(tl.float32) * factors, inside)


def gate(x: Tensor, gates: Tensor, kind: Activation) -> None:
    """A view of two dimensions counts as one head."""
    gates = gates.expand_as(x)
    if x.dim() == 2:
        x = x[:, None]
        gates = gates[:, None]
    tokens, heads, size = x.shape
    columns = min(triton.next_power_of_2(size), _VALUES_PER_PROGRAM)
    rows = _heads_per_program(columns)
    _gate[triton.cdiv(tokens * heads, rows), triton.cdiv(size, columns)](
        x,
        x.stride(0),
        gates,
        gates.stride(0),
        tokens,
        KIND=kind,
        HEAD_STRIDE=head_stride(x),
        GATE_HEAD_STRIDE=head_stride(gates),
        GATE_COLUMN_STRIDE=gates.stride(2) if size > 1 else 0,
        HEADS=heads,
        SIZE=size,
        ROWS=rows,
        COLUMNS=columns,
    )


@triton.jit(do_not_specialize=["x", "stride", "tokens"])
def _multiply_heads(
    x: tl.tensor,
    stride: int,
    weights: tl.tensor,  # [head, stored output, input]
    out: tl.tensor,
    tokens: int,
    HEAD_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    LAYOUT: tl.constexpr,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    output = tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS)[None, :]
    head = tl.program_id(2)
    x += token * stride + head * HEAD_STRIDE
    weights += (head * LAYOUT.stored_outputs + output) * LAYOUT.width
    is_token = token < tokens
    is_output = output < LAYOUT.outputs
    acc = tl.zeros((ROWS, OUTPUTS), tl.float32)
    for start in range(0, LAYOUT.width, INPUTS):
        column = start + tl.arange(0, INPUTS)
        is_column = column < LAYOUT.width
        left = tl.load(x + column[None, :], is_token & is_column[None, :], 0.0)
        right = tl.load(weights + column[:, None], is_output & is_column[:, None], 0.0)
        acc = tl.dot(left, right, acc, input_precision="ieee")
    tl.store(out + (token * HEADS + head) * LAYOUT.outputs + output, acc, is_token & is_output)


def linear_by_head(x: Tensor, runs: list[Run]) -> Tensor:
    """One tile serves any number of tokens, so a token's result does not depend on its batch."""
    weight = runs[0].weight
    if len(runs) > 1 or weight.layout.kind != "float":
        raise NoKernel("the matrices of heads must be floats, and these are quantized")
    tokens, heads, _ = x.shape
    rows = 32
    outputs = 64 if x.dtype == torch.float32 else 128
    out = x.new_empty((tokens, heads * weight.layout.outputs))
    _multiply_heads[triton.cdiv(tokens, rows), triton.cdiv(weight.layout.outputs, outputs), heads](
        x,
        x.stride(0),
        weight.planes.codes,
        out,
        tokens,
        HEAD_STRIDE=head_stride(x),
        HEADS=heads,
        LAYOUT=weight.layout,
        ROWS=rows,
        OUTPUTS=outputs,
        INPUTS=outputs // 2,
    )
    return out
