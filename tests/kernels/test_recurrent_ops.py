"""The convolution and the scans: the reference against plain formulas, and each native level against the reference."""

import math
import random
from dataclasses import dataclass, replace

import pytest
import torch
from torch.nn import functional

from support.marks import slow_except
from support.ops import assert_close
from tune.kernels.cpu import _native
from tune.kernels.cpu.backend import NativeBackend
from tune.kernels.interface import Convolution, NoKernel, PagedState, Scan, ScanInputs, TokenBatch
from tune.kernels.reference import ReferenceBackend
from tune.kernels.state_layout import ConvolutionShape, ScanShape

REFERENCE = ReferenceBackend(torch.float32)
LEVELS = _native.runnable_levels()
MAX_PENDING = 3


@dataclass(frozen=True)
class ConvolutionLayer:
    """A convolution, whose inputs are a view of wider rows."""

    convolution: Convolution

    @classmethod
    def random(cls, channels, taps, is_plain=False):
        bias = None if is_plain else torch.randn(channels)
        return cls(Convolution(weights=torch.randn(taps, channels), bias=bias, has_silu=not is_plain))

    def inputs(self, tokens):
        return torch.randn(tokens, self.convolution.weights.shape[1] + 3)

    def state_floats(self):
        taps, channels = self.convolution.weights.shape
        return ConvolutionShape(channels=channels, taps=taps).state_floats(MAX_PENDING)

    def __call__(self, ops, x, state, batch):
        return ops.convolve(x[:, 3:], self.convolution, state, batch)


@dataclass(frozen=True)
class ScanLayer:
    """A scan, whose inputs lie side by side in one row."""

    scan: Scan
    is_delta: bool

    @classmethod
    def random(cls, heads, head_size, groups, key_size, is_delta=False, has_row_rates=False):
        scan = Scan(
            shape=ScanShape(heads=heads, head_size=head_size, groups=groups, key_size=key_size),
            rates=-torch.rand(key_size if has_row_rates else 1, heads) / 3,
            step_biases=torch.randn(heads),
        )
        return cls(scan if is_delta else replace(scan, skips=torch.randn(heads), step_limits=(0.1, 2.0)), is_delta)

    def widths(self):
        shape = self.scan.shape
        return [shape.key_width, shape.key_width, shape.value_width, shape.heads, shape.heads]

    def inputs(self, tokens):
        x = torch.randn(tokens, sum(self.widths()))
        x[:, : 2 * self.scan.shape.key_width] /= math.sqrt(self.scan.shape.key_size)  # or the delta rule would diverge
        return x

    def state_floats(self):
        return self.scan.shape.state_floats(MAX_PENDING)

    def __call__(self, ops, x, state, batch):
        queries, keys, values, steps, strengths = x.split(self.widths(), 1)
        inputs = ScanInputs(queries=queries, keys=keys, values=values, steps=steps)
        return ops.scan(replace(inputs, strengths=strengths) if self.is_delta else inputs, self.scan, state, batch)


LAYERS = {
    "convolution": lambda: ConvolutionLayer.random(channels=1061, taps=4),
    "plain convolution": lambda: ConvolutionLayer.random(channels=16, taps=3, is_plain=True),
    "delta rule": lambda: ScanLayer.random(heads=4, head_size=32, groups=2, key_size=16, is_delta=True),
    "ragged delta rule": lambda: ScanLayer.random(heads=3, head_size=8, groups=3, key_size=7, is_delta=True),
    "mamba-2": lambda: ScanLayer.random(heads=6, head_size=20, groups=2, key_size=8),
    "mamba-1": lambda: ScanLayer.random(heads=36, head_size=1, groups=1, key_size=16, has_row_rates=True),
}


@pytest.fixture(params=LAYERS)
def layer(request):
    torch.manual_seed(0)
    return LAYERS[request.param]()


@pytest.fixture(params=slow_except(LEVELS, LEVELS[:1]))
def level(request):
    return request.param


def paged_state(layer, requests, page_size):
    """Returns a state of NaN, in shuffled pages that lie apart, and its block tables."""
    entries = 2 + math.ceil((48 + layer.state_floats()) / page_size)
    memory = torch.full((requests * entries, page_size + 16), math.nan)
    state = PagedState(pages=memory[:, 16:], first_entry=2, offset=48, max_pending=MAX_PENDING)
    return state, torch.randperm(len(memory)).view(requests, entries).int()


