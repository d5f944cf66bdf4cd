"""How long the engine takes for a step, fitted to real ones."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Self

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from tune.engine.protocol import StepWork, TimedStep

Floats = NDArray[np.float64]

# Time is linear between these sizes: nearly flat while the weights' traffic bounds it, and then rising.
_TOKEN_KNOTS = (1, 2, 4, 6, 8, 12, 16, 32, 64, 128, 256)
_LOGIT_KNOTS = (0, 1, 4, 16)
_SMOOTHING = 0.3  # as much as this many steps say that neighbouring slopes are equal
_OUTLIER = 0.2  # a step that is further off, as a share of its time, weighs less
_MAX_SLOTS = 20_000
_MOMENT_SLOTS, _ONE_OFF_SHARE = 20, 0.05


def _ramps(sizes: Floats, knots: Sequence[int]) -> Floats:
    """Returns how much of each size lies between one knot and the next."""
    return np.asarray(np.clip(sizes[:, None] - np.array(knots), 0, np.append(np.diff(knots), np.inf)))


def _columns(works: Sequence[StepWork], token_knots: Sequence[int], logit_knots: Sequence[int]) -> Floats:
    table = np.array([(w.tokens, w.logits, 1, w.admitted, w.keys, w.pairs) for w in works], float)
    return np.hstack([_ramps(table[:, 0], token_knots), _ramps(table[:, 1], logit_knots), table[:, 2:]])


class CostModel(Struct, frozen=True, dict=True):
    """The steps were timed while they served HTTP, so they include what the API server and a client take from them.

    `pace` is what the fit leaves: how much slower than predicted the machine ran, in each `slot_s` of work.
    Playing it back gives a simulation the machine's own jitter and drift.
    """

    token_knots: list[int]
    token_s: list[float]
    logit_knots: list[int]
    logit_s: list[float]
    step_s: float
    admission_s: float
    key_s: float
    pair_s: float
    slot_s: float
    pace: list[float]

    @classmethod
    def fit(cls, steps: Sequence[TimedStep], slowness: Sequence[float] = (1.0,)) -> Self:
        """`slowness` is what is known of the machine at each step. It goes into the pace, and not into the terms."""
        works, seconds = [step.work for step in steps], np.array([step.seconds for step in steps])
        token_knots = _within(_TOKEN_KNOTS, max(work.tokens for work in works))
        logit_knots = _within(_LOGIT_KNOTS, max(work.logits for work in works))
        columns = _columns(works, token_knots, logit_knots)
        terms = _solve(columns, seconds / np.array(slowness), token_knots)
        predicted = np.maximum(columns @ terms, 1e-6)
        slot_s = max(float(np.median(predicted)), float(predicted.sum()) / _MAX_SLOTS)
        edges = np.arange(0, predicted.sum() * (1 + 1e-9), slot_s)
        pace = np.diff(np.interp(edges, np.append(0, predicted.cumsum()), np.append(0, seconds.cumsum()))) / slot_s
        token_s, logit_s, (step_s, admission_s, key_s, pair_s) = (
            part.tolist() for part in np.split(terms, [len(token_knots), -4])
        )
        return cls(
            token_knots,
            token_s,
            logit_knots,
            logit_s,
            step_s,
            admission_s,
            key_s,
            pair_s,
            slot_s,
            _without_one_offs(pace).round(3).tolist(),
        )

    @property
    def timed_s(self) -> float:
        return self.slot_s * len(self.pace)

    @functools.cached_property
    def predict(self) -> Callable[[StepWork], float]:
        """Gives the time of a step, before the pace."""

        @functools.cache
        def of_sizes(tokens: int, logits: int) -> float:
            row = _columns([StepWork(tokens, logits, 0, 0, 0)], self.token_knots, self.logit_knots)[0]
            return float(row[:-3] @ [*self.token_s, *self.logit_s, self.step_s])

        admission_s, key_s, pair_s = self.admission_s, self.key_s, self.pair_s
        return lambda w: of_sizes(w.tokens, w.logits) + w.admitted * admission_s + w.keys * key_s + w.pairs * pair_s

    def timer(self, position: int) -> Callable[[StepWork], float]:
        """Returns the times of successive steps, as the pace goes round from a slot."""
        predict, slot_s, pace, elapsed, count = self.predict, self.slot_s, self.pace, self._elapsed, len(self.pace)
        at = float(position % count)
        before = elapsed[int(at)]

        def time_of(work: StepWork) -> float:
            nonlocal at, before
            at += predict(work) / slot_s
            laps, slot = divmod(int(at), count)
            start, before = before, laps * elapsed[count] + elapsed[slot] + at % 1 * pace[slot]
            return (before - start) * slot_s

        return time_of

    @functools.cached_property
    def _elapsed(self) -> list[float]:
        return [0.0, *itertools.accumulate(self.pace)]

    def slowness(self, steps: Sequence[TimedStep]) -> float:
        """Returns how much longer some real steps took than they would in a simulation."""
        predicted = sum(map(self.predict, (step.work for step in steps))) * float(np.mean(self.pace))
        return sum(step.seconds for step in steps) / predicted if steps else 1.0


def _without_one_offs(pace: Floats) -> Floats:
    """Levels the slowest moments. Played in a circle, a stall that fell into these few seconds would recur without end.

    If such stalls do recur, the certification finds out and lowers the rate. It could not find out the opposite.
    """
    moments = np.array_split(pace, max(1, len(pace) // _MOMENT_SLOTS))
    most = np.quantile([moment.mean() for moment in moments], 1 - _ONE_OFF_SHARE, method="lower")
    return np.concatenate([moment if moment.mean() <= most else np.full(len(moment), most) for moment in moments])


def _within(knots: Sequence[int], largest: int) -> list[int]:
    """The last slope reaches to any size, so it has to rest on a wide stretch of measured ones."""
    return [knot for knot in knots if 2 * knot <= largest] or [knots[0]]


def _solve(columns: Floats, seconds: Floats, token_knots: Sequence[int]) -> Floats:
    """Least squares with no negative term, reweighted so that stalls end up in the pace and not in the fit."""
    from scipy.optimize import nnls

    bends = np.zeros((len(token_knots) - 1, columns.shape[1]))
    for index, knot in enumerate(token_knots[1:]):
        bends[index, index : index + 2] = np.array([1, -1]) * knot * (_SMOOTHING / np.median(seconds)) ** 0.5
    scale, expected, trust = np.maximum(columns.max(axis=0), 1), seconds, np.ones_like(seconds)
    for _ in range(4):
        weights = np.sqrt(trust / expected)
        rows, targets = np.vstack([columns * weights[:, None], bends]), np.append(seconds * weights, [0] * len(bends))
        terms: Floats = nnls(rows / scale, targets, maxiter=1000)[0] / scale
        expected = np.maximum(columns @ terms, 1e-6)
        trust = _OUTLIER / np.maximum(np.abs(seconds / expected - 1), _OUTLIER)
    return terms
