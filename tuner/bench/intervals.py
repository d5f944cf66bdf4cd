"""Confidence intervals by the method of batch means: from how a figure varies over consecutive sections of its run.

Neighbouring requests share a queue, so they are not independent samples. Long sections nearly are.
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
    """Cuts a run into SECTIONS parts of about equal length, or into fewer if it has too few items."""
    bounds = sorted({len(items) * index // SECTIONS for index in range(SECTIONS + 1)})
    return [items[start:end] for start, end in itertools.pairwise(bounds)]


def rates_by_section(spans: Sequence[tuple[float, float]], amounts: Sequence[float], total_s: float) -> list[float]:
    """Returns the amount per second in each section of a run.

    Each request's amount is spread evenly over its (start, end) span, since requests tend to end together.
    """
    starts, ends = np.reshape(spans, (-1, 2)).T
    section_ends = np.linspace(0, total_s, SECTIONS + 1)[1:, None]
    share_done = (1 - (ends - section_ends) / np.maximum(ends - starts, 1e-9)).clip(0, 1)  # [sections, requests]
    done = share_done @ np.array(amounts, float)
    return [float(amount) * SECTIONS / total_s for amount in np.diff(done, prepend=0)]


def has_independent_sections(spans: Sequence[tuple[float, float]], total_s: float) -> bool:
    """Says whether a run is long enough for its sections to show a rate's noise.

    Sections that are shorter than a request are copies of each other.
    """
    return len(spans) >= SECTIONS and total_s >= SECTIONS * statistics.fmean(end - start for start, end in spans)


def margin_of_difference(a: Sequence[float], b: Sequence[float], confidence: float) -> float:
    """Returns half the width of Welch's confidence interval for the difference of two means."""
    from scipy import stats

    variances = [statistics.variance(values) / len(values) for values in (a, b)]
    if not sum(variances):
        return 0.0
    degrees_of_freedom = sum(variances) ** 2 / (variances[0] ** 2 / (len(a) - 1) + variances[1] ** 2 / (len(b) - 1))
    return float(stats.t.ppf((1 + confidence) / 2, degrees_of_freedom)) * math.sqrt(sum(variances))