def run_whole(ops, layer, texts):
    """Runs all requests in one step."""
    state, tables = paged_state(layer, len(texts), 1024)
    lengths = torch.tensor([len(text) for text in texts])
    positions = torch.cat([torch.arange(len(text)) for text in texts]).int()
    settled = torch.stack([lengths * 0, lengths], 1).int()
    batch = TokenBatch(positions, torch.repeat_interleave(lengths).int(), tables, settled=settled)
    return layer(ops, torch.cat(texts), state, batch)


def run_in_steps(ops, layer, texts, page_size, captures=False):
    """Runs requests in random chunks, which end with pending tokens. Some of those are wrong drafts, and get voided."""
    choose = random.Random(page_size)
    state, tables = paged_state(layer, len(texts), page_size)
    x = torch.zeros(45 * len(texts), texts[0].shape[1])
    positions, table_rows = torch.zeros(2, len(x), dtype=torch.int32)
    settled = torch.zeros(len(texts), 2, dtype=torch.int32)

    def step(rows):
        return layer(ops, x[:rows], state, TokenBatch(positions[:rows], table_rows[:rows], tables, settled=settled))

    if captures:
        step = ops.capture(step, len(x))
    outputs = [text[:0, :0] for text in texts]
    while live := [row for row, text in enumerate(texts) if len(outputs[row]) < len(text)]:
        kept = {}
        rows = 0
        for row in choose.sample(live, choose.randint(1, len(live))):
            start = len(outputs[row])
            real = texts[row][start : start + choose.choice([1, 1, 1, 2, 5, 37])]
            drafts = layer.inputs(choose.randint(0, MAX_PENDING))
            count = len(real) + len(drafts)
            x[rows : rows + count] = torch.cat([real, drafts])
            positions[rows : rows + count] = torch.arange(start, start + count)
            table_rows[rows : rows + count] = row
            settled[row, 0] = settled[row, 1]
            settled[row, 1] = choose.randint(max(int(settled[row, 0]), start + count - MAX_PENDING), start + len(real))
            kept[row] = slice(rows, rows + len(real))
            rows += count
        out = step(rows)
        for row, own in kept.items():
            outputs[row] = torch.cat([outputs[row].view(-1, out.shape[1]), out[own]])
    return torch.cat(outputs)


def test_the_reference_convolves_as_conv1d():
    layer = ConvolutionLayer.random(channels=5, taps=4)
    x, weights = layer.inputs(30), layer.convolution.weights
    expected = functional.conv1d(x[:, 3:].T, weights.T[:, None], layer.convolution.bias, padding=3, groups=5)
    assert_close(run_in_steps(REFERENCE, layer, [x], 16), functional.silu(expected.T[:30]), 1e-6)


@pytest.mark.parametrize("has_row_rates", [False, True])
def test_the_references_mamba_scan_is_a_sum_over_earlier_tokens(has_row_rates):
    layer = ScanLayer.random(heads=4, head_size=3, groups=2, key_size=5, has_row_rates=has_row_rates)
    scan, x = layer.scan, layer.inputs(30)
    queries, keys, values, steps, _ = x.split(layer.widths(), 1)
    queries, keys = (each.view(30, 2, 5).repeat_interleave(2, 1) for each in (queries, keys))
    values = values.view(30, 4, 3)
    steps = functional.softplus(steps + scan.step_biases).clamp(0.1, 2)
    elapsed = steps.cumsum(0)[:, None] - steps.cumsum(0)  # [token, earlier token, head]
    decays = (elapsed[..., None] * scan.rates.T).exp().expand(-1, -1, -1, 5) * torch.ones(30, 30).tril()[
        ..., None, None
    ]
    expected = torch.einsum("thk,tshk,shk,sh,shv->thv", queries, decays, keys, steps, values)
    assert_close(run_in_steps(REFERENCE, layer, [x], 16), (expected + scan.skips[:, None] * values).flatten(1), 1e-5)


@pytest.mark.slow
def test_the_references_delta_rule_is_that_of_transformers():
    from transformers.models.qwen3_next.modeling_qwen3_next import torch_recurrent_gated_delta_rule

    layer = ScanLayer.random(heads=4, head_size=3, groups=2, key_size=5, is_delta=True)
    scan, x = layer.scan, layer.inputs(30)
    queries, keys, values, steps, strengths = x[None].split(layer.widths(), 2)
    queries, keys = (each.view(1, 30, 2, 5).repeat_interleave(2, 2) for each in (queries, keys))
    expected, _ = torch_recurrent_gated_delta_rule(
        queries * math.sqrt(5),  # it divides by this
        keys,
        values.view(1, 30, 4, 3),
        g=scan.rates * functional.softplus(steps + scan.step_biases),
        beta=strengths.sigmoid(),
        initial_state=None,
        output_final_state=False,
    )
    assert_close(run_in_steps(REFERENCE, layer, [x], 16), expected[0].flatten(1), 1e-5)


