"""The sampler's filters in plain torch."""

import math
from collections.abc import Iterator

from torch import Tensor
from torch.nn import functional

from tune.kernels.interface import SamplingBatch


def _filtered_logits(logits: Tensor, temperature: float, min_p: float, top_k: int, top_p: float) -> Tensor:
    """Returns one row's logits over the temperature, with minus infinity for the tokens that a filter drops."""
    if temperature == 0:
        return functional.one_hot(logits.argmax(), len(logits)).double().log()
    scores = (logits.double() - logits.max()) / temperature
    ordered = scores[scores.exp() >= min_p].sort(descending=True).values
    if 0 < top_k < len(ordered):
        ordered = ordered[ordered >= ordered[top_k - 1]]
    if top_p < 1:
        shares = ordered.softmax(0)
        ordered = ordered[: max(1, int((shares.cumsum(0) - shares < top_p).sum()))]
    return scores.masked_fill(scores < ordered[-1], -math.inf)


def filtered_rows(logits: Tensor, sampling: SamplingBatch) -> Iterator[Tensor | None]:
    """Yields the filtered logits of each row, or None if its highest logit is not finite."""
    settings = (each.tolist() for each in (sampling.temperature, sampling.min_p, sampling.top_k, sampling.top_p))
    for row, *its_settings in zip(logits, *settings, strict=True):
        yield _filtered_logits(row, *its_settings) if row.max().isfinite() else None
