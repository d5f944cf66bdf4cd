from torch import Tensor

from tune.kernels.quantized.format import WeightFormat
from tune.kernels.quantized.weight import QuantizedWeight


def search(name: str, matrix: Tensor, format: WeightFormat) -> QuantizedWeight:
    raise NotImplementedError
