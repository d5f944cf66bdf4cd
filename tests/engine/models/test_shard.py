"""How attention heads are shared out among tensor-parallel ranks."""

from hypothesis import given, settings
from hypothesis import strategies as st

from tune.engine.models.spec.shard import Shard


@settings(derandomize=True, max_examples=200)
@given(st.integers(1, 8), st.integers(1, 8), st.data())
def test_each_query_head_lies_on_one_rank_beside_its_kv_head(kv_heads, group, data):
    ranks = data.draw(st.integers(1, kv_heads * group))
    parts = [Shard(rank=rank, ranks=ranks).heads(kv_heads * group, kv_heads) for rank in range(ranks)]
    assert [head for heads, _ in parts for head in heads] == list(range(kv_heads * group))
    for heads, own in parts:
        assert heads and [own[index * len(own) // len(heads)] for index in range(len(heads))] == [
            h // group for h in heads
        ]
