"""Matmuls through torch: cuBLAS, or whatever torch.compile finds to be faster."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from tune.kernels.gpu.tokenwise import rowwise

Linear = Callable[[Tensor, Tensor, Tensor | None, bool], Tensor]  # x, weight, bias, whether it is gated

_COMPILED_ROWS = (1, 2, 4, 8, 16)
_MAX_VARIANTS = 256  # torch.compile makes one for each number of rows and each shape of weight


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, gated: bool) -> Tensor:
    out = functional.linear(x, weight, bias)
    return rowwise.activate(out, "silu", gated=True) if gated else out


def logits(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Returns float32 logits, since rounding them to bfloat16 would move a probability by up to 6%."""
    if x.is_cpu or x.dtype == torch.float32:
        out = x.float() @ weight.float().T
    else:
        out = torch.mm(x, weight.T, out_dtype=torch.float32)
    return out if bias is None else out.add_(bias)


def _plain(x: Tensor, weight: Tensor, bias: Tensor | None, gated: bool) -> Tensor:
    out = functional.linear(x, weight, bias)
    if not gated:
        return out
    gate, up = out.float().chunk(2, -1)
    return (functional.silu(gate) * up).to(x.dtype)


def compiled_linear() -> Linear:
    """Returns `linear` under torch.compile.

    Inductor times its own kernels against cuBLAS, fuses the activation, and for one row tunes a reduction. It tunes a
    kernel for one size only, so each of a few small sizes gets its own, and the others keep cuBLAS.
    """
    compiled = torch.compile(
        _plain, fullgraph=True, dynamic=False, options={"max_autotune_gemm": True, "coordinate_descent_tuning": True}
    )

    def run(x: Tensor, weight: Tensor, bias: Tensor | None, gated: bool) -> Tensor:
        if len(x) not in _COMPILED_ROWS:
            return linear(x, weight, bias, gated)
        with torch._dynamo.config.patch(recompile_limit=_MAX_VARIANTS):
            return compiled(x, weight, bias, gated)

    return run
