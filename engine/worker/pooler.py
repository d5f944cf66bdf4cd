"""Makes embeddings, or a classifier's logits, of final hidden states."""

import itertools
from array import array
from collections.abc import Callable

import torch
from torch import Tensor

from tune.engine.steps import Chunk, Step
from tune.kernels.device import Device


class Pooler:
    """Pools a text's hidden states into one vector, over as many chunks as the text takes, and then projects it.

    Sums run from token to token in float64, so the chunking changes nothing.
    """

    def __init__(self, mode: str, project: Callable[[Tensor], Tensor], device: Device, rows: int, width: int) -> None:
        self._mode = mode
        self._project = project
        self._device = device
        self._accumulated = torch.zeros(rows, width, dtype=torch.float64, device=device.place)  # by row

    def pool(self, step: Step, states: Tensor) -> Callable[[], dict[int, bytes]]:
        """Returns a function that waits for the embeddings of the tokens so far, by the chunk's index."""
        vectors: dict[int, Tensor] = {}  # [1 or the chunk's tokens, width]
        first = 0
        for index, chunk in enumerate(step.chunks):
            end = first + len(chunk.token_ids)
            if chunk.embeds_each_token:
                vectors[index] = states[first:end].float()
            elif chunk.embeds:
                vectors[index] = self._add_chunk(chunk, states[first:end]).float()[None]
            first = end
        projected = self._project(torch.cat(list(vectors.values())))
        sizes = {index: len(each) * projected.shape[1] for index, each in vectors.items()}
        fetched = self._device.fetch([projected.flatten()])

        def wait() -> dict[int, bytes]:
            values = iter(fetched()[0])
            return {index: array("f", itertools.islice(values, size)).tobytes() for index, size in sizes.items()}

        return wait

    def _add_chunk(self, chunk: Chunk, states: Tensor) -> Tensor:
        if self._mode == "lasttoken":
            return states[-1]
        accumulated = self._accumulated[chunk.row]
        if self._mode == "cls":
            return accumulated if chunk.start else accumulated.copy_(states[0])
        count = chunk.start + len(states)
        if self._mode == "weightedmean":
            weights = torch.arange(chunk.start + 1, count + 1, dtype=torch.float64, device=states.device)
            states = states * weights[:, None]
        # What earlier chunks have left counts as one more state, in front.
        states = torch.cat([accumulated[None], states]) if chunk.start else states.double()
        if self._mode == "max":
            return accumulated.copy_(states.amax(0))
        divisors: dict[str, float] = {
            "mean": count,
            "mean_sqrt_len_tokens": count**0.5,
            "weightedmean": count * (count + 1) / 2,
        }
        return accumulated.copy_(states.cumsum(0)[-1]) / divisors[self._mode]
