"""Each Triton kernel against the reference, under the interpreter, over ragged shapes."""

import math

import pytest
import torch

from support.marks import slow, slow_except
from support.ops import assert_close, attend, check_penalties, noise_key, requests
from tune.kernels.device import CPU
from tune.kernels.gpu import selfcheck
from tune.kernels.gpu.attention import worklist
from tune.kernels.gpu.backend import TritonBackend
from tune.kernels.interface import CacheShape, LogitsEditBatch, SamplingBatch, TokenBatch
from tune.kernels.quantized.format import INT8
from tune.kernels.quantized.rounding import rounded
from tune.kernels.quantized.weight import dense
from tune.kernels.reference import ReferenceBackend
from tune.kernels.reference.attention import Cache

ROUNDING = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1.5e-2}
REFERENCE = ReferenceBackend(torch.float32)
every_dtype = pytest.mark.parametrize("dtype", ROUNDING, ids=str)
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # numpy's, about lanes that are masked


def triton(dtype=torch.float32, programs=24, **options):
    return TritonBackend(dtype, CPU, programs, **options)


@pytest.mark.parametrize("dtype", slow_except(ROUNDING, quick=[torch.bfloat16]), ids=str)
@pytest.mark.parametrize("kind", ["cublas", "deterministic", "int8"])
def test_linear_and_logits_match_the_reference(dtype, kind):
    ops = triton(dtype, deterministic=kind == "deterministic")
    for rows, outputs, inputs in [(1, 1, 1), (2, 33, 17), (40, 50, 300), (130, 70, 64), (1030, 5, 20)]:
        parts = [(torch.randn(outputs, inputs) / inputs**0.5).to(dtype) for _ in range(2)]
        biases, x = [torch.randn(outputs).to(dtype) for _ in range(2)], torch.randn(rows, inputs).to(dtype)
        if kind == "int8":
            parts = [rounded(part, INT8, dtype, CPU.place) for part in parts]
        exact = [dense(part) for part in parts]
        plain, gated = (REFERENCE.linear(x, REFERENCE.matrix(exact, biases, gated=each)) for each in (False, True))
        assert_close(ops.linear(x, ops.matrix(parts, biases)), plain, ROUNDING[dtype])
        assert_close(ops.linear(x, ops.matrix(parts, biases, gated=True)), gated, ROUNDING[dtype])
        assert_close(ops.logits(x, ops.matrix(parts, biases)), plain, 1e-5)


@every_dtype
@pytest.mark.parametrize("int8", [False, True])
def test_embed_reads_rows(dtype, int8):
    table, ids = torch.randn(4100, 1045), torch.tensor([0, 4099, 4096, 31, 0], dtype=torch.int32)
    if int8:
        table = rounded(table, INT8, dtype, CPU.place)
    ours, reference = triton(dtype), ReferenceBackend(dtype)
    assert torch.equal(ours.embed(ids, ours.matrix([table])), reference.embed(ids, reference.matrix([table])))


@every_dtype
@pytest.mark.parametrize("with_residual", [False, True])
def test_rms_norm_matches_the_reference(dtype, with_residual):
    for rows, width in [(1, 1), (3, 50), (4, 5120)]:
        x, weight, residual = torch.randn(rows, width).to(dtype), torch.randn(width), torch.randn(rows, width)
        mine, theirs = (residual.clone(), residual.clone()) if with_residual else (None, None)
        expected = REFERENCE.rms_norm(x.float(), weight, 1e-2, theirs)
        assert_close(triton(dtype).rms_norm(x, weight, 1e-2, mine), expected, ROUNDING[dtype])
        if with_residual:
            assert torch.equal(mine, residual + x)


@pytest.mark.parametrize(
    ("dtype", "heads", "kv_heads", "head_size", "block_size"),
    [
        (torch.float32, 9, 3, 64, 16),
        slow(torch.float32, 2, 2, 24, 32),
        slow(torch.float32, 4, 2, 256, 16),
        slow(torch.float16, 2, 2, 32, 1024),
        (torch.float16, 14, 1, 80, 48),
        slow(torch.float32, 17, 1, 32, 16),
        slow(torch.bfloat16, 7, 1, 96, 80),
        (torch.bfloat16, 8, 2, 128, 16),
        slow(torch.bfloat16, 4, 2, 256, 64),
    ],
    ids=str,
)
def test_attention_matches_the_reference(dtype, heads, kv_heads, head_size, block_size):
    """The long request ends with a decode, whose context is split."""
    qkv, rope = requests([1, 3, 261, 20], heads, kv_heads, head_size)
    qkv, chunks = [each.to(dtype) for each in qkv], [1, 1, 130, 7]
    got = attend(triton(dtype), qkv, rope, kv_heads, block_size, chunks)
    expected = attend(ReferenceBackend(dtype), [each.float() for each in qkv], rope, kv_heads, block_size, chunks)
    assert_close(got, expected, ROUNDING[dtype])


