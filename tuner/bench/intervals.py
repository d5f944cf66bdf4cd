"""How far a figure can be trusted, from how it varies over consecutive sections of its run.

Neighbouring requests share a queue, so they are no independent samples. Long sections nearly are.
"""

import itertools
import math
import statistics
from collections.abc import Sequence
from typing import TypeVar

import numpy as np

SECTIONS = 10
T = TypeVar("T")


def split(items: Sequence[T]) -> list[Sequence[T]]:
    bounds = sorted({len(items) * index // SECTIONS for index in range(SECTIONS + 1)})
    return [items[start:end] for start, end in itertools.pairwise(bounds)]


def rates_by_section(spans: Sequence[tuple[float, float]], amounts: Sequence[float], total_s: float) -> list[float]:
    """Spreads each amount over the span in which it was worked on, since requests tend to end together."""
    starts, ends = np.reshape(spans, (-1, 2)).T
    edges = np.linspace(0, total_s, SECTIONS + 1)[1:, None]
    done = (1 - (ends - edges) / np.maximum(ends - starts, 1e-9)).clip(0, 1) @ np.array(amounts, float)
    return [float(amount) * SECTIONS / total_s for amount in np.diff(done, prepend=0)]


def outlasts_its_spans(spans: Sequence[tuple[float, float]], total_s: float) -> bool:
    """Sections shorter than a request are copies of each other, and say nothing about a rate's noise."""
    return len(spans) >= SECTIONS and total_s >= SECTIONS * statistics.fmean(end - start for start, end in spans)


def margin_of_difference(a: Sequence[float], b: Sequence[float], confidence: float) -> float:
    """Returns half the width of Welch's interval."""
    from scipy import stats

    variances = [statistics.variance(values) / len(values) for values in (a, b)]
    if not sum(variances):
        return 0.0
    freedom = sum(variances) ** 2 / (variances[0] ** 2 / (len(a) - 1) + variances[1] ** 2 / (len(b) - 1))
    return float(stats.t.ppf((1 + confidence) / 2, freedom)) * math.sqrt(sum(variances))
