"""Random weights, for `load_format: dummy`."""

import math
import zlib

import torch

from tune.engine.models.loading.weights import LoadProgress, Weights
from tune.engine.models.spec.quantization import Quantization
from tune.kernels.quantized.samples import random_weight
from tune.kernels.quantized.weight import Weight


class RandomWeights(Weights):
    """Random weights, in the formats that a checkpoint with this `quantization` would have.

    The rows of a matrix are overlapping windows of one random vector, so 8B weights take seconds.
    """

    def __init__(
        self,
        dtype: torch.dtype,
        device: torch.device,
        quantization: Quantization | None = None,
        progress: LoadProgress | None = None,
    ) -> None:
        super().__init__(progress)
        self._dtype = dtype
        self._device = device
        self._quantization = quantization

    def _read(self, name: str, shape: tuple[int, ...]) -> Weight:
        if name.endswith("norm.weight"):
            return torch.ones(shape)
        generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
        format = self._quantization.format_of(name) if self._quantization and len(shape) == 2 else None
        if format:
            return random_weight(format, shape[0], shape[1], generator)
        values = torch.randn(sum(shape), generator=generator) / math.sqrt(shape[-1])
        return values.to(self._device, self._dtype).as_strided(shape, [1] * len(shape))

    def skip(self, prefixes: tuple[str, ...]) -> None:
        pass

    def finish(self, unused: tuple[str, ...]) -> None:
        pass
