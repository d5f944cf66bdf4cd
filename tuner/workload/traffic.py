"""The requests and arrival times that a workload stands for, at any rate."""

import itertools
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from msgspec.structs import replace

from tune.tuner.workload.arrivals import arrival_times
from tune.tuner.workload.dataset import Dataset
from tune.tuner.workload.sample import Sample

_MIN_WINDOW, _MAX_WINDOW = 100, 2000  # requests
_OUTPUT_WEIGHT = 4  # roughly what a token of output costs, in tokens of prompt


class Traffic(Protocol):
    """With one seed, every rate gets the same requests in the same pattern."""

    def samples(self, seed: int) -> Iterator[Sample]: ...

    def arrivals(self, qps: float, count: int, seed: int) -> list[float]: ...


@dataclass(frozen=True)
class Drawn:
    dataset: Dataset
    burstiness: float
    context_len: int | None

    def samples(self, seed: int) -> Iterator[Sample]:
        return self.dataset.draw(seed, self.context_len, from_anywhere=True)

    def arrivals(self, qps: float, count: int, seed: int) -> list[float]:
        return arrival_times(qps, self.burstiness, count, seed)


class Window:
    """Consecutive rows of a trace with their own gaps, played in a circle from a place that the seed picks."""

    def __init__(self, rows: Sequence[Sample]) -> None:
        self._rows = rows
        times = np.array([row.time_s for row in rows], float)
        self.start_s, self.end_s = float(times[0]), float(times[-1])
        self.qps = (len(rows) - 1) / (self.end_s - self.start_s)
        self.work = float(np.mean(list(map(_work, rows))))  # of a request
        self._gaps = np.append(np.diff(times), 1 / self.qps)

    def samples(self, seed: int) -> Iterator[Sample]:
        laps = (replace(row, repeat=lap) for lap in itertools.count() for row in self._rows)
        return itertools.islice(laps, self._first(seed), None)

    def arrivals(self, qps: float, count: int, seed: int) -> list[float]:
        gaps = np.resize(np.roll(self._gaps, -self._first(seed)), count - 1).clip(min=1e-9)
        return [0.0, *(gaps.cumsum() / gaps.sum() * (count - 1) / qps).tolist()]

    def _first(self, seed: int) -> int:
        return random.Random(seed).randrange(len(self._rows))

    def __str__(self) -> str:
        return f"{len(self._rows):,} requests from {self.start_s:,.0f} s to {self.end_s:,.0f} s ({self.qps:.3g}/s)"


@dataclass(frozen=True)
class Split:
    """The traffic that chooses the settings, and the traffic that tests them."""

    tuning: Traffic
    testing: Traffic
    peak_qps: float | None = None
    description: str | None = None
    lighter: float = 1.0  # how many of the testing requests make the work of one at the peak, if more than one

    def times_peak(self, tested_qps: float) -> float | None:
        return tested_qps / self.lighter / self.peak_qps if self.peak_qps else None


def _work(row: Sample) -> int:
    return row.input_len + _OUTPUT_WEIGHT * row.output_len


def split(dataset: Dataset, burstiness: float, context_len: int | None) -> Split:
    rows = list(dataset.replay(context_len)) if dataset.has_times else []
    if not rows or rows[0].time_s == rows[-1].time_s:
        drawn = Drawn(dataset, burstiness, context_len)
        next(drawn.samples(0))  # refuses a workload that does not fit the context
        return Split(drawn, drawn)
    size = min(len(rows) // 4, _MAX_WINDOW)
    if size < _MIN_WINDOW or not (starts := _heaviest_two(rows, size)):
        whole = Window(rows)
        return Split(
            whole,
            whole,
            whole.qps,
            f"The trace has no two peaks to keep apart, so all its {whole} serve both to tune and to certify.",
        )
    heaviest, other = (Window(rows[start : start + size]) for start in starts)
    return Split(
        heaviest,
        other,
        heaviest.qps,
        f"Tuning on the trace's heaviest window, {heaviest}; certifying on the next, {other}.",
        max(1.0, heaviest.work / other.work),
    )


def _heaviest_two(rows: Sequence[Sample], size: int) -> tuple[int, int] | None:
    """Returns where the two windows with the most work a second start. They share no row."""
    times = np.array([row.time_s for row in rows], float)
    work = np.cumsum([0, *(map(_work, rows))])
    spans = times[size - 1 :] - times[: len(rows) - size + 1]
    weights = (work[size:] - work[:-size]) / np.where(spans > 0, spans, np.inf)
    first = int(weights.argmax())
    weights[max(0, first - size + 1) : first + size] = 0
    return (first, int(weights.argmax())) if weights.any() else None
