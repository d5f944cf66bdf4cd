"""Rejection sampling for speculative decoding, from any backend's ops and without waiting for the device.

It changes the token that the target has sampled in a draft's place: to the draft itself if that is accepted, or else to
a token from the residual distribution. The core then compares sampled tokens with drafts, as it always does. Below, `p`
is the target's distribution and `q` the drafter's.
"""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tune.engine.config.schema import EngineConfig
from tune.engine.steps import Step
from tune.engine.worker.sampling_batch import SamplingBuffers
from tune.kernels import noise
from tune.kernels.interface import Ops, SamplingBatch


def accepts(p: Tensor, q: Tensor, uniform: Tensor) -> Tensor:
    """Accepts a draft with probability min(1, p / q)."""
    return uniform * q < p


def left_over(p: Tensor, q: Tensor) -> Tensor:
    """Returns the residual distribution, not normalised. It overwrites `p`."""
    return p.sub_(q).clamp_(min=0)


class RejectionSampler:
    """Two reviews: `record` for the drafter's sampler, and `verify` for the target's."""

    def __init__(self, config: EngineConfig, ops: Ops, vocab_size: int) -> None:
        self._ops = ops
        self._device = ops.device
        self._most_drafts = config.speculative.most_drafts
        slots = config.scheduler.max_num_seqs * self._most_drafts
        self._draft_probabilities = ops.device.reserve((slots, vocab_size), torch.float32)

    def record(self, step: Step, samples: SamplingBuffers, logits: Tensor, token_ids: Tensor) -> Tensor:
        """Keeps the distributions that the drafter has sampled from."""
        if samples.is_random.any():
            probabilities = self._ops.probabilities(logits, samples.sampling(samples.count))
            self._draft_probabilities[self._slots(samples, slice(None))] = probabilities
        return token_ids

    def verify(self, step: Step, samples: SamplingBuffers, logits: Tensor, token_ids: Tensor) -> Tensor:
        """Returns the target's tokens, with each draft accepted or replaced. Greedy ones need no change."""
        # The draft in each sample's place, or -1 for the sample after a chunk's last draft.
        in_place = [draft for chunk in step.chunks if chunk.num_logits for draft in (*chunk.drafts, -1)]
        all_drafts = np.array(in_place, np.int64)
        chosen = np.flatnonzero((all_drafts >= 0) & samples.is_random)
        if not len(chosen):
            return token_ids
        indices = self._device.send(chosen)
        drafts = self._device.send(all_drafts[chosen])
        uniform = self._device.send(noise.uniforms(samples.noise_keys[chosen]))
        settings = vars(samples.sampling(samples.count)).values()
        sampling = SamplingBatch(*(each.index_select(0, indices) for each in settings))
        p = self._ops.probabilities(logits.index_select(0, indices), sampling)
        q = self._draft_probabilities.index_select(0, self._slots(samples, chosen))
        is_accepted = accepts(p.gather(1, drafts[:, None])[:, 0], q.gather(1, drafts[:, None])[:, 0], uniform)

        ones = torch.ones_like(uniform)
        unfiltered = SamplingBatch(
            temperature=ones, min_p=0 * ones, top_k=0 * sampling.top_k, top_p=ones, noise_keys=sampling.noise_keys
        )
        others = self._ops.sample(left_over(p, q).log_(), unfiltered)
        # Nothing is left over if p and q differ only by rounding, or if the target could sample nothing.
        others = torch.where(others < 0, token_ids.index_select(0, indices), others)
        return token_ids.index_copy(0, indices, torch.where(is_accepted, drafts.int(), others))

    def _slots(self, samples: SamplingBuffers, which: NDArray[np.intp] | slice) -> Tensor:
        """Returns where the distributions of some samples are kept: each request has a ring, indexed by position."""
        most = self._most_drafts
        return self._device.send(samples.rows[which] * most + samples.positions[which] % most)
