"""Each native op against the reference, at every level that this processor runs, over ragged shapes."""

import itertools

import pytest
import torch

from support.ops import assert_close, attend, check_penalties, noise_key, requests
from tune.kernels.cpu import _native, selfcheck
from tune.kernels.cpu.backend import NativeBackend
from tune.kernels.interface import (
    CacheShape,
    ExpertActivation,
    LogitsEditBatch,
    RopePairs,
    Routing,
    SamplingBatch,
    TokenBatch,
)
from tune.kernels.reference import ReferenceBackend

DTYPES = [torch.float32, torch.bfloat16, torch.float16]
every_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)


@pytest.fixture(params=_native.runnable_levels())
def level(request):
    torch.manual_seed(0)
    return request.param


def rounds_activations(level, dtype):
    return dtype == torch.bfloat16 and level in ("amx", "avx512_bf16", "emulated")


@every_dtype
@pytest.mark.parametrize("gated", [False, True])
def test_linear_matches_the_reference(level, dtype, gated):
    native, reference = NativeBackend(dtype, level, 2), ReferenceBackend(torch.float32)
    for rows, outputs, inputs in [(1, 1, 1), (2, 33, 17), (7, 100, 129), (13, 64, 64), (25, 47, 2100), (401, 530, 70)]:
        parts = [torch.randn(outputs, inputs).to(dtype) for _ in range(2)]
        biases = [torch.randn(outputs) for _ in range(2)]
        x = torch.randn(rows, inputs)
        got = native.linear(x, native.matrix(parts, biases, gated=gated))
        operand = x.bfloat16().float() if rounds_activations(level, dtype) else x
        expected = reference.linear(operand, reference.matrix(parts, biases, gated=gated))
        assert_close(got, expected, 1e-5)


@every_dtype
def test_a_row_of_linear_is_the_same_in_any_batch_on_any_threads(level, dtype):
    weight, x = torch.randn(70, 1700), torch.randn(210, 1700)
    one, three = (NativeBackend(dtype, level, threads) for threads in (1, 3))
    whole = one.linear(x, one.matrix([weight]))
    matrix = three.matrix([weight])
    for rows in [*range(1, 15), 37]:
        assert torch.equal(three.linear(x[rows : 2 * rows], matrix), whole[rows : 2 * rows])


@every_dtype
def test_embed_reads_back_the_packed_rows(level, dtype):
    table, ids = torch.randn(77, 45), torch.tensor([0, 76, 31, 32, 16, 0], dtype=torch.int32)
    table[0, :3] = torch.tensor([1e-6, -6e-8, 0])  # subnormal in float16
    native, reference = NativeBackend(dtype, level, 2), ReferenceBackend(dtype)
    assert torch.equal(native.embed(ids, native.matrix([table])), reference.embed(ids, reference.matrix([table])))


@pytest.mark.parametrize("with_residual", [False, True])
def test_rms_norm_matches_the_reference(level, with_residual):
    for rows, width in [(1, 1), (3, 50), (40, 577)]:
        x, weight, residual = torch.randn(rows, width), torch.randn(width), torch.randn(rows, width)
        mine, theirs = (residual.clone(), residual.clone()) if with_residual else (None, None)
        got = NativeBackend(torch.float32, level, 2).rms_norm(x, weight, 1e-2, mine)
        assert_close(got, ReferenceBackend(torch.float32).rms_norm(x, weight, 1e-2, theirs), 1e-6)
        if with_residual:
            assert torch.equal(mine, residual + x)


def test_take_rows_gathers(level):
    x, indices = torch.randn(9, 13), torch.tensor([8, 0, 3, 3], dtype=torch.int32)
    assert torch.equal(NativeBackend(torch.float32, level, 2).take_rows(x, indices), x[indices])


@every_dtype
@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_size", "block_size"),
    [(9, 3, 64, 16), (2, 2, 16, 32), (14, 1, 80, 48), (4, 2, 256, 16), (2, 1, 512, 16)],
)
def test_attention_matches_the_reference(level, dtype, heads, kv_heads, head_size, block_size):
    qkv, rope = requests([1, 18, 259, 33], heads, kv_heads, head_size)
    native, reference = NativeBackend(dtype, level, 2), ReferenceBackend(dtype)
    got, expected = (attend(ops, qkv, rope, kv_heads, block_size, [1, 1, 129, 7]) for ops in (native, reference))
    assert_close(got, expected, 1e-2 if rounds_activations(level, dtype) else 1e-5)


@every_dtype
def test_attention_is_the_same_for_any_chunks_blocks_and_threads(level, dtype):
    qkv, rope = requests([790, 40], 3, 1, 32)
    whole = attend(NativeBackend(dtype, level, 1), qkv, rope, 1, 16, [790, 40])
    for threads, block_size, chunks in [(2, 16, [1, 1]), (3, 64, [5, 3]), (2, 32, [255, 17])]:
        assert torch.equal(attend(NativeBackend(dtype, level, threads), qkv, rope, 1, block_size, chunks), whole)


