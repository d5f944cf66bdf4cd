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


def rates_by_section(times: Sequence[float], amounts: Sequence[float], span_s: float) -> list[float]:
    totals, _ = np.histogram(times, SECTIONS, (0, span_s), weights=amounts)
    return [float(total) * SECTIONS / span_s for total in totals]


def margin_of_difference(a: Sequence[float], b: Sequence[float], confidence: float) -> float:
    """Returns half the width of Welch's interval."""
    from scipy import stats

    variances = [statistics.variance(values) / len(values) for values in (a, b)]
    if not sum(variances):
        return 0.0
    freedom = sum(variances) ** 2 / (variances[0] ** 2 / (len(a) - 1) + variances[1] ** 2 / (len(b) - 1))
    return float(stats.t.ppf((1 + confidence) / 2, freedom)) * math.sqrt(sum(variances))
