"""The stored tensors of one quantized module. Each is checked as it is taken, and refused by name."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NoReturn

import torch
from torch import Tensor

from tune.engine.errors import ConfigError


class ModuleTensors:
    """Opens a module's tensors by the last parts of their names.

    If the module joins several projections, `joined_rows` has the rows of each, which may have a scale of its own.
    """

    def __init__(
        self, module: str, readers: Mapping[str, Callable[[], Tensor]], joined_rows: Sequence[slice] = ()
    ) -> None:
        self._module = module
        self._readers = readers
        self._joined_rows = joined_rows
        self._left = set(readers)

    def __contains__(self, part: str) -> bool:
        return part in self._readers

    def take(self, part: str, dtypes: Collection[torch.dtype]) -> Tensor:
        """Returns a tensor of any shape."""
        if part not in self._readers:
            raise ConfigError(f"the checkpoint lacks the tensor {self._module:.200}.{part}")
        tensor = self._readers[part]()
        self._left.discard(part)
        if tensor.dtype not in dtypes:
            self.refuse(part, f"is {tensor.dtype}, but its quantization needs {' or '.join(map(str, dtypes))}")
        return tensor

    def matrix(self, part: str, dtypes: Collection[torch.dtype]) -> Tensor:
        """Returns a matrix of any size."""
        tensor = self.take(part, dtypes)
        if tensor.dim() != 2 or not tensor.numel():
            self.refuse(part, f"has shape {tuple(tensor.shape)!s:.80}, which is not that of a matrix")
        return tensor

    def shaped(self, part: str, dtypes: Collection[torch.dtype], *shape: int) -> Tensor:
        """Returns a tensor of one shape. Writers differ in the dimensions of size 1 that they add."""
        tensor = self.take(part, dtypes)
        if [size for size in tensor.shape if size != 1] != [size for size in shape if size != 1]:
            self.refuse_shape(part, tensor, str(shape))
        return tensor.reshape(shape)

    def for_each_row(self, part: str, dtypes: Collection[torch.dtype], outputs: int) -> Tensor:
        """Returns [outputs, 1] values, of which the file has one for each row, for each projection, or for all."""
        tensor = self.take(part, dtypes)
        count = tensor.numel()
        if count not in (1, outputs, len(self._joined_rows) or 1) or count != max(tensor.shape, default=1):
            self.refuse_shape(part, tensor, f"one value, or {outputs}")
        values = tensor.reshape(count, 1)
        if count in (1, outputs):
            return values.expand(outputs, 1)
        sizes = [len(range(outputs)[rows]) for rows in self._joined_rows]
        return torch.cat([value.expand(size, 1) for value, size in zip(values, sizes, strict=True)])

    def finish(self) -> None:
        """Refuses a tensor that was not taken, since it may change the module's result."""
        if self._left:
            self.refuse(min(self._left), "has no place in its module's quantization, and is not supported")

    def refuse_shape(self, part: str, tensor: Tensor, expected: str) -> NoReturn:
        found = f"has shape {tuple(tensor.shape)!s:.80}"
        self.refuse(part, f"{found}, but the config and the module's other tensors imply {expected}")

    def refuse(self, part: str, why: str) -> NoReturn:
        raise ConfigError(f"the tensor {self._module:.200}.{part:.80} {why}")
