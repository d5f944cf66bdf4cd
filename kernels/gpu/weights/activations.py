"""Prepares activations for a packed matrix: puts them in its columns' order, sums its chunks, or rounds them to FP8."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tune.kernels.gpu.weights.layout import Layout, Packed
from tune.kernels.quantized.rounding import FP8_MAX

_FP8_MAX = tl.constexpr(float(FP8_MAX))
_COLUMNS = 1024
# An H100 sums FP8 products with too few bits for a whole row, so the sum of so many is added to a float32.
FP8_CHUNK_SIZE = 128


class Activations(NamedTuple):
    """The left side of x Wᵀ, as one argument of a kernel."""

    data: Tensor  # [rows, width], with a column for each code
    sums: Tensor | None = None  # float32 [rows, chunks], which the weight's offsets multiply
    scales: Tensor | None = None  # of FP8 values: float32 [rows, chunks], or [rows, 1] if the weight has no groups


@dataclass(frozen=True, kw_only=True)
class Routing:
    """Which matrix of a stack each assignment is for."""

    chosen: Tensor  # int32, an expert's id for each assignment
    first: int  # the id of the expert that `slots` begins with
    slots: Tensor


def fp8_chunk_size(layout: Layout) -> int:
    """Returns how many inputs an FP8 tensor core multiplies at a time."""
    return min(layout.group_size or FP8_CHUNK_SIZE, FP8_CHUNK_SIZE)


@triton.jit
def _prepare(
    x: tl.tensor,
    columns: tl.tensor,
    chosen: tl.tensor,
    slots: tl.tensor,
    values: tl.tensor,
    sums: tl.tensor,
    scales: tl.tensor,
    FIRST: tl.constexpr,
    EXPERTS: tl.constexpr,
    COPIES: tl.constexpr,  # of each row of x
    INPUTS: tl.constexpr,
    WIDTH: tl.constexpr,
    CHUNK: tl.constexpr,
    SOME_CHUNKS: tl.constexpr,
) -> None:
    CHUNKS: tl.constexpr = (WIDTH + CHUNK - 1) // CHUNK
    row = tl.program_id(0).to(tl.int64)
    chunk = tl.program_id(1) * SOME_CHUNKS + tl.arange(0, SOME_CHUNKS)
    column = chunk[:, None] * CHUNK + tl.arange(0, CHUNK)[None, :]
    inside = column < WIDTH
    if slots is not None:  # nothing reads the row of an assignment whose expert is elsewhere
        expert = tl.load(chosen + row) - FIRST
        columns += tl.maximum(tl.load(slots + expert, (expert >= 0) & (expert < EXPERTS), 0), 0) * WIDTH
    if columns is not None:
        source = tl.load(columns + column, inside, -1)
        tile = tl.load(x + row // COPIES * INPUTS + source, source >= 0, 0.0).to(tl.float32)
    else:
        tile = tl.load(x + row * INPUTS + column, inside, 0.0).to(tl.float32)
    if sums is not None:
        tl.store(sums + row * CHUNKS + chunk, tl.sum(tile, 1), chunk < CHUNKS)
    if scales is not None:
        scale = tl.maximum(tl.max(tl.abs(tile), 1), 1e-30) / _FP8_MAX
        tl.store(scales + row * CHUNKS + chunk, scale, chunk < CHUNKS)
        tile /= scale[:, None]
    if values is not None:
        tl.store(values + row * WIDTH + column, tile, inside)


def prepare(x: Tensor, weight: Packed, has_fp8: bool, routing: Routing | None = None) -> Activations:
    """Returns x as the product with `weight` takes it. With `has_fp8`, FP8 weights get FP8 activations.

    Experts that have columns each have their own, so for those the result has a row for each assignment.
    """
    layout = weight.layout
    to_fp8 = has_fp8 and layout.kind == "fp8"
    has_offsets = weight.planes.offsets is not None
    is_reordered = weight.columns is not None
    if not (to_fp8 or has_offsets or is_reordered):
        return Activations(x)

    routing = routing if is_reordered else None
    rows = routing.chosen.numel() if routing else len(x)
    chunk_size = layout.chunk_size
    if to_fp8:
        chunk_size = fp8_chunk_size(layout) if layout.group_size else triton.next_power_of_2(layout.width)
    chunks = triton.cdiv(layout.width, chunk_size)
    values = None
    if to_fp8 or is_reordered:
        values = x.new_empty((rows, layout.width), dtype=torch.float8_e4m3fn if to_fp8 else x.dtype)
    sums = x.new_empty((rows, chunks), dtype=torch.float32) if has_offsets else None
    scales = x.new_empty((rows, chunks), dtype=torch.float32) if to_fp8 else None
    some_chunks = max(_COLUMNS // chunk_size, 1)
    _prepare[rows, triton.cdiv(chunks, some_chunks)](
        x,
        weight.columns,
        routing.chosen if routing else None,
        routing.slots if routing else None,
        values,
        sums,
        scales,
        FIRST=routing.first if routing else 0,
        EXPERTS=len(routing.slots) if routing else 0,
        COPIES=rows // len(x),
        INPUTS=x.shape[1],
        WIDTH=layout.width,
        CHUNK=chunk_size,
        SOME_CHUNKS=some_chunks,
        num_warps=min(max(chunk_size // 512, 4), 16),
    )
    return Activations(x if values is None else values, sums, scales)