@pytest.mark.parametrize("quantization", [None, "int8"])
@pytest.mark.parametrize(("heads", "block_size", "threads"), [(2, 16, 1), (6, 48, 2)])
def test_requests_that_share_blocks_get_the_bits_that_each_gets_alone(level, quantization, heads, block_size, threads):
    """Their tables form a tree, whose branches part within partitions and between them."""
    ops, width, count = NativeBackend(torch.bfloat16, level, threads), 900 // block_size + 1, 40
    cache = ops.cache(CacheShape(4 * width, block_size, 2, 32, quantization))
    sources = torch.arange(4 * width).view(4, width).int()
    length = width * block_size
    filling = TokenBatch(torch.arange(length).repeat(4).int(), torch.arange(4).repeat_interleave(length).int(), sources)
    ops.rope_and_cache(torch.randn(4 * length, (heads + 4) * 32), None, cache, filling)
    tables = sources[torch.randint(2, (count,))]
    for row, fork in enumerate(torch.randint(4, (count,)).tolist()):
        first = (0, 300, 512, 800)[fork] // block_size
        tables[row, first:] = sources[2 + row % 2, first:]
    spans = [range(end - 1 - row % 2, end) for row, end in enumerate(torch.randint(200, 900, (count,)).tolist())]
    positions = torch.tensor([each for span in spans for each in span]).int()
    rows = torch.tensor([row for row, span in enumerate(spans) for _ in span]).int()
    q = torch.randn(len(rows), heads * 32)
    alone = [ops.attention(q[[i]], cache, TokenBatch(positions[[i]], rows[[i]], tables), 0.2) for i in range(len(q))]
    assert torch.equal(ops.attention(q, cache, TokenBatch(positions, rows, tables), 0.2), torch.cat(alone))


@every_dtype
def test_what_an_earlier_owner_left_in_a_block_has_no_effect(level, dtype):
    qkv, rope = requests([37], 2, 1, 32)
    ops = NativeBackend(dtype, level, 2)
    used = ops.cache(CacheShape(3, 16, 1, 32))
    used.pages[:] = 0xFF  # NaN in every dtype
    assert torch.equal(attend(ops, qkv, rope, 1, 16, [3], used), attend(ops, qkv, rope, 1, 16, [3]))


