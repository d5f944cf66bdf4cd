"""The machines on which a replica's processes start, and which worker goes where."""

import math
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from msgspec.structs import replace

from tune.engine.config.schema import EngineConfig, ParallelConfig
from tune.engine.protocol import LocalRank
from tune.engine.runtime.children import ChildProcess, EventHandler, ProcessEnvironment, ProcessHandle
from tune.engine.runtime.messages import LaunchArgs
from tune.engine.runtime.wire import Wire


class WorkerLocation(NamedTuple):
    """A worker's machine, and its rank among the workers on that machine."""

    node: int
    local_rank: LocalRank


def nodes_of_a_replica(slots: Sequence[ParallelConfig], nodes: int) -> int:
    """Returns how many machines one replica spans. Its pipeline stages share one, unless that leaves others empty."""
    return min(slots[0].pipeline, math.ceil(nodes / len(slots)))


def worker_locations(slots: Sequence[ParallelConfig], nodes: int = 1) -> list[list[WorkerLocation]]:
    """Returns where each worker runs, by slot and rank.

    The tensor-parallel ranks of a stage share a machine. Replicas take the machines round-robin.
    """
    span = nodes_of_a_replica(slots, nodes)
    workers_by_node = Counter[int]()
    replicas: list[list[tuple[int, int]]] = []  # each worker's node, and its index there
    for slot, parallel in enumerate(slots):
        workers = []
        for rank in range(parallel.workers):
            stage = rank // parallel.tensor
            node = (slot * span + stage * span // parallel.pipeline) % nodes
            workers.append((node, workers_by_node[node]))
            workers_by_node[node] += 1
        replicas.append(workers)
    return [
        [WorkerLocation(node, LocalRank(index, workers_by_node[node])) for node, index in workers]
        for workers in replicas
    ]


@dataclass(frozen=True)
class LaunchContext:
    """The config, model folder and environment from which processes start, as their owner's machine has them."""

    config: EngineConfig
    model_folder: str | None
    process_env: ProcessEnvironment | None = None  # None is this process's own


class Node(Protocol):
    """A machine on which processes can be started."""

    def start(
        self, role: str, launch: LaunchArgs, context: LaunchContext, on_event: EventHandler, /
    ) -> ProcessHandle: ...


@dataclass(frozen=True)
class LocalNode:
    """This machine."""

    wire: Wire

    def start(self, role: str, launch: LaunchArgs, context: LaunchContext, on_event: EventHandler) -> ProcessHandle:
        launch = replace(launch, wire=self.wire, model_folder=context.model_folder)
        return ChildProcess(role, launch, on_event, context.process_env)


WorkerNodes = list[tuple[Node, LocalRank]]  # by the worker's rank in its replica


class Launcher(Protocol):
    """The source of machines for replicas: this machine, headless nodes, or Ray."""

    wire: Wire

    def place(
        self, config: EngineConfig, slot: int, progress: Callable[[str], None], cancelled: threading.Event, /
    ) -> AbstractContextManager[WorkerNodes]:
        """Waits for a replica's machines, and holds them. Raises if they do not come, or once it is `cancelled`."""


class LocalLauncher:
    """A launcher that puts every worker on this machine."""

    def __init__(self, socket_folder: str) -> None:
        self.wire = Wire(socket_folder)

    @contextmanager
    def place(self, config: EngineConfig, slot: int, *_: object) -> Iterator[WorkerNodes]:
        yield [(LocalNode(self.wire), location.local_rank) for location in worker_locations(config.slots)[slot]]
