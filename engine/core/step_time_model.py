"""A model of how long a step takes, which a running engine fits to its own latest steps."""

import bisect
import math
from collections import defaultdict, deque

import numpy as np

from tune.engine.steps import StepWork

# Time is linear in a step's tokens between these sizes: nearly flat while reading the weights bounds it, then rising.
_KNOTS = (0, 4, 16, 64, 256)
_STEPS_PER_SIZE = 48  # are remembered for each power of two, so that many decodes do not push out the rare large steps
_MAX_STEPS_BETWEEN_FITS = 128
_STALL_RATIO = 1.25  # in a fit, a step that took longer than this many times its prediction weighs less
_PACE_GAIN = 0.05  # of one step, in the moving average of the machine's pace
_NUM_ERRORS = 1000  # of the latest steps with a prompt, from which the spread is taken
_MAX_SPREAD = 1.5


class StepTimeModel:
    """Predicts a step's seconds: a constant, a piecewise linear term in its tokens, and linear terms in the rest.

    The coefficients say what steps cost against each other, and are fitted now and then. The pace follows the speed of
    the machine from step to step. Before any step has been observed, every prediction is 0.
    """

    def __init__(self) -> None:
        self.largest_tokens = 0  # of the steps that it has seen
        self._pace = 1.0
        self._at_knot_s = [0.0] * len(_KNOTS)
        self._token_s = [0.0] * len(_KNOTS)  # from each knot on
        self._logit_s = 0.0
        self._key_s = 0.0
        self._pair_s = 0.0
        # By size: each step's work, and its seconds at a pace of 1.
        self._steps = defaultdict[int, deque[tuple[int, int, int, int, float]]](lambda: deque(maxlen=_STEPS_PER_SIZE))
        self._errors = deque[float](maxlen=_NUM_ERRORS)
        self._sorted_errors = [1.0]
        self._num_observed = 0
        self._next_fit = 1

    def seconds(self, tokens: int, logits: int, keys: float, pairs: float) -> float:
        at = bisect.bisect_right(_KNOTS, tokens) - 1
        tokens_s = self._at_knot_s[at] + (tokens - _KNOTS[at]) * self._token_s[at]
        return self._pace * (tokens_s + logits * self._logit_s + keys * self._key_s + pairs * self._pair_s)

    def spread(self, quantile: float) -> float:
        """Returns the multiple of its prediction within which this share of steps ends."""
        error = self._sorted_errors[int(quantile * len(self._sorted_errors))]
        return min(max(error, 1.0), _MAX_SPREAD)

    def observe(self, work: StepWork, seconds: float) -> None:
        is_new_size = work.tokens.bit_length() not in self._steps
        predicted_s = self.seconds(work.tokens, work.logits, work.keys, work.pairs)
        if predicted_s and not is_new_size:
            error = seconds / predicted_s
            if work.tokens > work.logits:  # only such a step is sized, and a short one is off by a larger share
                self._errors.append(error)
            self._pace *= 1 + _PACE_GAIN * (min(error, _STALL_RATIO) - 1)
        step = (work.tokens, work.logits, work.keys, work.pairs, seconds / self._pace)
        self._steps[work.tokens.bit_length()].append(step)
        self.largest_tokens = max(self.largest_tokens, work.tokens)
        self._num_observed += 1
        if is_new_size or self._num_observed >= self._next_fit:
            self._next_fit = self._num_observed + min(math.ceil(self._num_observed / 4), _MAX_STEPS_BETWEEN_FITS)
            self._fit()

    def _fit(self) -> None:
        table = np.array([step for steps in self._steps.values() for step in steps])
        seconds = table[:, 4]
        # The last slope reaches to any size, so it needs steps well beyond its knot.
        knots = np.array([knot for knot in _KNOTS if 2 * knot <= self.largest_tokens])
        ramps = np.clip(table[:, :1] - knots, 0, np.append(np.diff(knots), np.inf))
        features = np.hstack([ramps, np.ones((len(table), 1)), table[:, 1:4]])
        coefficients = _non_negative_fit(features, seconds, weights=1 / seconds)
        expected = features @ coefficients
        trust = np.minimum(_STALL_RATIO * expected / seconds, 1)
        coefficients = _non_negative_fit(features, seconds, weights=trust / np.maximum(expected, seconds.min()))

        *token_s, step_s, self._logit_s, self._key_s, self._pair_s = coefficients.tolist()
        self._token_s = token_s + token_s[-1:] * (len(_KNOTS) - len(token_s))
        self._at_knot_s = (step_s + np.append(0, np.diff(_KNOTS) * self._token_s[:-1]).cumsum()).tolist()
        self._sorted_errors = sorted(self._errors) or [1.0]


def _non_negative_fit(features: np.ndarray, targets: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Solves weighted least squares, leaving out the most negative coefficient until there is none.

    scipy's nnls would add a quarter of a second to an engine's start, and tens of MiB to its memory.
    """
    rows = features * weights[:, None]
    scale = np.maximum(rows.max(axis=0), 1e-12)
    rows /= scale
    gram = rows.T @ rows + 1e-9 * np.eye(len(scale))  # steps that are all alike leave it singular
    moments = rows.T @ (targets * weights)
    kept = list(range(len(scale)))
    while (solution := np.linalg.solve(gram[np.ix_(kept, kept)], moments[kept])).min() < 0:
        del kept[solution.argmin()]
    coefficients = np.zeros(len(scale))
    coefficients[kept] = solution / scale[kept]
    return coefficients
