"""The ops on views, the router and the experts' variants against the reference, under the interpreter."""

import math
import typing

import pytest
import torch

from support.marks import slow, slow_except
from support.ops import assert_close
from tune.kernels.device import CPU
from tune.kernels.gpu.backend import TritonBackend
from tune.kernels.interface import Activation, ExpertActivation, NoKernel, RopePairs, Routing, TokenBatch
from tune.kernels.quantized.format import INT8
from tune.kernels.quantized.rounding import rounded
from tune.kernels.quantized.weight import dense
from tune.kernels.reference import ReferenceBackend

ROUNDING = {torch.float32: 1e-5, torch.bfloat16: 1.5e-2}
REFERENCE = ReferenceBackend(torch.float32)
both_dtypes = pytest.mark.parametrize("dtype", slow_except(ROUNDING, quick=[torch.bfloat16]), ids=str)
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # numpy's, about lanes that are masked


def triton(dtype=torch.float32):
    return TritonBackend(dtype, CPU, 24)


def check_in_place(dtype, shape, change):
    """`change` gets a view of `shape`, at an odd address in a larger tensor whose rest must stay as it is."""
    whole = torch.randn(shape[0], *(size + 2 for size in shape[1:])).to(dtype)
    part = (slice(None), *(slice(1, -1) for _ in shape[1:]))
    got, expected = whole.clone(), whole.float().clone()
    change(triton(dtype), got[part])
    change(REFERENCE, expected[part])
    assert_close(got[part], expected[part], ROUNDING[dtype])
    got[part] = whole[part]
    assert torch.equal(got, whole)


@both_dtypes
@pytest.mark.parametrize("shape", [(1, 1, 1), (9, 5, 24), (2, 1, 1500)], ids=str)
def test_each_head_is_normalised_with_its_own_gains(dtype, shape):
    gains = torch.randn(shape[1:])
    check_in_place(dtype, shape, lambda ops, x: ops.normalise(x, gains, 0.1))


@both_dtypes
@pytest.mark.parametrize("pairs", [RopePairs(6), RopePairs(10), RopePairs(1, 2)], ids=str)
def test_a_rope_turns_only_its_pairs(dtype, pairs):
    rope, positions = torch.randn(50, 12), torch.randperm(50).int()
    for rope_rows in (None, positions.flip(0)):
        batch = TokenBatch(positions, 0 * positions, positions[None], rope_rows=rope_rows)
        check_in_place(dtype, (50, 3, 20), lambda ops, x, batch=batch: ops.rotate(x, rope, pairs, batch))


@both_dtypes
@pytest.mark.parametrize(
    ("shape", "gates_shape"), [((3, 1100), (3, 1100)), ((7, 9), (7, 1)), ((4, 3, 5), (4, 3, 5)), ((1, 3, 5), (1, 3, 1))]
)
def test_a_gate_is_for_one_value_or_for_all(dtype, shape, gates_shape):
    gates = torch.randn(*gates_shape[:-1], gates_shape[-1] + 3)[..., 3:]
    check_in_place(dtype, shape, lambda ops, x: ops.gate(x, gates, "sigmoid"))


@pytest.mark.parametrize("kind", typing.get_args(Activation))
def test_every_activation_matches_the_reference(kind):
    x = 3 * torch.randn(2, 74)
    for gated in (False, True):
        assert_close(triton().activate(x, kind, gated), REFERENCE.activate(x, kind, gated), 1e-5)


def test_joined_views_get_the_activations_dtype():
    narrow, wide = torch.randn(3, 9).bfloat16(), torch.randn(3, 4)
    joined = triton(torch.bfloat16).join([narrow[:, 1:6], wide])
    assert joined.is_contiguous() and joined.dtype == torch.bfloat16
    assert torch.equal(joined, REFERENCE.join([narrow[:, 1:6].float(), wide]).bfloat16())


