"""From a step's hidden states to its drawn tokens and log-probabilities."""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np
import torch
from numpy.typing import DTypeLike
from torch import Tensor

from tune.engine.protocol import ChunkResult, Sampled, Sampling, Steer, Step, TokenScore
from tune.kernels.interface import Ops, SamplingBatch, SteeringBatch
from tune.kernels.noise import noise_key

Program = Callable[[int], None]

# A prompt is scored at least this many rows at a time, since each pass reads the whole head.
_MIN_ROWS = 64


class Sampler:
    """`head` gives the logits of the step's tokens at some indices. Under capture, `logits` has spare rows."""

    logits: Tensor
    _token_ids: Tensor

    def __init__(
        self, ops: Ops, head: Callable[[Tensor], Tensor], capture: Callable[[Program, int], Program], max_requests: int
    ) -> None:
        self._ops, self._head = ops, head
        self._sampling_of_row = [Sampling()] * max_requests
        rows = max(max_requests, _MIN_ROWS)
        self._indices, self._top_k = np.zeros((2, rows), np.int32)
        self._temperature, self._min_p, self._top_p = np.zeros((3, rows), np.float32)
        self._noise_keys = np.zeros(rows, np.int64)
        self._compute_logits = capture(self._run_head, rows)
        self._draw = capture(self._run_draw, rows)

    def sample(self, step: Step, steers: Mapping[int, Steer]) -> Sampled:
        results, draws, first = [], list[Sampling](), 0
        indices: list[int] = []
        for chunk in step:
            if chunk.sampling is not None:
                self._sampling_of_row[chunk.row] = chunk.sampling
            sampling, length = self._sampling_of_row[chunk.row], len(chunk.token_ids)
            results.append(ChunkResult([]))
            if chunk.targets:
                results[-1].target_scores = self._score_targets(first, chunk.targets, sampling.prompt_logprobs or 0)
            for offset in range(length - chunk.num_logits, length):
                self._set_up_draw(len(draws), sampling, chunk.start + offset + 1)
                draws.append(sampling)
                indices.append(first + offset)
            first += length
        if not draws:
            return results

        token_ids, scores = self._draw_all(indices, draws, steers)
        first = 0
        for chunk, result in zip(step, results, strict=True):
            result.token_ids = token_ids[first : first + chunk.num_logits]
            if first in scores:
                result.scores = [scores[first + i] for i in range(chunk.num_logits)]
            first += chunk.num_logits
        return results

    def _set_up_draw(self, draw: int, sampling: Sampling, position: int) -> None:
        self._temperature[draw] = sampling.temperature
        if sampling.temperature:
            self._min_p[draw], self._top_k[draw], self._top_p[draw] = sampling.min_p, sampling.top_k, sampling.top_p
            self._noise_keys[draw] = noise_key(sampling.seed, sampling.choice, position)

    def _draw_all(
        self, indices: list[int], draws: list[Sampling], steers: Mapping[int, Steer]
    ) -> tuple[list[int], dict[int, TokenScore]]:
        count = len(draws)
        self._indices[:count] = indices
        self._compute_logits(count)
        wanted = {draw: sampling.logprobs for draw, sampling in enumerate(draws) if sampling.logprobs is not None}
        raw = self.logits
        if steers:
            raw = raw[:count].clone() if wanted.keys() & steers.keys() else raw
            self._ops.steer(self.logits, _steering_batch(steers, self.logits.shape[1]))
        self._draw(count)
        token_ids: list[int] = self._token_ids.tolist()[:count]
        if not wanted:
            return token_ids, {}
        scores = self._score(raw, list(wanted), [max(0, token_ids[draw]) for draw in wanted], list(wanted.values()))
        return token_ids, dict(zip(wanted, scores, strict=True))

    def _score_targets(self, first: int, targets: list[int], top: int) -> list[TokenScore]:
        scores = []
        for start in range(0, len(targets), len(self._indices)):
            some = targets[start : start + len(self._indices)]
            self._indices[: len(some)] = range(first + start, first + start + len(some))
            self._compute_logits(len(some))
            scores += self._score(self.logits, range(len(some)), some, [top] * len(some))
        return scores

    def _score(self, logits: Tensor, rows: Sequence[int], targets: list[int], tops: list[int]) -> list[TokenScore]:
        found = self._ops.score(logits, _integers(rows), _integers(targets), max(tops))
        columns = (found.logprobs.tolist(), found.ranks.tolist(), found.token_ids.tolist(), tops)
        return [
            TokenScore(logprobs[0], rank, ids[1 : 1 + top], logprobs[1 : 1 + top])
            for logprobs, rank, ids, top in zip(*columns, strict=True)
        ]

    def _run_head(self, count: int) -> None:
        self.logits = self._head(torch.from_numpy(self._indices[:count]))

    def _run_draw(self, count: int) -> None:
        settings = (self._temperature, self._min_p, self._top_k, self._top_p, self._noise_keys)
        sampling = SamplingBatch(*(torch.from_numpy(array[:count]) for array in settings))
        self._token_ids = self._ops.sample(self.logits, sampling)


def _integers(values: Iterable[int]) -> Tensor:
    return torch.from_numpy(np.fromiter(values, np.int32))


def _steering_batch(steers: Mapping[int, Steer], vocab_size: int) -> SteeringBatch:
    def joined(parts: Iterable[bytes], dtype: DTypeLike, *shape: int) -> Tensor:
        return torch.from_numpy(np.frombuffer(bytearray().join(parts), dtype).reshape(-1, *shape))

    words, each = -(-vocab_size // 32), steers.values()
    return SteeringBatch(
        rows=_integers(steers),
        masks=joined((steer.mask or b"\xff" * 4 * words for steer in each), np.int32, words),
        edit_ends=_integers(itertools.accumulate(len(steer.token_ids) // 4 for steer in each)),
        token_ids=joined((steer.token_ids for steer in each), np.int32),
        edits=joined((steer.edits for steer in each), np.float32, 3),
    )
