"""Prefill and decode replicas in simulation."""

from support.costs import scenario
from tune.tuner.bench.metrics import statistic


def test_a_split_keeps_long_prompts_out_of_the_gaps_and_delays_their_first_token():
    workload = "workload={input_len: 1000, output_len: 50}"
    plain, split = (
        scenario(workload, each, num_requests=60).run(0.5) for each in ("parallel.data=1", "disaggregation.prefill=1")
    )
    assert statistic(plain, "itl", 99) > 0.4 and statistic(split, "itl", 99) < 0.03
    # Alone: two steps for 993 tokens and one for the last 8, and transfers in between.
    assert 1.011 + 0.017 < min(each.chunks[0] - each.due for each in split) < 1.05
    assert {each.cached_tokens for each in split} == {0}