@both_dtypes
@pytest.mark.parametrize(("tokens", "heads", "inputs", "outputs"), [(1, 1, 5, 3), (35, 3, 70, 130)])
def test_each_head_is_multiplied_by_its_own_matrix(dtype, tokens, heads, inputs, outputs):
    weights = torch.randn(heads, outputs, inputs).to(dtype)
    x = torch.randn(tokens, heads + 1, inputs + 3).to(dtype)[:, 1:, 3:]
    ops = triton(dtype)
    got = ops.linear_by_head(x, ops.stack(heads, lambda head: [weights[head]]))
    assert_close(got, torch.einsum("thi,hoi->tho", x.float(), weights.float()).flatten(1), ROUNDING[dtype])


def test_quantized_matrices_of_heads_are_refused():
    ops, weight = triton(), rounded(torch.randn(4, 8), INT8, torch.float32, CPU.place)
    with pytest.raises(NoKernel, match="must be floats"):
        ops.linear_by_head(torch.randn(1, 2, 8), ops.stack(2, lambda _: [weight]))


@pytest.mark.parametrize(
    ("scoring", "experts", "groups", "chosen_groups", "normalises"),
    [
        ("softmax", 11, 1, 1, False),
        ("softmax", 130, 1, 1, True),
        ("sigmoid", 11, 1, 1, False),
        ("sigmoid", 15, 3, 2, True),
        slow("sigmoid", 256, 8, 4, True),
    ],
)
def test_routing_matches_the_reference(scoring, experts, groups, chosen_groups, normalises):
    """The last tokens have ties, and nothing but NaN. The bias is negative, so that no group's sum is above 0."""
    logits = torch.cat([torch.randn(9, experts), torch.zeros(1, experts), torch.full((1, experts), math.nan)])
    rows = torch.arange(11).int()
    batch = TokenBatch(rows, rows, rows[:, None], padding_row=4)
    routing = Routing(
        choices=4,
        normalises=normalises,
        scoring=scoring,
        gains=torch.rand(experts),
        bias=(2 * torch.rand(experts)).round() / 4 - 2 if scoring == "sigmoid" else None,
        groups=groups,
        chosen_groups=chosen_groups,
    )
    (chosen, weights), expected = (ops.route(logits, routing, batch) for ops in (triton(), REFERENCE))
    assert torch.equal(chosen[:10], expected[0][:10])
    assert_close(weights[:10], expected[1][:10], 1e-5)
    assert len(set(chosen[10].tolist()) & set(range(experts))) == 4


@pytest.mark.parametrize(
    "activation",
    [
        ExpertActivation(kind="gelu_tanh"),
        ExpertActivation(kind="relu2", gated=False),
        ExpertActivation(kind="silu", limit=0.7, sharpness=1.7),
    ],
    ids=["gelu_tanh", "relu2", "clamped"],
)
def test_experts_add_their_biases_around_any_activation(activation):
    """The first part of each expert is quantized, so that a gated stack has two runs."""
    parts = 2 if activation.gated else 1
    ups = [list(torch.randn(parts, 21, 40) / 6) for _ in range(3)]
    ups = [[rounded(first, INT8, torch.float32, CPU.place), *rest] for first, *rest in ups]
    downs, up_biases, down_biases = torch.randn(3, 1, 40, 21), torch.randn(3, parts, 21), torch.randn(3, 1, 40)
    x, chosen = torch.randn(5, 40), torch.rand(5, 5).argsort()[:, :2].int().contiguous()

    def run(ops, ups):
        up = ops.stack(3, ups.__getitem__, biases_of=lambda each: up_biases[each].unbind())
        down = ops.stack(3, lambda each: downs[each].unbind(), biases_of=lambda each: down_biases[each].unbind())
        return ops.experts(x, chosen, up, down, 1, activation)

    assert_close(run(triton(), ups), run(REFERENCE, [list(map(dense, each)) for each in ups]), 1e-5)
