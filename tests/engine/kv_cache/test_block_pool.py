import random
from collections import Counter

import pytest

from tune.engine.kv_cache.block_pool import BlockPool


def cached(pool, *hashes):
    blocks = pool.acquire(len(hashes), [])
    for block, block_hash in zip(blocks, hashes, strict=True):
        pool.publish(block, block_hash)
    pool.release(blocks)
    return blocks


def test_blocks_are_taken_unhashed_first_then_untouched_then_least_recently_used():
    pool = BlockPool(5)
    first, second = cached(pool, b"a", b"b")
    (other,) = cached(pool, b"c")
    (plain,) = pool.acquire(1, [])
    pool.release([plain])
    assert pool.acquire(5, []) == [plain, 4, second, first, other]
    assert pool.lookup([b"a"]) == []


def test_a_lookup_stops_at_the_first_miss():
    pool = BlockPool(4)
    blocks = cached(pool, b"a", b"b", b"c")
    assert pool.lookup([b"a", b"x", b"c"]) == blocks[:1]


def test_hits_that_nobody_holds_count_against_the_free_blocks():
    pool = BlockPool(3)
    hits = cached(pool, b"a", b"b")
    assert pool.acquire(2, hits) is None
    assert pool.num_used == 0
    assert pool.acquire(1, hits) == [*hits, 2]


@pytest.mark.parametrize("seed", range(20))
def test_the_pool_agrees_with_a_naive_model(seed):
    rng, pool = random.Random(seed), BlockPool(12)
    holdings, content = [], {}
    for _ in range(500):
        if holdings and rng.random() < 0.45:
            pool.release(holdings.pop(rng.randrange(len(holdings))))
        else:
            prefix = rng.randrange(5)
            hashes = [bytes([prefix, index]) for index in range(rng.randint(1, 5))]
            hits = pool.lookup(hashes)
            assert [content[block] for block in hits] == hashes[: len(hits)]
            held = {block for blocks in holdings for block in blocks}
            blocks = pool.acquire(len(hashes) - len(hits), hits)
            assert (blocks is not None) == (len(held | set(hits)) + len(hashes) - len(hits) <= 12)
            if blocks is not None:
                assert not held & set(blocks[len(hits) :])
                for block, block_hash in list(zip(blocks, hashes, strict=True))[len(hits) :]:
                    content[block] = block_hash if rng.random() < 0.7 else None
                    if content[block]:
                        pool.publish(block, block_hash)
                holdings.append(blocks)
        assert pool.num_used == len(Counter(block for blocks in holdings for block in blocks))
