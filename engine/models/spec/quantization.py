"""What a model's spec knows of its quantization: the format of each matrix."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Protocol

from tune.kernels.quantized.format import WeightFormat

if TYPE_CHECKING:
    from tune.kernels.quantized.weight import Weight

Readers = Mapping[str, Callable[[], "Weight"]]  # for each tensor's name, a function that opens it


class Quantization(Protocol):
    """The formats of a model's matrices, which are known before any weight is read."""

    @property
    def name(self) -> str:
        """For people to read, such as "AWQ int4"."""

    def format_of(self, weight_name: str) -> WeightFormat | None:
        """Returns the format of a matrix, by its name in a Llama; or None, if it has the model's dtype."""


class StoredQuantization(Quantization, Protocol):
    """The quantization that a checkpoint came with."""

    @property
    def notes(self) -> tuple[str, ...]:
        """What the user should know at the start, such as that some matrices take more memory than in their file."""

    def assemble(self, stored: Readers) -> Readers:
        """Joins the tensors that hold a matrix's codes and scales into one weight. All others are passed on."""
