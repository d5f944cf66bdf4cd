"""The self-check's cases for the parts that only some models have: latent attention, recurrences and experts."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal, Protocol

import torch
from torch import Tensor

from tune.kernels.interface import Convolution, ExpertActivation, Ops, PagedState, Routing, Scan, ScanInputs, TokenBatch
from tune.kernels.state_layout import ConvolutionShape, ScanShape

Random = Callable[..., Tensor]  # returns normal values of a shape, in the backend's dtype
Results = Iterator[tuple[str, Tensor]]  # each op's name and result

_BLOCK_SIZE = 16
_PAGE_FLOATS = 272  # so that rows of a state straddle pages
_MAX_PENDING = 3
_PADDING_ROW = 2
# In each step of a recurrence, the positions of two requests and of the padding, and `settled`. The second step voids
# the first request's last token, and replays the two before that.
_RECURRENT_STEPS = (
    ((range(6), range(1), range(2)), [[0, 3], [0, 0], [0, 0]]),
    ((range(5, 7), range(1, 4), range(1)), [[3, 6], [0, 4], [0, 0]]),
)
_HELD_EXPERTS = 3


class Part(Protocol):
    """The sizes and variant of a sublayer, which can run its ops on random inputs."""

    def run(self, ops: Ops, width: int, random: Random) -> Results: ...


@dataclass(frozen=True, kw_only=True)
class LatentAttentionPart:
    """Latent attention, with the products by head before it."""

    heads: int
    latent_size: int
    key_size: int  # of the part that is absorbed
    rotated_size: int

    def run(self, ops: Ops, width: int, random: Random) -> Results:
        """A decode with a context that is split, beside a short prompt."""
        tables = _tables(ops, rows=2, entries=19)
        cached_size = self.latent_size + self.rotated_size
        pages = _pages_of_nan(ops, tables.numel(), _BLOCK_SIZE * cached_size * ops.dtype.itemsize)
        cache = pages.view(ops.dtype).unflatten(1, (_BLOCK_SIZE, cached_size))
        ops.cache_latents(random(305, cached_size), cache, _batch([range(300), range(5)], tables))

        absorb = ops.stack(self.heads, lambda _: [random(self.latent_size, self.key_size) / 16])
        plain, rotated = random(6, self.heads, self.key_size + self.rotated_size).tensor_split([self.key_size], 2)
        yield "linear_by_head", ops.linear_by_head(plain, absorb)
        batch = _batch([range(299, 300), range(5)], tables)
        q = random(6, self.heads, self.latent_size)
        yield "latent attention", ops.latent_attention(q, rotated, cache, batch, 2 / cached_size**0.5)


@dataclass(frozen=True, kw_only=True)
class ConvolutionPart:
    """A causal convolution."""

    shape: ConvolutionShape

    def run(self, ops: Ops, width: int, random: Random) -> Results:
        channels = self.shape.channels
        weights = ops.vector(random(self.shape.taps, channels))
        layer = Convolution(weights=weights, bias=ops.vector(random(channels)), has_silu=True)
        results = [
            ops.convolve(random(len(batch.positions), 1 + channels)[:, 1:], layer, state, batch)
            for state, batch in _recurrent_steps(ops, self.shape.state_floats(_MAX_PENDING))
        ]
        yield "convolution", torch.cat(results)


@dataclass(frozen=True, kw_only=True)
class ScanPart:
    """A scan."""

    shape: ScanShape
    kind: Literal["delta rule", "Mamba-2", "Mamba-1"]

    def run(self, ops: Ops, width: int, random: Random) -> Results:
        shape = self.shape
        is_delta = self.kind == "delta rule"
        layer = Scan(
            shape=shape,
            rates=ops.vector(-random(shape.key_size if self.kind == "Mamba-1" else 1, shape.heads).abs() / 4),
            step_biases=ops.vector(random(shape.heads)),
            skips=None if is_delta else ops.vector(random(shape.heads) / 8),
        )
        widths = [shape.key_width, shape.key_width, shape.value_width, shape.heads, shape.heads]
        results = []
        for state, batch in _recurrent_steps(ops, shape.state_floats(_MAX_PENDING)):
            queries, keys, values, steps, strengths = random(len(batch.positions), sum(widths)).split(widths, 1)
            keys /= 1 << shape.key_size.bit_length() // 2  # to about the length 1, without rounding
            inputs = ScanInputs(
                queries=queries, keys=keys, values=values, steps=steps, strengths=strengths if is_delta else None
            )
            results.append(ops.scan(inputs, layer, state, batch))
        yield f"scan ({self.kind})", torch.cat(results)


@dataclass(frozen=True, kw_only=True)
class MoePart:
    """A router, and a few narrow experts with biases."""

    experts: int
    routing: Routing  # without tensors
    activation: ExpertActivation

    def run(self, ops: Ops, width: int, random: Random) -> Results:
        bias = ops.vector(random(self.experts) / 8) if self.routing.scoring == "sigmoid" else None
        routing = replace(self.routing, gains=ops.vector(random(self.experts)), bias=bias)
        batch = _batch([range(3), range(4), range(1)], _tables(ops, rows=3, entries=1))
        chosen, weights = ops.route(random(8, self.experts).float(), routing, batch)
        yield "chosen experts", torch.nn.functional.one_hot(chosen.long() + 1, self.experts + 1).flatten(1)
        yield "routing weights", weights

        def stack(outputs: int, inputs: int) -> object:
            matrices = random(_HELD_EXPERTS, outputs, inputs) / 16
            biases = random(_HELD_EXPERTS, outputs)
            return ops.stack(_HELD_EXPERTS, lambda each: [matrices[each]], biases_of=lambda each: [biases[each]])

        up = stack(128 if self.activation.gated else 64, width)
        down = stack(width, 64)
        chosen = (torch.arange(12, dtype=torch.int32, device=ops.device.place) % 5).view(6, 2)
        yield "experts with biases", ops.experts(random(6, width), chosen, up, down, 1, self.activation)


def _tables(ops: Ops, rows: int, entries: int) -> Tensor:
    return torch.arange(rows * entries, dtype=torch.int32, device=ops.device.place).flip(0).view(rows, entries)


def _batch(spans: Sequence[range], tables: Tensor) -> TokenBatch:
    """`spans` has the positions of each row of the tables."""
    positions = [position for span in spans for position in span]
    rows = [row for row, span in enumerate(spans) for _ in span]
    return TokenBatch(_ints(positions, tables), _ints(rows, tables), tables, padding_row=_PADDING_ROW)


def _ints(values: Sequence[object], beside: Tensor) -> Tensor:
    return torch.tensor(values, dtype=torch.int32).to(beside.device)


def _pages_of_nan(ops: Ops, blocks: int, page_bytes: int) -> Tensor:
    """Returns one layer's view of wider pages."""
    return ops.pages(blocks, 64 + page_bytes + -page_bytes % 64).fill_(0xFF)[:, 64 : 64 + page_bytes]


