"""The machines on which a replica's processes start, and which worker goes where."""

import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from msgspec.structs import replace

from tune.engine.config.schema import EngineConfig, ParallelConfig
from tune.engine.protocol import LocalRank
from tune.engine.runtime.children import Child, Listener, Running, Surroundings
from tune.engine.runtime.messages import Launch
from tune.engine.runtime.wire import Wire


class Place(NamedTuple):
    node: int
    seat: LocalRank


def nodes_of_a_replica(slots: Sequence[ParallelConfig], nodes: int) -> int:
    """A replica's stages stay together, unless that would leave machines empty."""
    return min(slots[0].pipeline, -(-nodes // len(slots)))


def places(slots: Sequence[ParallelConfig], nodes: int = 1) -> list[list[Place]]:
    """By slot and worker. A stage's ranks share a machine, and the machines take turns."""
    span, taken, found = nodes_of_a_replica(slots, nodes), Counter[int](), list[list[tuple[int, int]]]()
    for slot, parallel in enumerate(slots):
        found.append([])
        for rank in range(parallel.workers):
            node = (slot * span + rank // parallel.tensor * span // parallel.pipeline) % nodes
            found[-1].append((node, taken[node]))
            taken[node] += 1
    return [[Place(node, LocalRank(index, taken[node])) for node, index in replica] for replica in found]


@dataclass(frozen=True)
class Origin:
    """What a replica is started from, on the machine that owns it."""

    config: EngineConfig
    model_folder: str | None
    surroundings: Surroundings | None = None


class Node(Protocol):
    def start(self, role: str, launch: Launch, origin: Origin, listener: Listener) -> Running: ...


@dataclass(frozen=True)
class LocalNode:
    wire: Wire

    def start(self, role: str, launch: Launch, origin: Origin, listener: Listener) -> Running:
        launch = replace(launch, wire=self.wire, model_folder=origin.model_folder)
        return Child(role, launch, listener, origin.surroundings)


Placement = list[tuple[Node, LocalRank]]  # by worker


class Launcher(Protocol):
    wire: Wire

    def place(
        self, config: EngineConfig, slot: int, progress: Callable[[str], None], cancelled: threading.Event
    ) -> AbstractContextManager[Placement]:
        """Waits for a replica's machines, and holds them. Raises if they do not come, or once it is `cancelled`."""


class LocalLauncher:
    def __init__(self, socket_folder: str) -> None:
        self.wire = Wire(socket_folder)

    @contextmanager
    def place(self, config: EngineConfig, slot: int, *_: object) -> Iterator[Placement]:
        yield [(LocalNode(self.wire), place.seat) for place in places(config.slots)[slot]]