def attend_to_a_full_cache(ops, lengths, counts, tables, cache):
    """The last `counts` tokens of each request attend to random keys. Returns the result and the reference's."""
    blocks = tables.flatten()
    cache[blocks] = values = torch.randn(len(blocks), *cache.shape[1:]).to(cache.dtype)
    positions = torch.cat([torch.arange(n - count, n) for n, count in zip(lengths, counts, strict=True)]).int()
    rows = torch.repeat_interleave(torch.tensor(counts)).int()
    q, batch = (3 * torch.randn(len(rows), 64)).to(cache.dtype), TokenBatch(positions, rows, tables)
    in_order = TokenBatch(positions, rows, torch.arange(len(blocks)).view_as(tables))
    same_values = Cache(CacheShape(len(blocks), 16, 1, 32), values.transpose(0, 1)[:, :, :, None])
    expected = REFERENCE.attention(q.float(), same_values, in_order, 0.2)
    return ops.attention(q, cache, batch, 0.2), expected, batch


def test_long_contexts_are_split_and_joined_beside_short_ones():
    ops, tables = triton(torch.float16, programs=396), torch.randperm(4 * 400).view(4, -1).int()
    cache = ops.cache(CacheShape(tables.numel(), 16, 1, 32))
    got, expected, batch = attend_to_a_full_cache(ops, [6400, 5, 1601, 40], [1, 1, 3, 40], tables, cache)
    assert_close(got, expected, 2e-3)
    (work,) = batch.derived.values()
    assert [parts for *_, parts in work.merges.tolist() if parts] == [4, 50]


def test_a_part_that_only_the_last_token_of_a_tile_sees():
    ops, tables = triton(torch.float16, programs=396), torch.randperm(400).view(1, -1).int()
    cache = ops.cache(CacheShape(400, 16, 1, 32))
    got, expected, batch = attend_to_a_full_cache(ops, [5 * 320 + 1], [2], tables, cache)
    assert_close(got, expected, 2e-3)
    (work,) = batch.derived.values()
    assert [1600, 1601] in work.tasks[:, 4:6].tolist()


