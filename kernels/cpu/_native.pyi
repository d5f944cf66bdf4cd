"""The binding in src/module.cpp. A tensor is passed as its address, and src/ops.h describes each op's operands."""

import enum

PAGE_TOKENS: int
MAX_HEAD_SIZE: int

def runnable_levels() -> list[str]: ...

class Dtype(enum.Enum):
    """The element type of a weight or a cache."""

    float32 = 0
    bfloat16 = 1
    float16 = 2
    int8 = 3
    fp8 = 4
    grouped = 5

class Activation(enum.Enum):
    """An activation function."""

    silu = 0
    gelu = 1
    gelu_tanh = 2

class ScaleType(enum.Enum):
    """The type of a group's scale."""

    float32 = 0
    float16 = 1
    bfloat16 = 2
    e8m0 = 3
    e4m3 = 4
    int8 = 5
    uint6 = 6

class Offsets(enum.Enum):
    """What a group has beside its scale."""

    none = 0
    zero_point = 1
    offset = 2

class Quantization:
    """A WeightFormat, for the kernels."""

    def __init__(
        self, bits: int, table: list[int], zero_point: int, group_size: int, scale: ScaleType, offsets: Offsets, /
    ) -> None: ...

class Matrix:
    """A description of a packed weight. The caller owns its memory, its columns and its next run."""

    quantization: Quantization
    is_up: bool

    def __init__(self, dtype: Dtype, outputs: int, inputs: int, gated: bool, /) -> None: ...
    def place(self, data: int, /) -> None: ...
    def gather(self, columns: int, x_width: int, /) -> None: ...
    def continue_with(self, run: Matrix, /) -> None: ...

class PagedKV:
    """One layer's KV cache, with a batch's block tables and positions."""

    def __init__(
        self,
        dtype: Dtype,
        data: int,
        kv_heads: int,
        head_size: int,
        block_size: int,
        block_tables: int,
        table_width: int,
        table_rows: int,
        positions: int,
        /,
    ) -> None: ...

class Device:
    """The kernels of one level, and the threads that run them."""

    def __init__(self, level: str, threads: int, /) -> None: ...
    def matrix_bytes(self, matrix: Matrix, /) -> int: ...

class Exchange:
    """One rank's view of the shared memory that collectives go through."""

    def __init__(self, memory: int, rank: int, ranks: int, slot_floats: int, /) -> None: ...
    @staticmethod
    def bytes(ranks: int, slot_floats: int, /) -> int: ...

class Program:
    """A list of ops that runs in one call, for any number of rows. Every method but `run` appends one."""

    def __init__(self, device: Device, /) -> None: ...
    def run(self, rows: int, /) -> None: ...
    def pack(self, matrix: Matrix, first_row: int, dtype: Dtype, source: int, stride: int, bias: int, /) -> None: ...
    def pack_quantized(self, matrix: Matrix, first_row: int, *addresses: int) -> None: ...
    def scale_search(self, weights: int, width: int, bits: int, *results: int) -> None: ...
    def linear(self, matrix: Matrix, x: int, out: int, /) -> None: ...
    def embed(self, table: Matrix, token_ids: int, first: int, out: int, /) -> None: ...
    def sum(self, ranks: Exchange, x: int, width: int, out: int, /) -> None: ...
    def gather(self, ranks: Exchange, x: int, widths: list[int], out: int, /) -> None: ...
    def rms_norm(self, x: int, residual: int, weight: int, eps: float, width: int, out: int, /) -> None: ...
    def take_rows(self, x: int, indices: int, width: int, out: int, /) -> None: ...
    def rope_and_cache(
        self, kv: PagedKV, qkv: int, heads: int, rope: int, gains: int, eps: float, rope_rows: int, /
    ) -> None: ...
    def attention(
        self,
        kv: PagedKV,
        q: int,
        q_stride: int,
        heads: int,
        scale: float,
        out: int,
        window: int,
        cap: float,
        slopes: int,
        causal: bool,
        /,
    ) -> None: ...
    def layer_norm(
        self, x: int, residual: int, weight: int, bias: int, eps: float, width: int, post_norm: bool, out: int, /
    ) -> None: ...
    def activate(self, x: int, kind: Activation, gated: bool, width: int, out: int, /) -> None: ...
    def soft_cap(self, x: int, cap: float, width: int, /) -> None: ...
    def scale_and_add(self, x: int, scale: float, other: int, width: int, /) -> None: ...
    def route(
        self, logits: int, experts: int, choices: int, normalises: bool, rows: int, padding: int, *outputs: int
    ) -> None: ...
    def experts(
        self, gate_up: list[Matrix], down: list[Matrix], first: int, choices: int, tokens: int, *addresses: int
    ) -> None: ...
    def blend(self, x: int, stride: int, weights: int, choices: int, width: int, out: int, /) -> None: ...
    def adapt(
        self, dtype: Dtype, x: int, inputs: int, outputs: int, parts: int, max_rank: int, *addresses: int
    ) -> None: ...
    def edit_logits(
        self, logits: int, vocab_size: int, rows: int, mask_of: int, masks: int, ends: int, ids: int, edits: int
    ) -> None: ...
    def sample(
        self, logits: int, vocab_size: int, temperature: int, min_p: int, top_k: int, top_p: int, keys: int, out: int
    ) -> None: ...
    def probabilities(
        self, logits: int, vocab_size: int, temperature: int, min_p: int, top_k: int, top_p: int, out: int
    ) -> None: ...
    def score(
        self, logits: int, vocab_size: int, rows: int, targets: int, count: int, ids: int, logprobs: int, ranks: int
    ) -> None: ...
