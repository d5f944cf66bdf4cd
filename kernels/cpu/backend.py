"""The op interface on the C++ kernels: checks operands, passes addresses, and records programs."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from tune.kernels.cpu import _native
from tune.kernels.cpu.matrix import DTYPES, Matrix, Packer
from tune.kernels.cpu.memory import ActivationPool, Bytes, reserve_staggered
from tune.kernels.cpu.recording import Recording
from tune.kernels.device import CPU, Device, Program, Result
from tune.kernels.interface import (
    CAUSAL,
    Activation,
    AttentionParams,
    CacheShape,
    HeadNorm,
    LogitsEditBatch,
    LowRank,
    NoKernel,
    SamplingBatch,
    TokenBatch,
    TokenLogprobs,
)
from tune.kernels.quantized.weight import Weight

_SCALE_BYTES = 4  # of a key or a value in a quantized cache


@dataclass(frozen=True)
class Cache:
    """One layer's KV cache, in the layout of src/cache.h."""

    shape: CacheShape
    memory: Bytes


class NativeBackend:
    """The op interface on the C++ kernels of one level.

    Token ids, positions and block ids are trusted to be in range: the frontend and the core see to that.
    """

    is_invariant = True

    def __init__(self, dtype: torch.dtype, level: str, threads: int) -> None:
        self.dtype = dtype
        self.activation_dtype = torch.float32
        self.device: Device = CPU
        noun = "thread" if threads == 1 else "threads"
        self.description = f"native ({level}, {threads} {noun})"
        self.numerics = f"native {level}"
        self._processor = _native.Device(level, threads)
        self._packer = Packer(self._processor, dtype)
        self._num_caches = itertools.count()
        self._capturing: Recording | None = None

    def matrix(self, parts: Sequence[Weight], biases: Sequence[Tensor] = (), *, gated: bool = False) -> Matrix:
        return self._packer.pack(parts, biases, gated)

    def stack(self, count: int, parts_of: Callable[[int], Sequence[Weight]], *, gated: bool = False) -> list[Matrix]:
        return [self.matrix(parts_of(index), gated=gated) for index in range(count)]

    def vector(self, values: Tensor) -> Tensor:
        return values.to(torch.float32, copy=True).contiguous()

    def cache(self, shape: CacheShape) -> Cache:
        page = _native.PAGE_TOKENS
        limit = _native.MAX_HEAD_SIZE
        if shape.block_size % page or shape.head_size % page or shape.head_size > limit:
            raise NoKernel(
                f"the native kernels need block and head sizes that are multiples of {page}, and heads of at most "
                f"{limit}; got {shape.block_size} and {shape.head_size}"
            )
        heads = 2 * shape.num_blocks * shape.block_size * shape.kv_heads
        head_bytes = shape.head_size + _SCALE_BYTES if shape.quantization else shape.head_size * self.dtype.itemsize
        return Cache(shape, reserve_staggered(heads * head_bytes, next(self._num_caches)))

    def blocks(self, cache: Cache) -> Tensor:
        shape = cache.shape
        words = torch.from_numpy(cache.memory).view(torch.int64)
        return words.view(shape.num_blocks, shape.block_size // _native.PAGE_TOKENS, shape.kv_heads, -1).transpose(1, 2)

    def embed(self, token_ids: Tensor, table: Matrix, first: int = 0) -> Tensor:
        with self.op(len(token_ids)) as op:
            out = op.output(table.inputs)
            op.program.embed(op.matrix(table), op.indices(token_ids), first, out.data_ptr())
        return out

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        with self.op(len(x)) as op:
            out = op.output(matrix.outputs)
            op.program.linear(op.matrix(matrix), op.address(x, op.rows, matrix.inputs), out.data_ptr())
        return out

    logits = linear

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float, residual: Tensor | None = None) -> Tensor:
        rows, width = x.shape
        with self.op(rows) as op:
            out = op.output(width)
            total = op.optional(residual, rows, width)
            op.program.rms_norm(
                op.address(x, rows, width), total, op.address(weight, width), eps, width, out.data_ptr()
            )
        return out

    def layer_norm(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor,
        eps: float,
        residual: Tensor | None = None,
        post_norm: bool = False,
    ) -> Tensor:
        rows, width = x.shape
        with self.op(rows) as op:
            out = op.output(width)
            op.program.layer_norm(
                op.address(x, rows, width),
                op.optional(residual, rows, width),
                op.address(weight, width),
                op.address(bias, width),
                eps,
                width,
                post_norm,
                out.data_ptr(),
            )
        return out

    def activate(self, x: Tensor, kind: Activation, gated: bool) -> Tensor:
        width = x.shape[1] // 2 if gated else x.shape[1]
        with self.op(len(x)) as op:
            out = op.output(width)
            op.program.activate(op.address(x, *x.shape), _native.Activation[kind], gated, width, out.data_ptr())
        return out

    def soft_cap(self, x: Tensor, cap: float) -> Tensor:
        with self.op(len(x)) as op:
            op.program.soft_cap(op.address(x, *x.shape), cap, x.shape[1])
        return x

    def scale_and_add(self, x: Tensor, scale: float, other: Tensor | None) -> Tensor:
        with self.op(len(x)) as op:
            op.program.scale_and_add(op.address(x, *x.shape), scale, op.optional(other, *x.shape), x.shape[1])
        return x

    def adapt(self, x: Tensor, out: Tensor, adapters: LowRank, batch: TokenBatch) -> None:
        slots, parts, rank, inputs = adapters.down.shape
        outputs = out.shape[1]
        assert batch.adapter_slots is not None
        with self.op(len(x)) as op:
            op.program.adapt(
                DTYPES[self.dtype],
                op.address(x, op.rows, inputs),
                inputs,
                outputs,
                parts,
                rank,
                op.address(adapters.ends, parts, dtype=torch.int32),
                op.address(adapters.ranks, slots, parts, dtype=torch.int32),
                op.address(adapters.down, slots, parts, rank, inputs, dtype=self.dtype),
                op.address(adapters.up, slots, rank, outputs, dtype=self.dtype),
                op.indices(batch.table_rows),
                op.address(batch.adapter_slots, len(batch.block_tables), dtype=torch.int32),
                op.address(out, op.rows, outputs),
            )

    def route(self, logits: Tensor, choices: int, normalises: bool, batch: TokenBatch) -> tuple[Tensor, Tensor]:
        with self.op(len(logits)) as op:
            chosen = op.output(choices, torch.int32)
            weights = op.output(choices)
            op.program.route(
                op.address(logits, *logits.shape),
                logits.shape[1],
                choices,
                normalises,
                op.indices(batch.table_rows),
                batch.padding_row,
                chosen.data_ptr(),
                weights.data_ptr(),
            )
        return chosen, weights

    def experts(self, x: Tensor, chosen: Tensor, gate_up: list[Matrix], down: list[Matrix], first: int) -> Tensor:
        width = down[0].outputs
        inner = down[0].inputs
        tokens = x.shape[1] // width
        with self.op(len(x)) as op:
            scratch = (op.output(tokens * width), op.output(tokens * inner), op.output(tokens, torch.int32))
            out = op.output(chosen.shape[1] * width)
            op.program.experts(
                list(map(op.matrix, gate_up)),
                list(map(op.matrix, down)),
                first,
                chosen.shape[1] // tokens,
                tokens,
                op.address(x, op.rows, tokens * width),
                op.address(chosen, op.rows, chosen.shape[1], dtype=torch.int32),
                *(each.data_ptr() for each in (*scratch, out)),
            )
        return out

    def blend(self, outputs: Tensor, weights: Tensor) -> Tensor:
        choices = weights.shape[1]
        width = outputs.shape[1] // choices
        with self.op(len(outputs)) as op:
            out = op.output(width)
            given = op.address(outputs, op.rows, choices * width, strided=True)
            op.program.blend(
                given, outputs.stride(0), op.address(weights, op.rows, choices), choices, width, out.data_ptr()
            )
        return out

    def rope_and_cache(
        self, qkv: Tensor, rope: Tensor | None, cache: Cache, batch: TokenBatch, norm: HeadNorm | None = None
    ) -> Tensor:
        size = cache.shape.head_size
        kv_heads = cache.shape.kv_heads
        heads = qkv.shape[1] // size - 2 * kv_heads
        with self.op(len(qkv)) as op:
            op.program.rope_and_cache(
                self._paged(op, cache, batch, heads),
                op.address(qkv, op.rows, (heads + 2 * kv_heads) * size),
                heads,
                0 if rope is None else op.address(rope, len(rope), size),
                *((op.address(norm.gains, 2, size), norm.eps) if norm else (0, 0.0)),
                0 if batch.rope_rows is None else op.indices(batch.rope_rows),
            )
        return qkv[:, : heads * size]

    def attention(
        self, q: Tensor, cache: Cache, batch: TokenBatch, scale: float, params: AttentionParams = CAUSAL
    ) -> Tensor:
        heads = q.shape[1] // cache.shape.head_size
        with self.op(len(q)) as op:
            out = op.output(heads * cache.shape.head_size)
            queries = op.address(q, *out.shape, strided=True)
            kv = self._paged(op, cache, batch, heads)
            slopes = op.optional(params.slopes, heads)
            op.program.attention(
                kv,
                queries,
                q.stride(0),
                heads,
                scale,
                out.data_ptr(),
                params.window,
                params.cap,
                slopes,
                params.is_causal,
            )
        return out

    def take_rows(self, x: Tensor, indices: Tensor) -> Tensor:
        with self.op(len(indices)) as op:
            out = op.output(x.shape[1])
            op.program.take_rows(op.address(x, *x.shape), op.indices(indices), x.shape[1], out.data_ptr())
        return out

    def copy(self, x: Tensor) -> Tensor:
        return self.take_rows(x, torch.arange(len(x), dtype=torch.int32))

    def edit_logits(self, logits: Tensor, edits: LogitsEditBatch) -> None:
        vocab_size = logits.shape[1]
        num_edits = len(edits.token_ids)
        with self.op(len(edits.rows)) as op:
            op.program.edit_logits(
                op.address(logits, *logits.shape),
                vocab_size,
                op.indices(edits.rows),
                op.indices(edits.mask_of),
                op.address(edits.masks, len(edits.masks), -(-vocab_size // 32), dtype=torch.int32),
                op.indices(edits.edit_ends),
                op.address(edits.token_ids, num_edits, dtype=torch.int32),
                op.address(edits.edits, num_edits, 3),
            )

    def sample(self, logits: Tensor, sampling: SamplingBatch) -> Tensor:
        with self.op(len(logits)) as op:
            out = op.output(1, torch.int32)
            keys = op.address(sampling.noise_keys, op.rows, dtype=torch.int64)
            op.program.sample(*op.distribution(logits, sampling), keys, out.data_ptr())
        return out[:, 0]

    def probabilities(self, logits: Tensor, sampling: SamplingBatch) -> Tensor:
        with self.op(len(logits)) as op:
            out = op.output(logits.shape[1])
            op.program.probabilities(*op.distribution(logits, sampling), out.data_ptr())
        return out

    def score(self, logits: Tensor, rows: Tensor, targets: Tensor, count: int) -> TokenLogprobs:
        with self.op(len(rows)) as op:
            outputs = (op.output(1 + count, torch.int32), op.output(1 + count), op.output(1, torch.int32)[:, 0])
            op.program.score(
                op.address(logits, *logits.shape),
                logits.shape[1],
                op.indices(rows),
                op.indices(targets),
                count,
                *(output.data_ptr() for output in outputs),
            )
        return TokenLogprobs(*outputs)

    def capture_sizes(self, max_rows: int) -> list[int]:
        return []

    def capture(self, step: Program[Result], max_rows: int, capture_sizes: Sequence[int] = ()) -> Program[Result]:
        recording = self._capturing = Recording(_native.Program(self._processor), max_rows, ActivationPool())
        try:
            result = step(max_rows)
        finally:
            self._capturing = None

        def replay(rows: int) -> Result:
            recording(rows)
            return result

        return replay

    @contextmanager
    def op(self, rows: int) -> Iterator[Recording]:
        """Yields the program for an op to join: the one being captured, or else a new one that runs at once."""
        if self._capturing is None:
            recording = Recording(_native.Program(self._processor), rows)
            yield recording
            recording(rows)
        elif rows != self._capturing.rows:
            raise ValueError(f"an op on {rows} rows cannot join a capture of {self._capturing.rows}")
        else:
            yield self._capturing

    def _paged(self, op: Recording, cache: Cache, batch: TokenBatch, heads: int) -> _native.PagedKV:
        shape = cache.shape
        tables = batch.block_tables
        if heads <= 0 or heads % shape.kv_heads:
            raise NoKernel(f"{heads} query heads cannot share {shape.kv_heads} KV heads")
        op.operands.append(cache)
        return _native.PagedKV(
            _native.Dtype[shape.quantization] if shape.quantization else DTYPES[self.dtype],
            cache.memory.ctypes.data,
            shape.kv_heads,
            shape.head_size,
            shape.block_size,
            op.address(tables, *tables.shape, dtype=torch.int32),
            tables.shape[1],
            op.indices(batch.table_rows),
            op.indices(batch.positions),
        )