def test_offsets_into_the_cache_go_beyond_32_bits():
    ops, blocks = triton(torch.float16), (1 << 32) // (2 * 16 * 32) + 8
    cache, tables = ops.cache(CacheShape(blocks, 16, 1, 32)), torch.tensor([[blocks - 1, blocks // 2 + 1, 0]]).int()
    assert_close(*attend_to_a_full_cache(ops, [40], [2], tables, cache)[:2], 2e-3)
    qkv, batch = torch.randn(1, 96).half(), TokenBatch(torch.tensor([3]).int(), torch.tensor([0]).int(), tables)
    ops.rope_and_cache(qkv, torch.randn(4, 32), cache, batch)
    assert torch.equal(cache[-1, 1, 3], qkv[0, 64:])


@pytest.mark.parametrize("seed", range(40))
def test_the_tasks_cover_each_key_once_and_fit_their_buffers(seed):
    torch.manual_seed(seed)
    runs, tile, shares = [1, 2, 7, 300][seed % 4], [1, 4, 16][seed % 3], [1, 2, 8, 66, 128][seed % 5]
    counts = torch.where(torch.rand(runs) < 0.8, 1, torch.randint(1, 40, (runs,)))
    starts = (torch.rand(runs) ** 6 * 100_000).int()
    positions = torch.cat([start + torch.arange(count) for start, count in zip(starts, counts, strict=True)]).int()
    rows = torch.randperm(runs).repeat_interleave(counts).int()
    work = worklist.plan(
        TokenBatch(positions, rows, torch.empty(runs, 0)), tile, 64, shares, window := [0, 0, 5000][seed % 7 % 3], True
    )
    covered, slots = [None] * len(rows), {}
    for first, count, row, position, start, end, slot, _ in filter(any, work.tasks.tolist()):
        assert 1 <= count <= tile and start % 64 == 0 and start < end and slot < work.slots
        slots.setdefault((first, count), []).append(slot)
        for i in range(count):
            assert (rows[first + i], positions[first + i]) == (row, position + i)
            assert start == (covered[first + i] or max(position + 1 - (window or 10**6), 0) // 64 * 64)
            covered[first + i] = end
    assert (torch.tensor(covered) > positions).all()
    merges = {(first, count): list(range(at, at + n)) for first, count, at, n in work.merges.tolist() if count}
    assert merges == {each: its for each, its in slots.items() if its != [-1]}
    assert len({slot for its in merges.values() for slot in its}) == sum(map(len, merges.values()))


@pytest.mark.parametrize("dtype", [slow(torch.float32), torch.float16], ids=str)
def test_deterministic_attention_and_matmul_do_not_depend_on_the_batch(dtype):
    ops, (qkv, rope) = triton(dtype, deterministic=True), requests([261, 9], 3, 1, 32)
    qkv = [each.to(dtype) for each in qkv]
    whole = attend(ops, qkv, rope, 1, 16, [261, 9])
    for block_size, chunks in [(16, [260, 1]), (48, [37, 4])]:
        assert torch.equal(attend(ops, qkv, rope, 1, block_size, chunks), whole)
    matrix, x = ops.matrix([torch.randn(70, 300)]), torch.randn(300, 300).to(dtype)
    whole = ops.logits(x, matrix)
    for rows in (1, 5, 37, 150):
        assert torch.equal(ops.logits(x[rows : 2 * rows], matrix), whole[rows : 2 * rows])


def test_what_an_earlier_owner_left_in_a_block_has_no_effect():
    ops, (qkv, rope) = triton(), requests([37], 2, 1, 32)
    used = ops.cache(CacheShape(3, 16, 1, 32)).fill_(math.nan)
    assert torch.equal(attend(ops, qkv, rope, 1, 16, [9], used), attend(ops, qkv, rope, 1, 16, [9]))


@pytest.mark.parametrize("vocab_size", [1, 7, 1001, 9000])
def test_sample_matches_the_reference(vocab_size):
    settings = [(t, k, p) for t in (1e-5, 0.6, 2) for k in (0, 1, 5, 5000) for p in (1, 0.9, 0.3, 0)] + [(0, 0, 1)] * 5
    temperature, top_k, top_p = (torch.tensor(column) for column in zip(*settings, strict=True))
    keys = torch.tensor([noise_key(-5, 0, position) for position in range(len(settings))])
    min_p = torch.tensor([0, 0, 0.05, 0, 1])[torch.arange(len(keys)) % 5]
    sampling, logits = (
        SamplingBatch(temperature, min_p, top_k.int(), top_p, keys),
        2 * torch.randn(len(keys), vocab_size),
    )
    logits[::3].round_()  # ties
    logits[::7, 1::2] = -math.inf
    assert triton().sample(logits, sampling).tolist() == REFERENCE.sample(logits, sampling).tolist()
    logits[0], some = -math.inf, slice(None, None, 1 if vocab_size < 2000 else 5)
    sampling = SamplingBatch(*(each[some].contiguous() for each in vars(sampling).values()))
    torch.testing.assert_close(
        *(ops.probabilities(logits[some].contiguous(), sampling) for ops in (triton(), REFERENCE))
    )


def test_a_row_without_a_finite_highest_logit_draws_nothing():
    logits = torch.randn(8, 300)
    logits[:2], logits[2:4, 299], logits[4:6, 7] = -math.inf, math.nan, math.inf
    ones = torch.ones(8)
    sampling = SamplingBatch(torch.arange(8.0) % 2, 0 * ones, 3 * ones.int(), ones / 2, torch.arange(8))
    drawn = triton().sample(logits, sampling).tolist()
    assert drawn[:6] == [-1] * 6 and drawn == REFERENCE.sample(logits, sampling).tolist()


@pytest.mark.parametrize(("vocab_size", "edits"), [(7, 5), (32, 0), (5001, 1500)])
def test_steer_and_score_match_the_reference(vocab_size, edits):
    rows, ends = torch.tensor([4, 0, 2]).int(), torch.tensor([edits // 2, edits // 2, edits // 2 + edits]).int()
    masks = torch.randint(-(2**31), 2**31, (2, -(-vocab_size // 32))).int()
    token_ids = torch.cat([torch.randperm(vocab_size)[:count] for count in (edits // 2, edits)]).int()
    edits = LogitsEditBatch(rows, torch.tensor([1, -1, 0]).int(), masks, ends, token_ids, torch.randn(len(token_ids)))
    logits, targets, results = 3 * torch.randn(5, vocab_size), torch.randint(vocab_size, (3,)).int(), []
    for ops in (triton(), REFERENCE):
        ops.edit_logits(edited := logits.clone(), edits)
        results.append([edited, *(vars(ops.score(logits, rows, targets, count)) for count in (0, 1, 7))])
    torch.testing.assert_close(*results)


def test_penalties_count_each_row_s_own_history():
    check_penalties(triton())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_self_check_passes_with_room_to_spare(dtype):
    errors = selfcheck.errors(triton(dtype), selfcheck.Sizes(96, 2, 1, 16, 16, 300))
    assert max(errors.values()) < selfcheck.TOLERANCE / 2
