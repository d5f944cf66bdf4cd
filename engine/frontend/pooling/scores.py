"""Reads the scores of pairs from their generations.

A reranker has a generation for each pair. An embedding model has one for each query and then one for each document,
and a score is the cosine of two.
"""

import math
from collections.abc import Sequence

import numpy as np

from tune.engine.frontend.outputs.results import ScoringOutput, ScoringRequestOutput
from tune.engine.frontend.pooling.generation import PoolingGeneration


def scores_of(generations: Sequence[PoolingGeneration], num_pairs: int) -> list[float]:
    return [_score(parts) for parts in _by_pair(generations, num_pairs)]


def scoring_outputs(generations: Sequence[PoolingGeneration], num_pairs: int) -> list[ScoringRequestOutput]:
    return [
        ScoringRequestOutput(
            request_id=parts[-1].id,
            outputs=ScoringOutput(_score(parts)),
            prompt_token_ids=[token for each in parts for token in each.prompt_token_ids],
            num_cached_tokens=sum(each.num_cached_tokens for each in parts),
        )
        for parts in _by_pair(generations, num_pairs)
    ]


def _by_pair(generations: Sequence[PoolingGeneration], num_pairs: int) -> list[list[PoolingGeneration]]:
    queries = generations[:-num_pairs]
    if not queries:
        return [[pair] for pair in generations]
    return [[queries[index % len(queries)], document] for index, document in enumerate(generations[-num_pairs:])]


def _score(parts: Sequence[PoolingGeneration]) -> float:
    if len(parts) == 1:
        return float(parts[0].result()[0])
    query, document = (each.result().astype(np.float64) for each in parts)
    lengths = math.sqrt(float(query @ query) * float(document @ document))
    return float(query @ document) / max(lengths, 1e-24)
