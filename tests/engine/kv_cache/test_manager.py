"""Cache groups and their managers, without a scheduler."""

import random

import pytest

from support.fake_model import BLOCK, FAKE_INFO
from tune.engine.core.request import Request, ServiceOrder
from tune.engine.kv_cache.groups import CacheGroups
from tune.engine.kv_cache.manager import KvCacheManager
from tune.engine.kv_cache.spec import CacheSpec, FullAttention, NoCache, SlidingWindow
from tune.engine.protocol import NewRequest

FULL, SLIDING = FullAttention(), SlidingWindow(6)


def specs(*kinds):
    return [CacheSpec(kind=kind, kv_heads=2, head_size=8, dtype="bfloat16") for kind in kinds]


def request_of(length):
    return Request(NewRequest("a", list(range(length)), 1), ServiceOrder(0, 0, 0), FAKE_INFO)


def test_layers_are_dealt_into_groups_of_one_kind_that_share_tensors():
    layers = specs(SLIDING, SLIDING, FULL, SLIDING, SLIDING, FULL)
    groups = CacheGroups.of(layers)
    assert groups.kinds == (FULL, SLIDING, SLIDING)
    assert groups.slots(layers, range(6)) == [(1, 0), (2, 0), (0, 0), (1, 1), (2, 1), (0, 1)]
    assert groups.slots(layers, range(4, 6)) == [(2, 0), (0, 0)]
    assert groups.block_bytes(layers, range(6), block_size=16) == 2 * (2 * 16 * 2 * 8 * 2)


def test_windows_that_are_not_freed_count_as_full_attention():
    layers = specs(SLIDING, FULL, SLIDING)
    groups = CacheGroups.of(layers, frees_windows=False)
    assert groups.kinds == (FULL,) and groups.slots(layers, range(3)) == [(0, 0), (0, 1), (0, 2)]


def test_an_encoders_layers_all_use_one_tensor():
    layers = specs(*[NoCache()] * 5)
    assert len(CacheGroups.of(layers).tensors(layers, range(5))) == 1


@pytest.mark.parametrize("seed", range(200))
def test_a_hit_is_the_longest_prefix_for_which_every_group_has_what_it_reads(seed):
    rng = random.Random(seed)
    windows = [rng.choice([None, rng.randint(2, 14)]) for _ in range(rng.randint(1, 3))]
    groups = CacheGroups(tuple(SlidingWindow(window) if window else FULL for window in windows))
    cache = KvCacheManager(groups, num_blocks=500, block_size=BLOCK, prefix_caching=True, lookahead_tokens=1000)
    first = request_of(12 * BLOCK + 1)
    assert cache.admit(first) == 0
    tables = [list(table.block_ids) for table in first.blocks.tables]
    first.num_computed = len(first.tokens)
    cache.commit(first, 0)
    cache.free(first)
    lost = {(group, index) for group in range(groups.count) for index in range(12) if rng.random() < 0.1}
    for group, index in lost:
        del cache.pool._block_of[cache.pool._hash_of.pop(tables[group][index])]

    def can_go_on_after(blocks):
        end = blocks * BLOCK
        read = [(group, range(max(end + 1 - (window or end + 1), 0), end)) for group, window in enumerate(windows)]
        return not any((group, position // BLOCK) in lost for group, positions in read for position in positions)

    second = request_of(12 * BLOCK + 1)
    assert cache.admit(second) == BLOCK * max(filter(can_go_on_after, range(13)))
    cache.free(second)
    assert cache.pool.num_used == 0
