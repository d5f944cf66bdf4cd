"""What every layer is built from."""

from dataclasses import dataclass, field

from tune.engine.models.loading.weights import Weights
from tune.engine.models.lora.bank import AdapterBank
from tune.engine.models.spec.shard import Shard
from tune.kernels.interface import Alone, Group, Ops


@dataclass(frozen=True, kw_only=True)
class BuildContext:
    """The backend that a model's layers run on, the source of their weights, and this worker's part of them."""

    ops: Ops
    weights: Weights
    hidden_size: int
    shard: Shard = field(default_factory=Shard)
    tensor_group: Group = field(default_factory=Alone)  # the ranks of this stage
    expert_group: Group = field(default_factory=Alone)  # the workers that have the other experts
    adapters: AdapterBank | None = None
