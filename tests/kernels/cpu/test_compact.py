"""Compact bfloat16 weights take 12 bits, and give the very bits of plain ones."""

import pytest
import torch

from tune.kernels.cpu import _native, matrix
from tune.kernels.cpu.backend import NativeBackend

LEVELS = [level for level in _native.runnable_levels() if _native.Device(level, 1).prefers_compact]


@pytest.fixture(params=LEVELS)
def ops(request):
    torch.manual_seed(0)
    return NativeBackend(torch.bfloat16, request.param, 2)


def plain(ops, monkeypatch, *arguments, **keywords):
    with monkeypatch.context() as patch:
        patch.setattr(matrix, "_MOST_COMPACT_SHARE", 0)
        return ops.matrix(*arguments, **keywords)


def size_bytes(packed):
    return packed.memory[-1].nbytes


def with_outliers(outputs, inputs):
    exponents = torch.where(torch.rand(outputs, inputs) < 0.001, torch.randint(-60, 20, (outputs, inputs)), 0)
    return (torch.randn(outputs, inputs) * 2.0**exponents).bfloat16()


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize(("outputs", "inputs"), [(40, 530), (1100, 200)])
def test_a_product_has_the_bits_of_plain_weights(ops, monkeypatch, gated, outputs, inputs):
    given = [with_outliers(outputs, inputs) for _ in range(2)], [torch.randn(outputs) for _ in range(2)]
    compact, expected = ops.matrix(*given, gated=gated), plain(ops, monkeypatch, *given, gated=gated)
    assert size_bytes(compact) < size_bytes(expected)
    for rows in (1, 2, 3, 4, 5, 9, 27):
        x = torch.randn(rows, inputs)
        assert torch.equal(ops.linear(x, compact), ops.linear(x, expected))


def test_every_bfloat16_number_is_read_back(ops):
    every = torch.arange(-(2**15), 2**15).short().view(torch.bfloat16)
    table = torch.randn(64, 256).bfloat16().repeat(32, 1)
    table[: 16 * 16] = every[every.isfinite()].repeat(2)[: 2**16].view(256, 256)
    packed = ops.matrix([table])
    assert size_bytes(packed) < 0.9 * table.nbytes
    is_normal = table.abs() >= torch.finfo(torch.bfloat16).tiny  # some levels take subnormal numbers as zero
    assert torch.equal(ops.embed(torch.arange(len(table)).int(), packed)[is_normal], table.float()[is_normal])


def test_usual_and_pruned_weights_take_three_quarters(ops):
    weights = torch.randn(256, 2048) * torch.rand(256, 1).add(0.5)
    for each in (weights, weights * (torch.rand_like(weights) < 0.5)):
        assert size_bytes(ops.matrix([each])) < 0.79 * each.bfloat16().nbytes


def test_weights_of_all_sizes_stay_plain_and_leave_the_next_matrix_clean(ops):
    wild = (torch.randn(70, 300) * 2.0 ** torch.randint(-60, 20, (70, 300))).bfloat16()
    usual = torch.randn(5, 33).bfloat16()
    for table in (wild, usual):
        packed = ops.matrix([table])
        assert torch.equal(ops.embed(torch.arange(len(table)).int(), packed), table.float())
    assert wild.nbytes <= size_bytes(ops.matrix([wild])) < 1.5 * wild.nbytes
