"""One tile of x Wᵀ, for a weight of any layout. The dense matmul and the experts' matmul differ only in their rows.

No weight is rounded: the matrix units multiply exact levels, and scales and offsets apply to the float32 sums.
"""

import triton
import triton.language as tl

from tune.kernels.gpu.weights.dequantize import load_factors, load_levels, load_unpacked


@triton.jit
def product(
    x: tl.tuple,
    row: tl.tensor,
    is_row: tl.tensor,
    planes: tl.tuple,
    output: tl.tensor,
    is_output: tl.tensor,
    LAYOUT: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    """Returns float32 [row, output], given Activations and Planes, each with a vector of int64 indices and its mask."""
    if TILE.chunk_size == 0:
        acc = _by_whole_rows(
            x, row[:, None], is_row[:, None], planes, output[None, :], is_output[None, :], LAYOUT, TILE
        )
    else:
        acc = _by_chunks(x, row[None, :], is_row[None, :], planes, output[:, None], is_output[:, None], LAYOUT, TILE)
    if x.scales is not None and LAYOUT.group_size == 0:
        acc *= tl.load(x.scales + row, is_row, 0.0)[:, None]
    if planes.row_scales is not None:
        acc *= tl.load(planes.row_scales + output, is_output, 0.0)[None, :]
    return acc


@triton.jit
def _by_whole_rows(
    x: tl.tuple,
    row: tl.tensor,
    is_row: tl.tensor,
    planes: tl.tuple,
    output: tl.tensor,
    is_output: tl.tensor,
    LAYOUT: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    # The weights must be the right operand. Widened on the left, they stay in registers, which Triton then
    # overwrites while Hopper's matrix instruction may still be reading them.
    acc = tl.full((TILE.rows, TILE.outputs), 0.0, tl.float32)
    for start in range(0, LAYOUT.width, TILE.inputs):
        column = start + tl.arange(0, TILE.inputs)
        values = tl.load(x.data + row * LAYOUT.width + column[None, :], is_row & (column < LAYOUT.width)[None, :], 0.0)
        weights = load_unpacked(planes, output, is_output, column[:, None], LAYOUT, values.dtype)
        acc = tl.dot(values, weights, acc, input_precision="ieee")
    return acc


@triton.jit
def _by_chunks(
    x: tl.tuple,
    row: tl.tensor,
    is_row: tl.tensor,
    planes: tl.tuple,
    output: tl.tensor,
    is_output: tl.tensor,
    LAYOUT: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    # Here the weights are the left operand. So they go from unpacking to the matrix units in registers, and a single
    # row is padded to only 8. That is safe because each chunk's sum is awaited before the next is unpacked.
    STEP: tl.constexpr = TILE.inputs
    CHUNK: tl.constexpr = TILE.chunk_size
    CHUNKS: tl.constexpr = (LAYOUT.width + CHUNK - 1) // CHUNK
    if TILE.splits == 1:
        split = 0
        acc = tl.full((TILE.outputs, TILE.rows), 0.0, tl.float32)
    else:  # a dimension in front of all else, which Triton spreads over the warps
        split = tl.arange(0, TILE.splits)[:, None, None]
        acc = tl.full((TILE.splits, TILE.outputs, TILE.rows), 0.0, tl.float32)

    # Only with stages of its own does a loop prefetch the loads that feed no dot.
    for step in tl.range(0, LAYOUT.width, STEP, num_stages=TILE.stages):
        for within in tl.static_range(0, STEP, TILE.splits * CHUNK):
            start = step + within + split * CHUNK
            column = start + tl.arange(0, CHUNK)[:, None]
            values = tl.load(x.data + row * LAYOUT.width + column, is_row & (column < LAYOUT.width), 0.0)
            levels = load_levels(planes, output, is_output, start, LAYOUT, CHUNK, values.dtype)
            sums = tl.dot(levels, values, input_precision="ieee")

            chunk_of_x = row * CHUNKS + start // CHUNK
            is_chunk_of_x = is_row & (start < LAYOUT.width)
            if planes.scales is not None:
                if x.scales is not None:
                    sums *= tl.load(x.scales + chunk_of_x, is_chunk_of_x, 0.0)
                sums *= load_factors(planes.scales, planes.block_scales, output, is_output, start, LAYOUT)
            acc += sums
            if planes.offsets is not None:
                offsets = load_factors(planes.offsets, planes.block_offsets, output, is_output, start, LAYOUT)
                acc += offsets * tl.load(x.sums + chunk_of_x, is_chunk_of_x, 0.0)
    if TILE.splits != 1:
        acc = tl.sum(acc, 0)
    return tl.trans(acc)
