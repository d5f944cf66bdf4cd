"""Classic rejection sampling, from any backend's ops and without waiting for the device.

It changes what the target draws in a draft's place: the draft itself if that is accepted, or else a token from what is
left. The core then compares draws and drafts as it always does.
"""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tune.engine.config.schema import EngineConfig
from tune.engine.protocol import Step
from tune.engine.worker.sampling_batch import SamplingBuffers
from tune.kernels import noise
from tune.kernels.interface import Ops, SamplingBatch


def accepts(p: Tensor, q: Tensor, uniform: Tensor) -> Tensor:
    """With probability min(1, p / q)."""
    return uniform * q < p


def left_over(p: Tensor, q: Tensor) -> Tensor:
    return p.sub_(q).clamp_(min=0)


class Rejection:
    def __init__(self, config: EngineConfig, ops: Ops, vocab_size: int) -> None:
        self._ops, self._device, self._most = ops, ops.device, config.speculative.most_drafts
        # The distribution that each request's drafts came from, by position.
        self._drafted = ops.device.reserve((config.scheduler.max_num_seqs * self._most, vocab_size), torch.float32)

    def note(self, step: Step, draws: SamplingBuffers, logits: Tensor, token_ids: Tensor) -> Tensor:
        """Reviews the drafter's draws."""
        if draws.is_random.any():
            self._drafted[self._slots(draws, slice(None))] = self._ops.probabilities(
                logits, draws.sampling(draws.count)
            )
        return token_ids

    def verify(self, step: Step, draws: SamplingBuffers, logits: Tensor, token_ids: Tensor) -> Tensor:
        """Reviews the target's draws. A greedy one needs no change."""
        # What each draw's chunk has in its place: a draft, or after the last of them nothing.
        following = np.array(
            [t for c in step.chunks if c.num_logits for t in (*c.token_ids[1 : c.num_logits], -1)], np.int64
        )
        if not len(chosen := np.flatnonzero((following >= 0) & draws.is_random)):
            return token_ids
        at, drafts = self._device.send(chosen), self._device.send(following[chosen])
        uniform = self._device.send(noise.uniforms(draws.noise_keys[chosen]))
        sampling = SamplingBatch(*(each.index_select(0, at) for each in vars(draws.sampling(draws.count)).values()))
        p = self._ops.probabilities(logits.index_select(0, at), sampling)
        q = self._drafted.index_select(0, self._slots(draws, chosen))
        is_accepted = accepts(p.gather(1, drafts[:, None])[:, 0], q.gather(1, drafts[:, None])[:, 0], uniform)

        ones = torch.ones_like(uniform)
        as_it_is = SamplingBatch(ones, 0 * ones, 0 * sampling.top_k, ones, sampling.noise_keys)
        others = self._ops.sample(left_over(p, q).log_(), as_it_is)
        # Nothing is left over if p and q differ only by rounding, or if the target could draw nothing.
        others = torch.where(others < 0, token_ids.index_select(0, at), others)
        return token_ids.index_copy(0, at, torch.where(is_accepted, drafts.int(), others))

    def _slots(self, draws: SamplingBuffers, which: NDArray[np.intp] | slice) -> Tensor:
        return self._device.send(draws.rows[which] * self._most + draws.positions[which] % self._most)
