"""Beam search, as transformers does it without early stopping.

Each round asks the core for the likeliest next tokens of every beam. The prefix cache holds the beams.
"""

import heapq
import itertools
from collections.abc import Iterator
from typing import NamedTuple

from msgspec.structs import replace

from tune.engine.frontend.outputs.generation import Generation, Task
from tune.engine.frontend.text.tokenizer import Tokenizer
from tune.engine.protocol import CoreRequest, NewTokens, Sampling, TokenScore


class _Beam(NamedTuple):
    logprob: float
    token_ids: tuple[int, ...]
    scores: tuple[TokenScore, ...]


class BeamSearch(Generation):
    def __init__(self, task: Task, tokenizer: Tokenizer, vocab_size: int) -> None:
        super().__init__(task, tokenizer)
        self._width, self._stop_ids = task.params.n, task.request.stop_token_ids
        enough = self._width + len(self._stop_ids)  # for a full set of beams to go on
        self._fan_out = min(vocab_size, max(enough, task.params.num_logprobs or 0))
        self._beams = [_Beam(0.0, (), ())]
        self._next_scores: dict[int, TokenScore] = {}
        self._ended: list[_Beam] = []

    def start(self) -> list[CoreRequest]:
        request, orders = self.task.request, list[CoreRequest]()
        self._in_core.update(range(len(self._beams)))
        for index, beam in enumerate(self._beams):
            prompt_logprobs = None if beam.token_ids else request.sampling.prompt_logprobs
            asked = replace(
                request,
                request_id=f"{self.id}-{index}",
                prompt_token_ids=[*self.prompt_token_ids, *beam.token_ids],
                max_tokens=1,
                sampling=Sampling(logprobs=self._fan_out, prompt_logprobs=prompt_logprobs),
            )
            orders.append(asked)
        return orders

    def _take(self, index: int, new: NewTokens, first: bool) -> list[CoreRequest]:
        assert new.scores
        self._in_core.remove(index)
        self._next_scores[index] = new.scores[0]
        if self._in_core:
            return []
        self._extend()
        settled = len(self._ended) == self._width and all(
            self._merit(beam) <= self._merit(self._ended[-1]) for beam in self._beams
        )
        if self._beams and not settled:
            return self.start()
        for choice, beam in zip(self.choices, self._ended, strict=False):
            choice.push(beam.token_ids, beam.scores, "stop" if beam.token_ids[-1] in self._stop_ids else "length")
        return self.end("length")

    def _extend(self) -> None:
        """A candidate that ends counts only if it is among the best; the best of the others go on."""
        parents, self._beams = self._beams, []
        candidates = heapq.merge(*(self._candidates(index, beam) for index, beam in enumerate(parents)))
        for rank, (_, index, place) in enumerate(itertools.islice(candidates, self._width * (1 + len(self._stop_ids)))):
            parent, found = parents[index], self._next_scores[index]
            is_last = len(parent.token_ids) + 1 >= self.task.request.max_tokens
            if found.top_token_ids[place] not in self._stop_ids and not is_last:
                self._beams.append(self._child(parent, found, place))
            elif rank < self._width:
                self._ended.append(self._child(parent, found, place))
            elif is_last:
                break
            if len(self._beams) == self._width:
                break
        self._ended = sorted(self._ended, key=self._merit, reverse=True)[: self._width]

    def _candidates(self, index: int, beam: _Beam) -> Iterator[tuple[float, int, int]]:
        """Yields the ways in which a beam can go on, the likeliest first."""
        for place, logprob in enumerate(self._next_scores[index].top_logprobs):
            yield -(beam.logprob + logprob), index, place

    def _child(self, parent: _Beam, found: TokenScore, place: int) -> _Beam:
        logprob, top = found.top_logprobs[place], self.task.params.num_logprobs or 0
        score = TokenScore(logprob, place + 1, found.top_token_ids[:top], found.top_logprobs[:top])
        return _Beam(parent.logprob + logprob, (*parent.token_ids, found.top_token_ids[place]), (*parent.scores, score))

    def _merit(self, beam: _Beam) -> float:
        return float(beam.logprob / len(beam.token_ids) ** self.task.params.length_penalty)
