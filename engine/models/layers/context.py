"""What every layer is built from."""

from dataclasses import dataclass, field

from tune.engine.models.loading.weights import Weights
from tune.engine.models.lora.bank import AdapterBank
from tune.engine.models.quantization.quantizer import PendingMatrix, Quantizer
from tune.engine.models.spec.shard import Shard
from tune.kernels.interface import Alone, Group, Ops
from tune.kernels.quantized.weight import Weight


@dataclass(frozen=True, kw_only=True)
class BuildContext:
    """The backend that a model's layers run on, the source of their weights, and this worker's part of them."""

    ops: Ops
    weights: Weights
    hidden_size: int
    cache_dtype: str
    shard: Shard = field(default_factory=Shard)
    tensor_group: Group = field(default_factory=Alone)  # the ranks of this stage
    expert_group: Group = field(default_factory=Alone)  # the workers that have the other experts
    adapters: AdapterBank | None = None
    quantizer: Quantizer | None = None

    def matrix(self, module: str, outputs: int, inputs: int, own: tuple[slice, slice]) -> Weight:
        """Takes a module's matrix, and returns this rank's rows and columns in the format that they will run in."""
        name = f"{module}.weight"
        if not self.quantizer:
            return self.weights.take_as_stored(name, outputs, inputs)[own]
        pending = PendingMatrix(name, (outputs, inputs), lambda: self.weights.take(name, outputs, inputs))
        quantized = self.quantizer(pending, own)
        self.weights.drop(name)  # in case it was not needed
        return quantized