def _recurrent_steps(ops: Ops, floats: int) -> Iterator[tuple[PagedState, TokenBatch]]:
    offset = 16
    tables = _tables(ops, rows=3, entries=1 + -(-(offset + floats) // _PAGE_FLOATS))
    pages = _pages_of_nan(ops, tables.numel(), _PAGE_FLOATS * torch.float32.itemsize).view(torch.float32)
    state = PagedState(pages=pages, first_entry=1, offset=offset, max_pending=_MAX_PENDING)
    for spans, settled in _RECURRENT_STEPS:
        yield state, replace(_batch(spans, tables), settled=_ints(settled, tables))


# Parts at the sizes of real models, for checks that have no model.
SAMPLE_PARTS: dict[str, Part] = {
    "DeepSeek V3's attention": LatentAttentionPart(heads=128, latent_size=512, key_size=128, rotated_size=64),
    "Kimi K2's attention": LatentAttentionPart(heads=64, latent_size=512, key_size=128, rotated_size=64),
    "an eighth of DeepSeek V3's attention": LatentAttentionPart(
        heads=16, latent_size=512, key_size=128, rotated_size=64
    ),
    "Qwen3.5's convolution": ConvolutionPart(shape=ConvolutionShape(channels=10240, taps=4)),
    "LFM2's convolution": ConvolutionPart(shape=ConvolutionShape(channels=2048, taps=3)),
    "Qwen3.5's scan": ScanPart(shape=ScanShape(heads=48, head_size=128, groups=16, key_size=128), kind="delta rule"),
    "Nemotron 3's scan": ScanPart(shape=ScanShape(heads=64, head_size=64, groups=8, key_size=128), kind="Mamba-2"),
    "a scan with heads of 80": ScanPart(
        shape=ScanShape(heads=64, head_size=80, groups=1, key_size=128), kind="Mamba-2"
    ),
    "Jamba's scan": ScanPart(shape=ScanShape(heads=8192, head_size=1, groups=1, key_size=16), kind="Mamba-1"),
    "DeepSeek V3's experts": MoePart(
        experts=256,
        routing=Routing(choices=8, normalises=True, scoring="sigmoid", groups=8, chosen_groups=4),
        activation=ExpertActivation(kind="silu"),
    ),
    "Qwen3.5's experts": MoePart(
        experts=512, routing=Routing(choices=10, normalises=True), activation=ExpertActivation(kind="silu")
    ),
    "Gemma 4's experts": MoePart(
        experts=128, routing=Routing(choices=8, normalises=True), activation=ExpertActivation(kind="gelu_tanh")
    ),
    "Nemotron 3's experts": MoePart(
        experts=128,
        routing=Routing(choices=6, normalises=True, scoring="sigmoid"),
        activation=ExpertActivation(kind="relu2", gated=False),
    ),
    "gpt-oss's experts": MoePart(
        experts=128,
        routing=Routing(choices=4, normalises=True),
        activation=ExpertActivation(kind="silu", limit=7.0, sharpness=1.702),
    ),
}
