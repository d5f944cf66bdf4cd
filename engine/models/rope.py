"""Rotary position embeddings."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from tune.engine.errors import ConfigError


def _llama3(frequencies: Tensor, parameters: Mapping[str, Any]) -> Tensor:
    """Slows the pairs that turn few times over the original context, and blends into those left alone."""
    turns = parameters["original_max_position_embeddings"] * frequencies / (2 * math.pi)
    low, high = parameters["low_freq_factor"], parameters["high_freq_factor"]
    kept = ((turns - low) / (high - low)).clamp(0, 1)
    return torch.lerp(frequencies / parameters["factor"], frequencies, kept)


_SCALINGS = {"default": lambda frequencies, _: frequencies, "llama3": _llama3}


@dataclass(frozen=True)
class Rope:
    frequencies: Tensor  # radians per position, for each pair of dimensions

    @classmethod
    def from_parameters(cls, parameters: Mapping[str, Any], head_size: int) -> Self:
        kind = parameters["rope_type"]
        if kind not in _SCALINGS:
            raise ConfigError(f"the rope type {kind!r} is not supported; supported: {', '.join(_SCALINGS)}")
        if parameters.get("partial_rotary_factor", 1) != 1:
            raise ConfigError("a partial_rotary_factor other than 1 is not supported")
        frequencies = 1 / parameters["rope_theta"] ** (torch.arange(0, head_size, 2).float() / head_size)
        return cls(_SCALINGS[kind](frequencies, parameters))

    def table(self, length: int) -> Tensor:
        """Returns [position, cosines then sines]."""
        angles = torch.outer(torch.arange(length).float(), self.frequencies).double().numpy()
        # Rounding from float64 hides the last-bit differences between vector and scalar loops, which would make a row
        # depend on the table's length. Not with torch: its first cos on several threads is now and then less exact.
        return torch.from_numpy(np.hstack([np.cos(angles), np.sin(angles)])).float()