def test_a_native_level_matches_the_reference(level, layer):
    texts = [layer.inputs(length) for length in (1, 40, 2)]
    got, expected = (run_whole(ops, layer, texts) for ops in (NativeBackend(torch.float32, level, 2), REFERENCE))
    assert_close(got, expected, 1e-5)


def test_chunks_threads_pages_replays_and_voided_tokens_change_no_bit(level, layer):
    texts = [layer.inputs(length) for length in (90, 3, 50)]
    whole = run_whole(NativeBackend(torch.float32, level, 1), layer, texts)
    assert torch.equal(run_in_steps(NativeBackend(torch.float32, level, 1), layer, texts, 48), whole)
    assert torch.equal(run_in_steps(NativeBackend(torch.float32, level, 3), layer, texts, 1024, captures=True), whole)


@pytest.mark.slow
@pytest.mark.parametrize(
    "sizes",
    [(48, 128, 16, 128, True), (64, 80, 8, 128), (64, 64, 1, 128), (8192, 1, 1, 16, False, True)],
    ids=["Qwen3.5", "Nemotron-H", "Granite 4", "Jamba"],
)
def test_scans_of_real_sizes(level, sizes):
    layer, ops = ScanLayer.random(*sizes), NativeBackend(torch.float32, level, 2)
    texts = [layer.inputs(12)]
    whole = run_whole(ops, layer, texts)
    assert_close(whole, run_whole(REFERENCE, layer, texts), 1e-5)
    assert torch.equal(run_in_steps(ops, layer, texts, 16384), whole)


def test_padding_gives_zeros_and_a_request_writes_only_its_own_floats(level, layer):
    state, tables = paged_state(layer, 3, 64)
    rows, positions = torch.tensor([[1, 1, 1, 1, 2, 2], [0, 1, 2, 3, 0, 0]]).int()
    batch = TokenBatch(positions, rows, tables, padding_row=2, settled=torch.tensor([[0, 1]] * 3).int())
    out = layer(NativeBackend(torch.float32, level, 2), layer.inputs(6), state, batch)
    assert out[:4].all() and not out[4:].any()
    own = state.pages[tables[1, state.first_entry :]].flatten()[state.offset :][: layer.state_floats()]
    assert state.pages._base.isfinite().sum() == own.isfinite().sum() > 0


@pytest.mark.parametrize("name", ["delta rule", "mamba-2", "mamba-1"])
def test_a_nan_in_any_input_of_a_scan_reaches_its_result(level, name):
    layer, ops = LAYERS[name](), NativeBackend(torch.float32, level, 1)
    for part in range(5 if layer.is_delta else 4):
        x = layer.inputs(3)
        x.split(layer.widths(), 1)[part][1, 0] = math.nan
        got = run_whole(ops, layer, [x])
        assert got[1].isnan().any() and torch.equal(got.isnan(), run_whole(REFERENCE, layer, [x]).isnan())


def test_tiny_and_huge_step_sizes_keep_their_precision(level):
    """With a key, a query and values of one, a first token's results are its step sizes."""
    biases = torch.linspace(-20, 100, 481)
    shape = ScanShape(heads=481, head_size=1, groups=1, key_size=1)
    layer = ScanLayer(Scan(shape=shape, rates=-torch.ones(1, 481), step_biases=biases), is_delta=False)
    x = torch.cat([torch.ones(1, 2 + 481), torch.zeros(1, 2 * 481)], 1)
    got = run_whole(NativeBackend(torch.float32, level, 1), layer, [x])
    torch.testing.assert_close(got[0].double(), functional.softplus(biases.double()), rtol=2e-6, atol=0)


@pytest.mark.parametrize(
    "layer",
    [
        ConvolutionLayer.random(channels=4, taps=17),
        ScanLayer.random(heads=1, head_size=4, groups=1, key_size=257),
        ScanLayer.random(heads=1, head_size=4, groups=1, key_size=4, is_delta=True, has_row_rates=True),
    ],
    ids=["taps", "key size", "delta rule with row rates"],
)
def test_a_shape_without_a_kernel_is_refused(layer):
    with pytest.raises(NoKernel):
        run_whole(NativeBackend(torch.float32, "portable", 1), layer, [layer.inputs(1)])