@pytest.mark.parametrize("vocab_size", [1, 7, 1001])
def test_sample_matches_the_reference(level, vocab_size):
    settings = [(t, k, p) for t in (0, 1e-5, 0.6, 2) for k in (0, 1, 5, 5000) for p in (1, 0.9, 0.3, 1e-6)] * 4
    temperature, top_k, top_p = (torch.tensor(column) for column in zip(*settings, strict=True))
    keys = torch.tensor([noise_key(-5, 0, position) for position in range(len(settings))])
    sampling = SamplingBatch(
        temperature, torch.tensor([0, 0.05, 1])[torch.arange(len(keys)) % 3], top_k.int(), top_p, keys
    )
    logits = 2 * torch.randn(len(settings), vocab_size)
    logits[len(settings) // 2 :].round_()  # ties
    got = NativeBackend(torch.float32, level, 2).sample(logits, sampling)
    assert got.tolist() == ReferenceBackend(torch.float32).sample(logits, sampling).tolist()
    logits[0], logits[-1] = -torch.inf, -torch.inf
    got = NativeBackend(torch.float32, level, 2).probabilities(logits, sampling)
    torch.testing.assert_close(got, ReferenceBackend(torch.float32).probabilities(logits, sampling))


@pytest.mark.parametrize("value", [float("nan"), float("inf"), float("-inf")])
def test_logits_that_are_not_finite_still_give_a_token_of_the_vocabulary(level, value):
    logits = torch.full((4, 21), value)
    logits[2:, ::2] = torch.randn(11)
    temperature = torch.tensor([0.0, 1, 0, 1])
    sampling = SamplingBatch(
        temperature, torch.zeros(4), torch.full((4,), 3).int(), torch.full((4,), 0.5), torch.arange(4)
    )
    assert all(-1 <= token < 21 for token in NativeBackend(torch.float32, level, 1).sample(logits, sampling))


@pytest.mark.parametrize("vocab_size", [7, 32, 1001])
def test_steer_and_score_match_the_reference(level, vocab_size):
    rows, ends = torch.tensor([4, 0, 2]).int(), torch.tensor([5, 5, 8]).int()
    masks = torch.randint(-(2**31), 2**31, (2, -(-vocab_size // 32))).int()
    token_ids = torch.cat([torch.randperm(vocab_size)[:count] for count in (5, 3)]).int()
    edits = LogitsEditBatch(rows, torch.tensor([1, -1, 0]).int(), masks, ends, token_ids, torch.randn(8))
    logits, targets, results = 3 * torch.randn(5, vocab_size), torch.randint(vocab_size, (3,)).int(), []
    for ops in (NativeBackend(torch.float32, level, 2), ReferenceBackend(torch.float32)):
        ops.edit_logits(edited := logits.clone(), edits)
        results.append([edited, *(vars(ops.score(logits, rows, targets, count)) for count in (0, 1, 7))])
    torch.testing.assert_close(*results)


def test_penalties_count_each_row_s_own_history(level):
    check_penalties(NativeBackend(torch.float32, level, 2))
    check_penalties(ReferenceBackend(torch.float32))


def test_a_capture_replays_for_fewer_rows_and_reuses_its_buffers(level):
    ops, x, results, addresses = NativeBackend(torch.bfloat16, level, 2), torch.zeros(20, 32), [], set()
    matrices = [ops.matrix([torch.randn(32, 32) / 6]) for _ in range(10)]

    def step(rows):
        hidden = x[:rows]
        for matrix in matrices:
            hidden = ops.linear(hidden, matrix)
            addresses.add(hidden.data_ptr())
        results.append(hidden)

    replay = ops.capture(step, 20)
    assert len(addresses) == 2
    x.normal_()
    replay(7)
    step(7)
    assert torch.equal(results[0][:7], results[1])
    with pytest.raises(ValueError, match="21 rows"):
        replay(21)


def test_an_operand_of_the_wrong_shape_is_refused():
    ops = NativeBackend(torch.float32, "portable", 1)
    with pytest.raises(ValueError, match=r"\(2, 8\)"):
        ops.linear(torch.zeros(2, 9), ops.matrix([torch.zeros(4, 8)]))


@every_dtype
def test_the_self_check_passes(level, dtype):
    assert selfcheck.disagreeing_ops(dtype, level) == []


def test_the_self_check_catches_one_wrong_row(monkeypatch):
    attention = NativeBackend.attention

    def faulty(self, *operands):
        out = attention(self, *operands)
        if "emulated" in self.description:
            out[260] = out[259]
        return out

    monkeypatch.setattr(NativeBackend, "attention", faulty)
    assert selfcheck.disagreeing_ops(torch.bfloat16, "emulated") == ["window", "attention", "int8 cache", "fp8 cache"]


@pytest.mark.parametrize("quantization", [None, "int8"])
def test_a_cache_in_wider_pages_holds_the_same_blocks_and_leaves_the_rest_alone(level, quantization):
    qkv, rope = requests([70], 4, 2, 16)
    ops, shape = NativeBackend(torch.bfloat16, level, 2), CacheShape(3, 32, 2, 16, quantization)
    own = ops.cache(shape)
    pages = ops.pages(3, own.pages.shape[1] + 192)
    shared = ops.cache(shape, pages[:, 64:-128])
    results = []
    for cache in (own, shared):
        torch.manual_seed(0)  # for the order of the blocks
        results.append(attend(ops, qkv, rope, 2, 32, [9], cache))
    assert torch.equal(*results) and torch.equal(ops.blocks(own), ops.blocks(shared))
    assert not pages[:, :64].any() and not pages[:, -128:].any()
    with pytest.raises(ValueError, match="this cache needs uint8 pages of"):
        ops.cache(shape, pages)


def test_a_capture_of_the_ops_on_views_gives_each_row_the_bits_that_it_gets_alone(level):
    """Every result is dropped but for a view of it, so a buffer that was reused too early would show."""
    ops, x, positions = NativeBackend(torch.bfloat16, level, 3), torch.zeros(90, 80), torch.zeros(90).int()
    heads, rope, gains = ops.stack(70, lambda _: [torch.randn(2, 1)]), torch.randn(90, 16), torch.randn(2, 20)
    stacks = ops.stack(70, lambda _: [torch.randn(16, 80)]), ops.stack(70, lambda _: [torch.randn(80, 8)])
    routing = Routing(choices=6, normalises=True, scoring="sigmoid", groups=7, chosen_groups=3)

    def step(rows, first=0):
        batch = TokenBatch(own := positions[first : first + rows], own, own[:, None])
        left = ops.join(x[first : first + rows].split(40, 1))[:, :40]
        right = ops.join([left, left])[:, 40:]
        ops.normalise(left.unflatten(1, (2, 20)), gains, 1e-5)
        ops.rotate(right.unflatten(1, (2, 20)), rope, RopePairs(10), batch)
        ops.gate(left, right, "sigmoid")
        hidden = ops.join([right, left])
        logits = ops.join([ops.linear_by_head(hidden[:, :70, None], heads)[:, 35:105]])
        chosen, weights = ops.route(logits, routing, batch)
        return ops.blend(ops.experts(hidden, chosen, *stacks, 0, ExpertActivation(kind="gelu_tanh")), weights)

    replay = ops.capture(step, 90)
    x.normal_()
    positions.random_(90)
    got = replay(83)
    assert got[:83].any(1).all()
    for row in (0, 41, 82):
        assert torch.equal(step(1, row)[0], got[row])


def test_the_layers_caches_do_not_all_enter_a_new_huge_page_in_one_step():
    ops = NativeBackend(torch.float32, "portable", 1)
    caches = [ops.cache(CacheShape(4, 16, 1, 16)) for _ in range(30)]
    starts = sorted(cache.pages.data_ptr() % (2 << 20) for cache in caches)
    assert min(after - before for before, after in itertools.pairwise(starts)) > 32 << 10
