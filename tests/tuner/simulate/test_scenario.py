"""Simulated capacities, against queueing theory."""

import numpy as np
import pytest

from support.costs import scenario
from tune.tuner.simulate.scenario import exact_statistic


@pytest.mark.slow
def test_one_at_a_time_it_is_an_md1_queue():
    """At load r and service time s, the mean time in that queue is s (1 + r / (2 - 2 r))."""
    settings = ["workload={input_len: 1, output_len: 2}", "scheduler.max_num_seqs=1", "slo.mean_e2e=30ms"]
    queue = scenario(*settings, num_requests=10_000)
    assert queue.saturated_qps == pytest.approx(50)
    assert queue.capacity(exact_statistic) == pytest.approx(25, rel=0.04)


@pytest.mark.slow
def test_the_rate_with_headroom_leaves_about_a_tenth_of_the_late_share():
    simulated = scenario("slo.p90_e2e=200ms", "workload.output_len=4", num_requests=3000)
    capacity = simulated.capacity(exact_statistic)
    late = [
        np.mean([r.ended - r.due > 0.2 for r in simulated.run(qps)])
        for qps in (capacity, simulated.rate_with_headroom(capacity))
    ]
    assert 0.08 < late[0] < 0.12 and 0.001 < late[1] < 0.012


def test_no_rate_meets_what_one_request_misses():
    assert scenario("slo.p99_e2e=100ms", num_requests=100).capacity() == 0
