"""Convolutions and scans against the reference, under the interpreter, in pages that start as NaN."""

import itertools
import math
from dataclasses import replace

import pytest
import torch

from support.marks import slow
from support.ops import assert_close
from tune.kernels.device import CPU
from tune.kernels.gpu.backend import TritonBackend
from tune.kernels.interface import Convolution, PagedState, Scan, ScanInputs, TokenBatch
from tune.kernels.reference import ReferenceBackend
from tune.kernels.state_layout import ConvolutionShape, ScanShape

REFERENCE = ReferenceBackend(torch.float32)
ROUNDING = {torch.float32: 1e-5, torch.bfloat16: 1e-2}
PAGE = 48
MAX_PENDING = 3
PADDING_ROW = 2
TOKENS = 12  # of each of the two requests
# A step has each request's row, first position, end, and how far its state is stored. Tokens that a later step runs
# again were rejected drafts. The steps cover: a state stored within the replay, not at all, and at the end.
STEPS = [
    [(1, 0, 7, 4), (0, 0, 1, 0)],
    [(0, 1, 3, 0), (1, 6, 8, 5)],
    [(1, 6, 12, 12)],
    [(0, 2, 9, 8)],
    [(0, 9, 12, 11)],
]
AT_ONCE = [[(0, 0, TOKENS, TOKENS)], [(1, 0, TOKENS, TOKENS)]]
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # numpy's, about lanes that are masked


def triton(dtype):
    return TritonBackend(dtype, CPU, 24)


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


def run(op, texts, floats, steps, first_block=0):
    """Runs `op` over steps that end with two tokens of padding. Returns each token's last result."""
    entries = -(-(32 + floats) // PAGE)
    pool = CPU.reserve((first_block + 2 * entries, PAGE + 32), torch.float32)
    pool[first_block:] = math.nan
    state = PagedState(pages=pool[:, 16 : 16 + PAGE], first_entry=1, offset=32, max_pending=MAX_PENDING)
    tables = torch.full((3, 1 + entries), 1 << 30, dtype=torch.int32)  # to follow one of these is to crash
    tables[:2, 1:] = first_block + torch.randperm(2 * entries).view(2, -1)
    settled = torch.zeros(3, 2, dtype=torch.int32)
    results = {}
    for index, step in enumerate(steps):
        tokens = [(row, position) for row, start, end, _ in step for position in range(start, end)]
        x = torch.stack([texts[token] for token in tokens] + [math.nan * texts[0, 0]] * 2)
        for later in itertools.chain(*steps[index + 1 :]):
            x[[at for at, (row, position) in enumerate(tokens) if row == later[0] and position >= later[1]]] += 1
        for row, _, _, store_at in step:
            settled[row] = ints([settled[row, 1], store_at])
        rows, positions = zip(*tokens, (PADDING_ROW, 0), (PADDING_ROW, 1), strict=True)
        out = op(x, state, TokenBatch(ints(positions), ints(rows), tables, padding_row=PADDING_ROW, settled=settled))
        assert not out[-2:].any()
        results |= dict(zip(tokens, out, strict=False))
    assert pool[first_block:, :16].isnan().all() and pool[first_block:, 16 + PAGE :].isnan().all()
    assert pool[tables[:2, 1], 16 : 16 + state.offset].isnan().all()
    return torch.stack([results[token] for token in sorted(results)])


def check(op_of, texts, floats, first_block=0):
    """The reference takes each request whole, so it replays nothing."""
    op = op_of(triton(texts.dtype))
    got = run(op, texts, floats, STEPS, first_block)
    assert_close(got, run(op_of(REFERENCE), texts.float(), floats, AT_ONCE), ROUNDING[texts.dtype])
    assert torch.equal(got, run(op, texts, floats, AT_ONCE))


@pytest.mark.parametrize(
    ("dtype", "channels", "taps", "is_plain", "first_block"),
    [
        (torch.float32, 37, 4, False, 0),
        (torch.bfloat16, 16, 3, True, (1 << 32) // (PAGE + 32)),
        slow(torch.bfloat16, 300, 2, False, 0),
    ],
    ids=str,
)
def test_a_convolution_gives_the_same_bits_in_any_steps(dtype, channels, taps, is_plain, first_block):
    bias = None if is_plain else torch.randn(channels)
    layer = Convolution(weights=torch.randn(taps, channels), bias=bias, has_silu=not is_plain)
    check(
        lambda ops: lambda x, state, batch: ops.convolve(x[:, 1:], layer, state, batch),
        torch.randn(2, TOKENS, 1 + channels).to(dtype),
        ConvolutionShape(channels=channels, taps=taps).state_floats(MAX_PENDING),
        first_block,
    )


def scan_of(kind, shape):
    rates = -torch.rand(shape.key_size if kind == "mamba 1" else 1, shape.heads)
    layer = Scan(shape=shape, rates=rates, step_biases=torch.randn(shape.heads))
    return layer if kind == "delta" else replace(layer, skips=torch.randn(shape.heads), step_limits=(0.3, 1.5))


@pytest.mark.parametrize(
    ("dtype", "kind", "heads", "head_size", "groups", "key_size", "first_block"),
    [
        (torch.float32, "delta", 6, 8, 3, 8, 0),
        (torch.bfloat16, "mamba 1", 37, 1, 1, 12, (1 << 32) // (PAGE + 32)),
        slow(torch.float32, "mamba 2", 3, 16, 1, 16, 0),
        slow(torch.float32, "mamba 1", 200, 1, 1, 16, 0),
        slow(torch.float32, "mamba 2", 2, 80, 2, 128, 0),
        slow(torch.float32, "delta", 3, 24, 3, 100, 0),
        slow(torch.bfloat16, "delta", 4, 32, 2, 128, 0),
    ],
    ids=str,
)
def test_a_scan_gives_the_same_bits_in_any_steps(dtype, kind, heads, head_size, groups, key_size, first_block):
    shape = ScanShape(heads=heads, head_size=head_size, groups=groups, key_size=key_size)
    layer = scan_of(kind, shape)
    widths = [shape.key_width, shape.key_width, shape.value_width, heads, heads]
    texts = torch.randn(2, TOKENS, sum(widths))
    texts[:, :, : 2 * shape.key_width] /= key_size**0.5

    def inputs_in(x):
        queries, keys, values, steps, strengths = x.split(widths, 1)
        strengths = strengths if kind == "delta" else None
        return ScanInputs(queries=queries, keys=keys, values=values, steps=steps, strengths=strengths)

    check(
        lambda ops: lambda x, state, batch: ops.scan(inputs_in(x), layer, state, batch),
        texts.to(dtype),
        shape.state_floats(MAX_PENDING),
        first_block,
    )


def test_a_step_size_keeps_its_digits_however_small_or_large():
    """With a key, a query and a value of 1, a first token's result is its step size."""
    steps = torch.linspace(-30, 100, 64)[None]
    shape = ScanShape(heads=64, head_size=1, groups=1, key_size=1)
    layer = Scan(shape=shape, rates=-torch.ones(1, 64), step_biases=torch.zeros(64))
    inputs = ScanInputs(queries=torch.ones(1, 1), keys=torch.ones(1, 1), values=torch.ones(1, 64), steps=steps)
    state = PagedState(pages=torch.empty(1, shape.state_floats(1)), first_entry=0)
    batch = TokenBatch(ints([0]), ints([0]), ints([[0]]), settled=ints([[0, 1]]))
    got = triton(torch.float32).scan(inputs, layer, state, batch)
    torch.testing.assert_close(got, torch.nn.functional.softplus(steps), rtol=1e-5, atol=0)
