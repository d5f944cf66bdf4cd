"""Which machine each worker runs on."""

from hypothesis import given, settings
from hypothesis import strategies as st

from tune.engine.config.schema import ParallelConfig
from tune.engine.runtime.nodes import worker_locations


@settings(derandomize=True, max_examples=200)
@given(st.integers(1, 3), st.integers(1, 4), st.integers(1, 5), st.data())
def test_a_stage_keeps_to_one_machine_and_no_machine_or_local_rank_is_left_empty(tensor, pipeline, replicas, data):
    nodes = data.draw(st.integers(1, pipeline * replicas))
    found = worker_locations([ParallelConfig(tensor=tensor, pipeline=pipeline)] * replicas, nodes)
    for replica in found:
        assert all(place.node == replica[rank - rank % tensor].node for rank, place in enumerate(replica))
        assert replicas < nodes or len({place.node for place in replica}) == 1
    for node in range(nodes):
        local_ranks = [place.local_rank for replica in found for place in replica if place.node == node]
        assert local_ranks and [(local_rank.index, local_rank.count) for local_rank in local_ranks] == [
            (i, len(local_ranks)) for i in range(len(local_ranks))
        ]
