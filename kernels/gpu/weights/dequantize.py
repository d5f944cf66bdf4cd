"""The loads that turn a tile of a packed matrix into levels, scales and offsets. Every kernel reads weights by these.

A level is a small integer or an FP8 number, so a 16-bit float holds it exactly. Scales and offsets come as float32.

`output` is an int64 index of stored outputs, and `start` is where a chunk begins in a row. They broadcast against each
other and end in a dimension of 1, along which the chunk's levels come to lie. What is outside the matrix is finite.

Triton loads words straight into the threads that multiply them only if the levels derive from loads and constants, by
elementwise operations and reshapes. One `arange` or `[:, None]` on the way sends every level through shared memory,
which doubles the work. So the amounts that codes and zero points are shifted by are loaded, from `planes.counting`.
"""

import triton
import triton.language as tl

from tune.kernels.gpu.weights.layout import PANEL_OUTPUTS
from tune.kernels.quantized.format import BLOCK_SIZE

_PANEL = tl.constexpr(PANEL_OUTPUTS)
_BLOCK_SIZE = tl.constexpr(BLOCK_SIZE)
_BOTH_HALVES = tl.constexpr(0x10001)


@triton.jit
def load_levels(
    planes: tl.tuple,
    output: tl.tensor,
    is_output: tl.tensor,
    start: tl.tensor,
    LAYOUT: tl.constexpr,
    CHUNK: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    """Returns the levels of chunks, less their zero points. Only packed codes need CHUNK to be their layout's."""
    inside = is_output & (start < LAYOUT.width)
    if LAYOUT.is_packed:
        levels = _packed_levels(planes, output, inside, start, LAYOUT, DTYPE)
    else:
        levels = load_unpacked(planes, output, is_output, start + tl.arange(0, CHUNK), LAYOUT, DTYPE)
        if planes.zero_points is not None or LAYOUT.zero_point != 0:
            levels -= _zero_points(planes, output, inside, start, LAYOUT).to(DTYPE)
    return levels


@triton.jit
def load_unpacked(
    planes: tl.tuple,
    output: tl.tensor,
    is_output: tl.tensor,
    column: tl.tensor,
    LAYOUT: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    """Returns floats or 8-bit codes, in a tile of any shape."""
    codes = planes.codes + output * LAYOUT.width + column
    inside = is_output & (column < LAYOUT.width)
    if tl.float8e4nv == DTYPE:
        levels = tl.load(codes.to(tl.pointer_type(DTYPE)), inside, 0.0)
    elif LAYOUT.kind == "fp8":
        levels = _widen_fp8(tl.load(codes, inside, 0), DTYPE)
    else:
        levels = tl.load(codes, inside, 0).to(DTYPE)
    return levels


@triton.jit
def load_factors(
    words: tl.tensor,
    block_words: tl.tensor,
    output: tl.tensor,
    is_output: tl.tensor,
    start: tl.tensor,
    LAYOUT: tl.constexpr,
) -> tl.tensor:
    """Returns the scales or the offsets of chunks, times those of their blocks."""
    inside = is_output & (start < LAYOUT.width)
    word, shift = _load_word(words, output, inside, start, LAYOUT.width, LAYOUT.group_size, LAYOUT.scale_bits)
    factors = _decode(word >> shift, LAYOUT.scale_type)
    if block_words is not None:
        word, shift = _load_word(block_words, output, inside, start, LAYOUT.width, _BLOCK_SIZE, 16)
        factors *= _decode(word >> shift, "float16")
    return factors


@triton.jit
def _packed_levels(
    planes: tl.tuple, output: tl.tensor, inside: tl.tensor, start: tl.tensor, LAYOUT: tl.constexpr, DTYPE: tl.constexpr
) -> tl.tensor:
    """Builds the bits of 16-bit floats, two in each operation. A GPU converts integers too slowly for its memory."""
    IS_BFLOAT: tl.constexpr = tl.bfloat16 == DTYPE
    HALF: tl.constexpr = tl.bfloat16 if IS_BFLOAT else tl.float16
    pairs = _load_pairs(planes.codes, planes.counting, output, inside, start, LAYOUT, 4)
    if LAYOUT.high_bits != 0:
        pairs |= _load_pairs(planes.high_bits, planes.counting, output, inside, start, LAYOUT, LAYOUT.high_bits) << 4

    if LAYOUT.kind == "integer":
        # A code in the mantissa of the power of two whose last bit is worth 1 is added to that power.
        POWER: tl.constexpr = 128 if IS_BFLOAT else 1024
        POWER_BITS: tl.constexpr = 0x4300 if IS_BFLOAT else 0x6400
        biased = _halves(pairs | (POWER_BITS * _BOTH_HALVES), inside).to(HALF, bitcast=True)
        levels = biased - (POWER + _zero_points(planes, output, inside, start, LAYOUT)).to(HALF)
    elif LAYOUT.kind == "fp4":
        # As in _widen_fp8. The factor also doubles them, as the format's levels are.
        magnitudes = (pairs & (7 * _BOTH_HALVES)) << (6 if IS_BFLOAT else 9)
        tiny = _halves(magnitudes | ((pairs & (8 * _BOTH_HALVES)) << 12), inside).to(HALF, bitcast=True)
        levels = tiny * tl.full((), 2.0**127 if IS_BFLOAT else 2.0**15, HALF)
    else:
        codes = _halves(pairs, inside)
        eight = tl.where(codes < 8, tl.full((), LAYOUT.low_levels, tl.int64), tl.full((), LAYOUT.high_levels, tl.int64))
        levels = (eight >> ((codes & 7) * 8).to(tl.int64)).to(tl.int8)
    return levels.to(DTYPE)


@triton.jit
def _load_pairs(
    words: tl.tensor,
    counting: tl.tensor,
    output: tl.tensor,
    inside: tl.tensor,
    start: tl.tensor,
    LAYOUT: tl.constexpr,
    BITS: tl.constexpr,
) -> tl.tensor:
    """Returns int32 [chunks of all outputs, pair], with BITS bits of a code in each half."""
    WORDS: tl.constexpr = LAYOUT.chunk_size * BITS // 32
    CHUNKS: tl.constexpr = (LAYOUT.width + LAYOUT.chunk_size - 1) // LAYOUT.chunk_size
    chunk = (output // _PANEL * CHUNKS + start // LAYOUT.chunk_size) * _PANEL + output % _PANEL
    # In three dimensions, Triton would order the words in shared memory so that their banks conflict.
    first = words + tl.reshape(chunk, (inside.numel, 1)) * WORDS
    loaded = tl.load(first + tl.arange(0, WORDS), tl.reshape(inside, (inside.numel, 1)), 0)
    shifts = tl.load(counting + tl.arange(0, 16 // BITS)[None, :, None] * BITS)
    # An instruction has room for one constant. With the mask in a register, one both masks and sets the exponent.
    mask = tl.load(counting + tl.full((1, 1, 1), (1 << BITS) - 1, tl.int32)) * _BOTH_HALVES
    pairs = (tl.reshape(loaded, (inside.numel, 1, WORDS)) >> shifts) & mask
    return tl.reshape(pairs, (inside.numel, LAYOUT.chunk_size // 2))


@triton.jit
def _halves(pairs: tl.tensor, like: tl.tensor) -> tl.tensor:
    """Splits pairs into int16, in the shape of `like` with a chunk as the last dimension."""
    halves = tl.join(pairs.to(tl.int16), (pairs >> 16).to(tl.int16))
    return tl.reshape(halves, (like + tl.arange(0, 2 * pairs.shape[1])).shape)


@triton.jit
def _zero_points(
    planes: tl.tuple, output: tl.tensor, inside: tl.tensor, start: tl.tensor, LAYOUT: tl.constexpr
) -> tl.tensor:
    zero_points = tl.full(inside.shape, LAYOUT.zero_point, tl.int32)
    if planes.zero_points is not None:
        word, shift = _load_word(planes.zero_points, output, inside, start, LAYOUT.width, LAYOUT.group_size, 8)
        zero_points += (word >> tl.load(planes.counting + tl.broadcast_to(shift, inside.shape))) & 0xFF
    return zero_points.to(tl.float32)


@triton.jit
def _load_word(
    words: tl.tensor,
    output: tl.tensor,
    inside: tl.tensor,
    start: tl.tensor,
    WIDTH: tl.constexpr,
    SPAN: tl.constexpr,
    BITS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Finds the value of BITS bits that SPAN codes share. Returns its word, and the place of its lowest bit."""
    IN_WORD: tl.constexpr = 32 // BITS
    WORDS: tl.constexpr = (WIDTH + SPAN * IN_WORD - 1) // (SPAN * IN_WORD)
    first = words + output // _PANEL * WORDS * _PANEL + output % _PANEL
    index = start // SPAN
    return tl.load(first + index // IN_WORD * _PANEL, inside, 0), index % IN_WORD * BITS


@triton.jit
def _decode(field: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    """Returns the number in the low bits of a word."""
    if TYPE == "float32":
        value = field.to(tl.float32, bitcast=True)
    elif TYPE == "float16":
        value = field.to(tl.int16).to(tl.float16, bitcast=True)
    elif TYPE == "bfloat16":
        value = (field << 16).to(tl.float32, bitcast=True)
    elif TYPE == "e8m0":  # its least value is a subnormal float32
        value = tl.maximum((field & 0xFF) << 23, 1 << 22).to(tl.float32, bitcast=True)
    elif TYPE == "e4m3":
        value = _widen_fp8(field.to(tl.int8), tl.float32)
    elif TYPE == "int8":
        value = field.to(tl.int8)
    else:
        value = field & 63
    return value.to(tl.float32)


@triton.jit
def _widen_fp8(codes: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Converts the int8 bits of e4m3 numbers exactly, on any GPU.

    The exponent and mantissa go to either side of the wider type's boundary between the two. That gives the number over
    a power of two, the difference of the two exponent biases, and holds for subnormal numbers too.
    """
    if tl.bfloat16 == DTYPE:
        tiny = ((codes.to(tl.int16) << 4) & (0x87F0 - 0x10000)).to(tl.bfloat16, bitcast=True)
        values = tiny * tl.full((), 2.0**120, tl.bfloat16)
    else:
        tiny = ((codes.to(tl.int16) << 7) & (0xBF80 - 0x10000)).to(tl.float16, bitcast=True)
        values = (tiny * tl.full((), 2.0**8, tl.float16)).to(DTYPE)
    return values
