"""How the native backend records the ops of a mixture of experts."""

import torch
from torch import Tensor

from tune.kernels.cpu import _native
from tune.kernels.cpu.matrix import Matrix
from tune.kernels.cpu.recording import Recording
from tune.kernels.interface import ExpertActivation, Routing, TokenBatch


def route(op: Recording, logits: Tensor, routing: Routing, batch: TokenBatch) -> tuple[Tensor, Tensor]:
    experts = logits.shape[1]
    if not 0 < routing.choices <= experts:
        raise ValueError(f"a token cannot choose {routing.choices} of {experts} experts")
    is_sigmoid = routing.scoring == "sigmoid"
    has_groups = is_sigmoid and routing.chosen_groups < routing.groups
    if has_groups and (experts % routing.groups or experts < 2 * routing.groups or routing.chosen_groups < 1):
        raise ValueError(
            f"cannot choose {routing.chosen_groups} of {routing.groups} equal groups of two or more among {experts} "
            "experts"
        )
    chosen = op.output(routing.choices, torch.int32)
    weights = op.output(routing.choices)
    op.program.route(
        op.address(logits, op.rows, experts),
        experts,
        routing.choices,
        routing.normalises,
        op.indices(batch.table_rows),
        batch.padding_row,
        chosen.data_ptr(),
        weights.data_ptr(),
        _native.Scoring[routing.scoring],
        op.optional(routing.gains, experts),
        op.optional(routing.bias, experts) if is_sigmoid else 0,
        *((routing.groups, routing.chosen_groups) if has_groups else (1, 1)),
        op.flags(batch.needed),
    )
    return chosen, weights


def run(
    op: Recording,
    x: Tensor,
    chosen: Tensor,
    up: list[Matrix],
    down: list[Matrix],
    first: int,
    activation: ExpertActivation | None,
) -> Tensor:
    width = down[0].outputs
    tokens = x.shape[1] // width
    native_activation = None
    up_width = down[0].inputs
    if activation:
        kind = _native.Activation[activation.kind]
        native_activation = _native.ExpertActivation(kind, activation.gated, activation.limit, activation.sharpness)
        if activation.gated or activation.limit:
            up_width *= 2
    if (len(up), up[0].outputs, up[0].inputs) != (len(down), up_width, width):
        raise ValueError(
            f"expected {len(down)} up matrices of {up_width} x {width}, "
            f"got {len(up)} of {up[0].outputs} x {up[0].inputs}"
        )
    out = op.output(chosen.shape[1] * width)
    op.program.experts(
        list(map(op.matrix, up)),
        list(map(op.matrix, down)),
        first,
        chosen.shape[1] // tokens,
        tokens,
        op.address(x, op.rows, tokens * width),
        op.address(chosen, op.rows, chosen.shape[1], dtype=torch.int32),
        out.data_ptr(),
        native_activation,
    )
    return out


def blend(op: Recording, outputs: Tensor, weights: Tensor) -> Tensor:
    choices = weights.shape[1]
    width = outputs.shape[1] // choices
    out = op.output(width)
    given = op.address(outputs, op.rows, choices * width, strided=True)
    op.program.blend(given, outputs.stride(0), op.address(weights, op.rows, choices), choices, width, out.data_ptr())
    return out
