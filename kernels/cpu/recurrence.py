"""How the native backend records the recurrent ops. src/convolve.h and src/scan.h have the layouts of their states."""

import torch
from torch import Tensor

from tune.kernels.cpu import _native
from tune.kernels.cpu.recording import Recording
from tune.kernels.interface import Convolution, NoKernel, PagedState, Scan, ScanInputs, TokenBatch
from tune.kernels.state_layout import ConvolutionShape


def convolve(op: Recording, x: Tensor, convolution: Convolution, state: PagedState, batch: TokenBatch) -> Tensor:
    taps, channels = convolution.weights.shape
    if not 0 < taps <= _native.MAX_TAPS:
        raise NoKernel(f"the native kernels convolve with 1 to {_native.MAX_TAPS} taps; got {taps}")
    out = op.output(channels)
    op.program.convolve(
        _paged_state(op, state, batch, ConvolutionShape(channels=channels, taps=taps).state_floats(state.max_pending)),
        op.view(x, channels),
        channels,
        taps,
        op.address(convolution.weights, taps, channels),
        op.optional(convolution.bias, channels),
        convolution.has_silu,
        out.data_ptr(),
    )
    return out


def scan(op: Recording, inputs: ScanInputs, layer: Scan, state: PagedState, batch: TokenBatch) -> Tensor:
    shape = layer.shape
    if batch.settled is None:
        raise ValueError("a scan needs the batch to say which tokens are settled")
    if inputs.strengths is not None and len(layer.rates) > 1:
        raise NoKernel("the native kernels have no delta rule in which each row of the state has its own rate")
    out = op.output(shape.value_width)
    op.program.scan(
        _paged_state(op, state, batch, shape.state_floats(state.max_pending)),
        op.address(batch.settled, len(batch.settled), 2, dtype=torch.int32),
        _scan_weights(op, layer),
        op.view(inputs.queries, shape.key_width),
        op.view(inputs.keys, shape.key_width),
        op.view(inputs.values, shape.value_width),
        op.view(inputs.steps, shape.heads),
        _native.View(0, 0) if inputs.strengths is None else op.view(inputs.strengths, shape.heads),
        out.data_ptr(),
    )
    return out


def _scan_weights(op: Recording, layer: Scan) -> _native.ScanWeights:
    shape = layer.shape
    if shape.key_size > _native.MAX_SCAN_KEY_SIZE or shape.heads % shape.groups:
        raise NoKernel(
            f"the native kernels scan with keys of at most {_native.MAX_SCAN_KEY_SIZE}, and with as many heads in each "
            f"group; got {shape}"
        )
    has_row_rates = len(layer.rates) > 1
    return _native.ScanWeights(
        shape.heads,
        shape.head_size,
        shape.groups,
        shape.key_size,
        op.address(layer.rates, shape.key_size if has_row_rates else 1, shape.heads),
        has_row_rates,
        op.address(layer.step_biases, shape.heads),
        *layer.step_limits,
        op.optional(layer.skips, shape.heads),
    )


def _paged_state(op: Recording, state: PagedState, batch: TokenBatch, floats: int) -> _native.PagedState:
    num_blocks, page_size = state.pages.shape
    entries = state.first_entry + -(-(state.offset + floats) // page_size)
    if entries > batch.block_tables.shape[1]:
        raise ValueError(f"this state needs block tables of {entries} entries, got {batch.block_tables.shape[1]}")
    pages = _native.View(op.address(state.pages, num_blocks, page_size, strided=True), state.pages.stride(0))
    return _native.PagedState(pages, page_size, state.first_entry, state.offset, state.max_pending, op.batch(batch))
