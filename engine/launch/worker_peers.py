"""A worker process's connections: to its core, and through that to the other workers."""

import socket
from contextlib import AbstractContextManager
from typing import IO, Any, TypeVar

import msgspec
import torch
import zmq

from tune.engine.errors import ConfigError
from tune.engine.executor import collectives
from tune.engine.executor.broadcast import Reader
from tune.engine.executor.messages import CacheProposal, WorkerHello, WorkerRoster
from tune.engine.models.footprint import CacheSize
from tune.engine.runtime.child_main import ParentConnection
from tune.engine.runtime.messages import LONGEST_WAIT_S, LaunchArgs, Rendezvous
from tune.engine.runtime.placement import Placement
from tune.engine.runtime.wire import Socket, watch
from tune.engine.worker.runner import Relay
from tune.engine.worker.start.startup import Peers
from tune.kernels import host
from tune.kernels.interface import Alone, Group, Ops

_POLL_MS = round(1000 * LONGEST_WAIT_S)
_Reply = TypeVar("_Reply")


class CoreConnection:
    """A worker's connection to its core. Messages would be lost if it broke and came back, so a break is fatal."""

    def __init__(self, launch: LaunchArgs, parent: ParentConnection) -> None:
        with parent.waiting():
            meet = parent.instructions.get()
        assert isinstance(meet, Rendezvous)
        self._wire = launch.wire
        self._parent = parent
        self._address = meet.address
        self._poller = zmq.Poller()
        self._ring: Reader | None = None
        self._socket = self.new_socket()
        self._poller.register(self._socket, zmq.POLLIN)

    def new_socket(self) -> Socket:
        """Returns a further socket to the core, for another thread to send on."""
        socket = self._wire.socket(zmq.DEALER)
        self._poller.register(watch(socket, zmq.EVENT_DISCONNECTED), zmq.POLLIN)
        return self._wire.connect(socket, self._address)

    def send(self, message: object) -> None:
        self._socket.send(msgspec.msgpack.encode(message))

    def receive(self) -> bytes:
        """Waits for the core's next message."""
        while not (ready := dict(self._poller.poll(_POLL_MS))):
            self._parent.mark_alive()
        if self._socket not in ready:
            self._parent.fail("has lost its core")
        sent = self._socket.recv()
        return self._ring.take(sent) if self._ring else sent

    def exchange(self, message: object, reply_type: type[_Reply]) -> _Reply:
        self.send(message)
        return msgspec.msgpack.decode(self.receive(), type=reply_type)

    def introduce(self, hello: WorkerHello) -> list[list[WorkerHello]]:
        """Sends this worker's hello, and returns those of all workers, by replica and rank."""
        roster = self.exchange(hello, WorkerRoster)
        if roster.ring_path:
            self._ring = Reader(roster.ring_path, hello.rank)
        return roster.hellos


class ProcessPeers(Peers):
    """The peers of a worker that is a process of its own.

    On the native backend, groups on one machine sum through shared memory. All else goes through torch.distributed.
    """

    def __init__(
        self, placement: Placement, launch: LaunchArgs, parent: ParentConnection, core: CoreConnection
    ) -> None:
        super().__init__(
            rank=launch.rank,
            workers_sharing_memory=placement.workers_sharing_memory,
            notes=placement.notes,
            replica=launch.replica,
        )
        self._config = placement.config
        self._wire = launch.wire
        self._parent = parent
        self._core = core
        self._shared_files: list[IO[bytes]] = []  # the memory lasts while they are open

    def connect(self, ops: Ops) -> tuple[Group, Group, Relay | None]:
        parallel = self._config.parallel
        own_host = self._wire.host or "127.0.0.1"
        is_native = ops.description.startswith("native")
        tensor_rank = self.rank % parallel.tensor
        global_rank = self.replica * parallel.workers + self.rank
        global_ranks = torch.arange(parallel.workers * parallel.in_lockstep)
        tensor_groups = global_ranks.view(-1, parallel.tensor)
        expert_groups = global_ranks.view(parallel.in_lockstep, -1).T

        may_need_torch = len(tensor_groups) > 1 or not is_native
        listener = socket.create_server((own_host, 0)) if may_need_torch and global_rank == 0 else None
        hello = WorkerHello(
            rank=self.rank,
            socket_folder=self._wire.folder,
            store_address=listener.getsockname() if listener else None,
            tensor_memory=self._create_memory(parallel.tensor) if is_native and tensor_rank == 0 else None,
            experts_memory=self._create_memory(parallel.in_lockstep) if is_native and self.replica == 0 else None,
        )
        hellos = self._core.introduce(hello)

        spans_machines = len({replica[0].socket_folder for replica in hellos}) > 1
        if spans_machines and is_native and not self._config.device.enforce_eager:
            raise ConfigError("on the CPUs of several machines, parallel.expert needs device.enforce_eager=true")
        store_address = hellos[0][0].store_address
        if store_address and (parallel.pipeline > 1 or not is_native or spans_machines):
            with self._parent.waiting():
                collectives.join(parallel, global_rank, ops.device.place, own_host, store_address, listener)
        elif listener:
            listener.close()

        tensor_memory = hellos[self.replica][self.rank - tensor_rank].tensor_memory
        experts_memory = None if spans_machines else hellos[0][self.rank].experts_memory
        tensor_group = self._group(ops, tensor_groups, tensor_rank, tensor_memory)
        expert_group = self._group(ops, expert_groups, self.replica, experts_memory)
        relay = collectives.TorchRelay(parallel, self.rank, self._parent.waiting) if parallel.pipeline > 1 else None
        return tensor_group, expert_group, relay

    def waiting(self) -> AbstractContextManager[None]:
        return self._parent.waiting()

    def agree(self, cache: CacheSize) -> CacheSize:
        return self._core.exchange(CacheProposal(cache), CacheProposal).cache

    def _create_memory(self, group_size: int) -> str | None:
        """Returns the path of new shared memory for a group, unless the group is one worker."""
        if group_size == 1:
            return None
        from tune.kernels.cpu.group import shared_bytes

        file, path = host.create_shared_memory(shared_bytes(group_size), self._wire.folder)
        self._shared_files.append(file)
        return path

    def _group(self, ops: Any, groups: torch.Tensor, rank: int, memory_path: str | None) -> Group:
        """Returns this worker's group. Each row of `groups` has the workers of one; `rank` is its place in its own."""
        size = groups.shape[1]
        if size == 1:
            return Alone()
        if not memory_path:
            return collectives.TorchGroup(groups.tolist(), in_order=ops.is_invariant or not ops.device.is_queued)
        from tune.kernels.cpu.group import SharedMemoryGroup

        return SharedMemoryGroup(ops, host.map_shared_memory(memory_path), rank, size)
