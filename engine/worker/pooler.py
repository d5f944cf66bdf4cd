"""Makes embeddings of final hidden states."""

from array import array
from collections.abc import Callable

import torch
from torch import Tensor

from tune.engine.protocol import Chunk, Step
from tune.kernels.device import Device


class Pooler:
    """Each row gathers its request's chunks. Sums run from token to token in float64, so chunking changes nothing."""

    def __init__(self, mode: str, device: Device, rows: int, width: int) -> None:
        self._mode, self._device = mode, device
        self._so_far = torch.zeros(rows, width, dtype=torch.float64, device=device.place)

    def pool(self, step: Step, states: Tensor) -> Callable[[], dict[int, bytes]]:
        """The function that it returns waits for the embeddings so far, by the chunk's index."""
        vectors, first = dict[int, Tensor](), 0
        for index, chunk in enumerate(step.chunks):
            if chunk.embeds:
                vectors[index] = self._take(chunk, states[first : first + len(chunk.token_ids)]).float()
            first += len(chunk.token_ids)
        fetched = self._device.fetch([torch.stack(list(vectors.values()))])
        return lambda: {index: array("f", each).tobytes() for index, each in zip(vectors, fetched()[0], strict=True)}

    def _take(self, chunk: Chunk, states: Tensor) -> Tensor:
        so_far, count = self._so_far[chunk.row], chunk.start + len(states)
        if self._mode == "lasttoken":
            return states[-1]
        if self._mode == "weightedmean":
            states = (
                states * torch.arange(chunk.start + 1, count + 1, dtype=torch.float64, device=states.device)[:, None]
            )
        states = torch.cat([so_far[None], states]) if chunk.start else states.double()
        if self._mode in ("cls", "max"):
            return so_far.copy_(states[0] if self._mode == "cls" else states.amax(0))
        divisors: dict[str, float] = {
            "mean": count,
            "mean_sqrt_len_tokens": count**0.5,
            "weightedmean": count * (count + 1) / 2,
        }
        return so_far.copy_(states.cumsum(0)[-1]) / divisors[self._mode]
