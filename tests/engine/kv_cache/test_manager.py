"""Cache groups and their managers, without a scheduler."""

import random
from dataclasses import replace

import pytest

from support.fake_model import BLOCK, FAKE_INFO
from tune.engine.core.request import Request, ServiceOrder
from tune.engine.kv_cache.groups import CacheGroups
from tune.engine.kv_cache.manager import KvCacheManager
from tune.engine.kv_cache.spec import CacheSpec, FullAttention, NoCache, SharedCacheSpec, SlidingWindow, StateSpec
from tune.engine.protocol import NewRequest
from tune.kernels.state_layout import ConvolutionShape, ScanShape

FULL, SLIDING = FullAttention(), SlidingWindow(6)


def specs(*kinds):
    return [CacheSpec(kind=kind, kv_heads=2, head_size=8, dtype="bfloat16") for kind in kinds]


def request_of(length):
    return Request(NewRequest("a", list(range(length)), 1), ServiceOrder(0, 0, 0), FAKE_INFO)


def places(groups, layers, stage=None):
    """Returns each layer's group and tensor."""
    return [slot and slot[:2] for slot in groups.layout(layers, stage or range(len(layers)), 16).slots]


def test_layers_are_dealt_into_groups_of_one_kind_that_share_tensors():
    layers = specs(SLIDING, SLIDING, FULL, SLIDING, SLIDING, FULL)
    groups = CacheGroups.of(layers, 16)
    assert groups.kinds == (FULL, SLIDING, SLIDING)
    assert places(groups, layers) == [(1, 0), (2, 0), (0, 0), (1, 1), (2, 1), (0, 1)]
    assert places(groups, layers, range(4, 6)) == [(2, 0), (0, 0)]
    assert groups.layout(layers, range(6), 16).block_bytes == 2 * (2 * 16 * 2 * 8 * 2)


def test_windows_that_are_not_freed_count_as_full_attention():
    layers = specs(SLIDING, FULL, SLIDING)
    groups = CacheGroups.of(layers, 16, frees_windows=False)
    assert groups.kinds == (FULL,) and places(groups, layers) == [(0, 0), (0, 1), (0, 2)]


def test_an_encoders_layers_all_use_one_tensor():
    layers = specs(*[NoCache()] * 5)
    assert places(CacheGroups.of(layers, 16), layers) == [(0, 0)] * 5


def test_small_pages_share_a_tensor_and_a_layer_may_read_anothers():
    (small,), (large,) = specs(FULL), [replace(each, kv_heads=4) for each in specs(SLIDING)]
    layers = [large, small, large, small, None, SharedCacheSpec(3)]
    groups = CacheGroups.of(layers, 16)
    layout = groups.layout(layers, range(6), 16)
    assert groups.kinds == (FULL, SLIDING, SLIDING) and layout.page_bytes == [2048]
    assert [layout.slots[layer].span for layer in (1, 3)] == [range(1024), range(1024, 2048)]
    assert layout.slots[4:] == [None, layout.slots[3]]


def test_a_recurrent_state_is_cut_into_pages_of_the_keys_tensors():
    """These are the sizes of Qwen3.5-27B, whose scans have 144 MiB."""
    scan = ScanShape(heads=48, head_size=128, groups=16, key_size=128)
    state = StateSpec(ConvolutionShape(channels=10240, taps=4), scan)
    layers = [state, state, state, CacheSpec(kind=FULL, kv_heads=4, head_size=256, dtype="bfloat16")] * 16
    groups = CacheGroups.of(layers, 16)
    layout = groups.layout(layers, range(64), 16)
    assert layout.page_bytes == [64 << 10] * 16
    assert 144 < groups.state.blocks * layout.block_bytes / 2**20 < 1.1 * 144
    of_states = [slot for slot in layout.slots if slot.group == 1]
    assert len({(slot.tensor, slot.first_entry) for slot in of_states}) == 48
    assert all(len(slot.span) * groups.state.pages >= 4 * state.floats(1) for slot in of_states)
    # A stage without attention gets tensors of its own.
    assert len(groups.layout(layers, range(3), 16).page_bytes) == 1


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
