"""Prefill and decode replicas in simulation."""

import pytest
from msgspec.structs import replace

from support.costs import calibration, scenario
from tune.engine.config.schema import EngineConfig
from tune.engine.kv_cache.groups import CacheGroups
from tune.engine.kv_cache.spec import FullAttention, RecurrentState
from tune.engine.protocol import NewRequest
from tune.tuner.bench.metrics import statistic
from tune.tuner.simulate.fleet_simulator import SimulatedFleet, SimulatedHardware


def test_a_split_keeps_long_prompts_out_of_the_gaps_and_delays_their_first_token():
    workload = "workload={input_len: 1000, output_len: 50}"
    plain, split = (
        scenario(workload, each, num_requests=60).run(0.5) for each in ("parallel.data=1", "disaggregation.prefill=1")
    )
    assert statistic(plain, "itl", 99) > 0.4 and statistic(split, "itl", 99) < 0.03
    # Alone: two steps for 993 tokens and one for the last 8, and transfers in between.
    assert 1.011 + 0.017 < min(each.chunks[0] - each.due for each in split) < 1.05
    assert {each.cached_tokens for each in split} == {0}


@pytest.mark.parametrize(
    ("paged", "blocks"), [((FullAttention(),), 62 + 10), ((), 10)], ids=["hybrid", "only recurrent"]
)
def test_a_recurrent_state_is_handed_over_and_takes_its_time_in_the_store(paged, blocks):
    info = replace(calibration().info, groups=CacheGroups((*paged, RecurrentState(pages=10))))
    block_bytes = info.cache_bytes // info.num_blocks
    hardware = SimulatedHardware(info, lambda _: lambda work: 1e-6, store_call_s=0.0, store_bytes_per_s=block_bytes)
    arrivals = []
    config = EngineConfig.of("a/b", {"disaggregation": {"prefill": 1}})
    fleet = SimulatedFleet(config, hardware, lambda now, _: arrivals.append(now))
    fleet.send(NewRequest("a", [1] * 1000, 1))
    fleet.run_until()
    loads = {each.role: each.core.load for each in fleet.replicas.values()}
    assert (loads["prefill"].computed_tokens, loads["decode"].computed_tokens) == (993, 8)
    assert loads["prefill"].saved_tokens == loads["decode"].loaded_tokens == 992
    assert arrivals == [pytest.approx(2 * blocks, abs=0.01)]  # a second for each block, in and out
