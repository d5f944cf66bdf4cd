"""The native ops skip tokens whose results nobody reads, and give the others the same bits."""

from dataclasses import replace

import pytest
import torch

from tune.kernels.cpu import _native
from tune.kernels.cpu.backend import NativeBackend
from tune.kernels.cpu.recording import Recording
from tune.kernels.interface import CacheShape, Routing, TokenBatch

UNTOUCHED = 12345


@pytest.fixture(params=_native.runnable_levels())
def ops(request, monkeypatch):
    def marked_output(self, width, dtype=torch.float32):
        return torch.full((self.rows, width), UNTOUCHED, dtype=dtype)

    torch.manual_seed(0)
    monkeypatch.setattr(Recording, "output", marked_output)
    return NativeBackend(torch.bfloat16, request.param, 2)


def assert_only_needed(got, whole, needed):
    assert torch.equal(got[needed > 0], whole[needed > 0])
    assert (got[needed == 0] == UNTOUCHED).all()


@pytest.mark.parametrize("share", [0, 0.1, 0.6, 1])
@pytest.mark.parametrize("gated", [False, True])
def test_linear(ops, share, gated):
    matrix = ops.matrix([torch.randn(40, 300), torch.randn(40, 300)], gated=gated)
    x = torch.randn(50, 300)
    needed = (torch.rand(50) < share).int()
    assert_only_needed(ops.linear(x, matrix, needed), ops.linear(x, matrix), needed)


@pytest.mark.parametrize("last_needed", [(0, 0, 0), (1, 0, 1), (0, 30, 3)])
def test_attention(ops, last_needed):
    lengths = (300, 30, 7)
    positions = torch.cat([torch.arange(length) for length in lengths]).int()
    rows = torch.arange(3).repeat_interleave(torch.tensor(lengths)).int()
    needed = (positions >= (torch.tensor(lengths) - torch.tensor(last_needed))[rows]).int()
    batch = TokenBatch(positions, rows, torch.randperm(60).view(3, 20).int())
    cache = ops.cache(CacheShape(60, 16, 2, 32))
    queries = ops.rope_and_cache(torch.randn(len(rows), (6 + 2 + 2) * 32), None, cache, batch)
    got = ops.attention(queries, cache, replace(batch, needed=needed), 0.2)
    assert_only_needed(got, ops.attention(queries, cache, batch, 0.2), needed)


def test_an_unneeded_token_chooses_no_expert(ops):
    logits = torch.randn(3, 8)
    zeros = torch.zeros(3, dtype=torch.int32)
    batch = TokenBatch(zeros, zeros, zeros[:, None], needed=torch.tensor([0, 1, 0], dtype=torch.int32))
    chosen, _ = ops.route(logits, Routing(choices=2, normalises=True), batch)
    assert chosen.tolist() == [[-1, -1], logits[1].topk(2).indices.tolist(), [-1, -1]]
