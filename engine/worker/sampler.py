"""From a step's hidden states to its drawn tokens and log-probabilities, without waiting for the device."""

import itertools
from array import array
from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from tune.engine.protocol import ChunkResult, LogitsEdits, Step, StepResult, TokenScore
from tune.engine.worker.sampling_batch import SamplingBuffers
from tune.engine.worker.upload import send_together
from tune.kernels.device import Program
from tune.kernels.interface import LogitsEditBatch, Ops

# Takes a step, its draws, their logits and their tokens, and returns the tokens that count.
Review = Callable[[Step, SamplingBuffers, Tensor, Tensor], Tensor]
_AwaitedScores = Callable[[], list[TokenScore]]


class Sampler:
    """`head` gives the logits of the step's tokens at some indices. Under capture, `logits` has spare rows."""

    logits: Tensor

    def __init__(
        self,
        ops: Ops,
        draws: SamplingBuffers,
        head: Callable[[Tensor], Tensor],
        capture: Callable[[Program[Tensor], int], Program[Tensor]],
        review: Review | None = None,
    ) -> None:
        self._ops, self._device, self._draws, self._head = ops, ops.device, draws, head
        self._review = review
        self._compute_logits = capture(self._run_head, draws.capacity)
        self._draw = capture(lambda count: ops.sample(self.logits, draws.sampling(count)), draws.capacity)

    def sample(self, step: Step, steers: Mapping[int, LogitsEdits]) -> Callable[[], StepResult]:
        drawn = self._draw_all(step, steers) if self._draws.count else lambda: ([], {})
        prompts = self._score_prompts(step) if any(chunk.targets for chunk in step.chunks) else []

        def results() -> StepResult:
            (token_ids, scores), sampled, first = drawn(), [], 0
            for chunk in step.chunks:
                end = first + chunk.num_logits
                own_scores = [scores[draw] for draw in range(first, end)] if first in scores else None
                sampled.append(ChunkResult(token_ids[first:end], own_scores or None))
                first = end
            for index, parts in prompts:
                sampled[index].target_scores = [score for part in parts for score in part()]
            return sampled

        return results

    def _draw_all(
        self, step: Step, steers: Mapping[int, LogitsEdits]
    ) -> Callable[[], tuple[list[int], dict[int, TokenScore]]]:
        count, wanted = self._draws.count, self._draws.logprobs
        raw = self._compute_logits(count)
        if steers:
            raw = raw[:count].clone() if wanted.keys() & steers.keys() else raw
            self._ops.steer(self.logits, self._steering_batch(steers))
        token_ids = self._draw(count)[:count]
        if self._review:
            token_ids = self._review(step, self._draws, self.logits[:count], token_ids)
        self._draws.keep(token_ids)
        fetched = self._device.fetch([token_ids])
        if not wanted:
            return lambda: (fetched()[0], {})
        rows = self._integers(wanted)
        scores = self._score(raw, rows, token_ids.index_select(0, rows).clamp_(min=0), list(wanted.values()))
        return lambda: (fetched()[0], dict(zip(wanted, scores(), strict=True)))

    def _score_prompts(self, step: Step) -> list[tuple[int, list[_AwaitedScores]]]:
        """Comes after the draws, since it overwrites their indices."""
        prompts, first, most = [], 0, self._draws.capacity
        for index, chunk in enumerate(step.chunks):
            if targets := chunk.targets:
                top, starts = self._draws.prompt_logprobs[chunk.row], range(0, len(targets), most)
                prompts.append((index, [self._score_targets(first + i, targets[i : i + most], top) for i in starts]))
            first += len(chunk.token_ids)
        return prompts

    def _score_targets(self, first: int, targets: list[int], top: int) -> _AwaitedScores:
        rows = self._integers(range(len(targets)))
        self._draws.indices(len(targets)).copy_(rows + first)
        return self._score(self._compute_logits(len(targets)), rows, self._integers(targets), [top] * len(targets))

    def _score(self, logits: Tensor, rows: Tensor, targets: Tensor, tops: Sequence[int]) -> _AwaitedScores:
        found = self._ops.score(logits, rows, targets, max(tops))
        columns = self._device.fetch([found.logprobs, found.ranks, found.token_ids])
        return lambda: [
            TokenScore(logprobs[0], rank, ids[1 : 1 + top], logprobs[1 : 1 + top])
            for logprobs, rank, ids, top in zip(*columns(), tops, strict=True)
        ]

    def _run_head(self, count: int) -> Tensor:
        self.logits = self._head(self._draws.indices(count))
        return self.logits

    def _integers(self, values: Iterable[int]) -> Tensor:
        return self._device.send(np.fromiter(values, np.int32))

    def _steering_batch(self, steers: Mapping[int, LogitsEdits]) -> LogitsEditBatch:
        each, words = steers.values(), -(-self.logits.shape[1] // 32)
        masks, numbers = [steer.mask for steer in each if steer.mask], itertools.count()
        rows, mask_of, bits, edit_ends, token_ids, edits = send_together(
            self._device,
            [array("i", steers)],
            [array("i", [next(numbers) if steer.mask else -1 for steer in each])],
            masks,
            [array("i", itertools.accumulate(len(steer.token_ids) // 4 for steer in each))],
            [steer.token_ids for steer in each],
            [steer.edits for steer in each],
        )
        return LogitsEditBatch(
            rows, mask_of, bits.view(len(masks), words), edit_ends, token_ids, edits.view(torch.float32).view(-1, 3)
        )
