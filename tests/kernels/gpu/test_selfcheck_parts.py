"""The self-check passes the parts that only some models have, and notices when a kernel of theirs is wrong."""

from dataclasses import replace

import pytest
import torch

from support.marks import slow
from tune.kernels.device import CPU
from tune.kernels.gpu import selfcheck
from tune.kernels.gpu.backend import TritonBackend
from tune.kernels.gpu.selfcheck_parts import SAMPLE_PARTS, ConvolutionPart, LatentAttentionPart, ScanPart
from tune.kernels.state_layout import ConvolutionShape, ScanShape

SIZES = selfcheck.Sizes(64, heads=2, kv_heads=1, head_size=16, block_size=16, vocab_size=70, beyond_llama=True)
LATENT = LatentAttentionPart(heads=3, latent_size=32, key_size=16, rotated_size=16)
CONVOLUTION = ConvolutionPart(shape=ConvolutionShape(channels=40, taps=4))
DELTA_RULE = ScanPart(shape=ScanShape(heads=3, head_size=8, groups=1, key_size=16), kind="delta rule")
MAMBA_1 = ScanPart(shape=ScanShape(heads=40, head_size=1, groups=1, key_size=8), kind="Mamba-1")
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # numpy's, about lanes that are masked


def forget_pending(inputs, scan, state, batch):
    settled = batch.settled.clone()
    settled[:, 0] = batch.positions[torch.searchsorted(batch.table_rows, torch.arange(3))]
    return inputs, scan, state, replace(batch, settled=settled)


@pytest.mark.parametrize(
    ("part", "op", "spoil", "wrong"),
    [
        (LATENT, "latent_attention", lambda q, rotated, *rest: (q, 0 * rotated, *rest), "latent attention"),
        (CONVOLUTION, "convolve", lambda x, layer, *rest: (x, replace(layer, bias=None), *rest), "convolution"),
        (DELTA_RULE, "scan", forget_pending, "scan (delta rule)"),
        slow(
            MAMBA_1,
            "scan",
            lambda inputs, scan, *rest: (inputs, replace(scan, rates=scan.rates[:1]), *rest),
            "scan (Mamba-1)",
        ),
        slow(
            SAMPLE_PARTS["DeepSeek V3's experts"],
            "route",
            lambda logits, routing, batch: (logits, replace(routing, chosen_groups=8), batch),
            "chosen experts",
        ),
        slow(
            SAMPLE_PARTS["gpt-oss's experts"],
            "experts",
            lambda *operands: (*operands[:-1], None),
            "experts with biases",
        ),
    ],
    ids=["latent", "convolution", "delta rule", "Mamba-1", "router", "experts"],
)
def test_a_part_passes_with_room_to_spare_unless_an_op_is_wrong(monkeypatch, part, op, spoil, wrong):
    ops = TritonBackend(torch.bfloat16, CPU, 8)
    assert max(selfcheck.part_errors(ops, SIZES, part).values()) < selfcheck.TOLERANCE / 2
    right = getattr(ops, op)
    monkeypatch.setattr(ops, op, lambda *operands: right(*spoil(*operands)))
    assert selfcheck.part_errors(ops, SIZES, part)[wrong] > selfcheck.TOLERANCE


def test_a_model_without_attention_has_its_other_ops_checked():
    errors = selfcheck.errors(TritonBackend(torch.bfloat16, CPU, 8), replace(SIZES, heads=0, kv_heads=0, head_size=0))
    assert {"normalise", "rotate", "gate", "join", "relu2"} < errors.keys() and "attention" not in errors
    assert max(errors.values()) < selfcheck.TOLERANCE / 2
