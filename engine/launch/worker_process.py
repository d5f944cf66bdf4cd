"""A worker's own process: meets its core and the other workers, loads its shard, and runs what the core sends."""

import functools
import itertools
import socket
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from typing import IO, Any

import msgspec
import torch
import zmq

from tune.engine.config.schema import EngineConfig
from tune.engine.errors import ConfigError, EngineError, Failure
from tune.engine.executor import collectives
from tune.engine.executor.broadcast import Reader
from tune.engine.executor.messages import (
    Adapted,
    Answer,
    Arrival,
    Call,
    Draft,
    Follow,
    Forward,
    Meeting,
    Move,
    Sample,
    Sized,
    Started,
)
from tune.engine.models.footprint import CacheSize
from tune.engine.protocol import Step, StepResult, TransferResult
from tune.engine.runtime.child_main import LONGEST_STEP_S, Parent, calm_the_collector
from tune.engine.runtime.messages import BEAT_S, Launch, Meet, Ready
from tune.engine.runtime.placement import Seated, take_seat
from tune.engine.runtime.wire import Socket, watch
from tune.engine.worker.runner import Relay
from tune.engine.worker.startup import Peers, start_worker
from tune.engine.worker.worker import Worker
from tune.kernels import host
from tune.kernels.interface import Alone, Group, Ops


class _Line:
    """To the core. Messages would be lost if it broke and came back, so a break is the end."""

    def __init__(self, launch: Launch, parent: Parent) -> None:
        with parent.waiting():
            meet = parent.instructions.get()
        assert isinstance(meet, Meet)
        self._wire, self._parent, self._address = launch.wire, parent, meet.address
        self._poller = zmq.Poller()
        self.socket = self.another()
        self._poller.register(self.socket, zmq.POLLIN)

    def another(self) -> Socket:
        socket = self._wire.socket(zmq.DEALER)
        self._poller.register(watch(socket, zmq.EVENT_DISCONNECTED), zmq.POLLIN)
        return self._wire.connect(socket, self._address)

    def receive(self) -> bytes:
        while not (ready := dict(self._poller.poll(round(900 * BEAT_S)))):
            self._parent.turned()
        if self.socket not in ready:
            raise EngineError("the worker has lost its core")
        return self.socket.recv()

    def exchange(self, message: object, answer_type: Any) -> Any:
        self.socket.send(msgspec.msgpack.encode(message))
        return msgspec.msgpack.decode(self.receive(), type=answer_type)


class _Colleagues(Peers):
    queue: Reader | None

    def __init__(self, seated: Seated, launch: Launch, parent: Parent, line: _Line) -> None:
        super().__init__(launch.rank, seated.neighbours, seated.notes, launch.replica)
        self._config, self._wire, self._parent, self._line = seated.config, launch.wire, parent, line
        self._shared_files: list[IO[bytes]] = []

    def connect(self, ops: Ops) -> tuple[Group, Group, Relay | None]:
        parallel, own_host = self._config.parallel, self._wire.host or "127.0.0.1"
        own_rank, is_native = self.rank % parallel.tensor, ops.description.startswith("native")
        ranks = torch.arange(parallel.workers * parallel.in_lockstep).view(-1, parallel.tensor)
        may_need_torch = len(ranks) > 1 or not is_native
        listener = socket.create_server((own_host, 0)) if may_need_torch and not self.rank + self.replica else None
        memories = (
            self._share(parallel.tensor) if is_native and not own_rank else None,
            self._share(parallel.in_lockstep) if is_native and not self.replica else None,
        )
        arrival = Arrival(self.rank, self._wire.folder, listener.getsockname() if listener else None, *memories)
        meeting: Meeting = self._line.exchange(arrival, Meeting)
        self.queue = Reader(meeting.queue, self.rank) if meeting.queue else None
        first, own = meeting.arrivals[0], meeting.arrivals[self.replica]
        is_apart = len({each[0].socket_folder for each in meeting.arrivals}) > 1
        if is_apart and is_native and not self._config.device.enforce_eager:
            raise ConfigError("on the CPUs of several machines, parallel.expert needs device.enforce_eager=true")
        if first[0].store and (parallel.pipeline > 1 or not is_native or is_apart):
            with self._parent.waiting():
                rank = self.replica * parallel.workers + self.rank
                collectives.join(parallel, rank, ops.device.place, own_host, first[0].store, listener)
        elif listener:
            listener.close()
        return (
            self._group(ops, ranks, own_rank, own[self.rank - own_rank].shared_memory),
            self._group(
                ops,
                ranks.view(parallel.in_lockstep, -1).T,
                self.replica,
                None if is_apart else first[self.rank].experts_memory,
            ),
            collectives.TorchRelay(parallel, self.rank, self._parent.waiting) if parallel.pipeline > 1 else None,
        )

    def waiting(self) -> AbstractContextManager[None]:
        return self._parent.waiting()

    def agree(self, cache: CacheSize) -> CacheSize:
        agreed: Sized = self._line.exchange(Sized(cache), Sized)
        return agreed.cache

    def _share(self, ranks: int) -> str | None:
        if ranks == 1:
            return None
        from tune.kernels.cpu.group import shared_bytes

        file, path = host.create_shared_memory(shared_bytes(ranks), self._wire.folder)
        self._shared_files.append(file)
        return path

    def _group(self, ops: Any, groups: torch.Tensor, rank: int, shared_memory: str | None) -> Group:
        """Each row of `groups` has the workers of one. `rank` is this worker's place in its own."""
        if (size := groups.shape[1]) == 1:
            return Alone()
        if not shared_memory:
            return collectives.TorchGroup(groups.tolist(), ops.is_invariant or not ops.device.is_queued)
        from tune.kernels.cpu.group import SharedMemoryGroup

        return SharedMemoryGroup(ops, host.map_shared_memory(shared_memory), rank, size)


class _Answering:
    """On a GPU, a thread waits for results, so that the next step is queued meanwhile."""

    def __init__(self, socket: Socket, is_queued: bool, parent: Parent) -> None:
        self._socket, self._parent, self._encode = socket, parent, msgspec.msgpack.Encoder().encode
        self._thread = ThreadPoolExecutor(1, "answer") if is_queued else None

    def __call__(self, result: Callable[[], Answer]) -> None:
        if self._thread:
            self._thread.submit(self._send_or_fail, result)
        else:
            self._socket.send(self._encode(result()))

    def _send_or_fail(self, result: Callable[[], Answer]) -> None:
        try:
            self._socket.send(self._encode(result()))
        except Exception as error:  # a fault of the device shows only here
            self._parent.send(Failure.of(EngineError(f"the worker failed in a step: {error}")))


def _serve(
    worker: Worker, receive: Callable[[], bytes], socket: Socket, answer: Callable[[Callable[[], Answer]], None]
) -> None:
    """All ranks of the last stage draw the same tokens, so each has them for its next step."""
    decode, step, adapting = msgspec.msgpack.Decoder(Call).decode, Step([]), itertools.count()
    while True:
        match decode(receive()):
            case Forward(step, least_rows):
                worker.runner.forward(step, least_rows)
                if any(chunk.adapter for chunk in step.chunks):
                    socket.send(msgspec.msgpack.encode(Adapted(next(adapting), worker.runner.errors)))
            case Sample(steers):
                answer(functools.partial(_only, worker.runner.sample(step, steers)))
            case Follow(followed, sources) if worker.drafter:
                worker.drafter.follow(followed, sources)
            case Draft(rounds) if worker.drafter:
                answer(worker.drafter.draft(rounds).copy)
            case Move(transfers) if worker.connector:
                worker.connector.start(transfers)


def _pass_on(ended: Callable[[], TransferResult], socket: Socket) -> None:
    while True:
        socket.send(msgspec.msgpack.encode(ended()))


def _only(result: Callable[[], StepResult]) -> Answer:
    return [result()]


def main(launch: Launch, parent: Parent) -> None:
    seated = take_seat(EngineConfig.model_validate_json(launch.config_json), launch.seat)
    torch.set_num_threads(1)  # its idle threads would spin beside the kernels' own; the reference backend sets more
    line, parallel = _Line(launch, parent), seated.config.parallel
    peers = _Colleagues(seated, launch, parent, line)
    worker = start_worker(seated.config, launch.folder, parent.progress, peers=peers)
    calm_the_collector()
    runner, drafter, is_output = worker.runner, worker.drafter, launch.rank == parallel.workers - parallel.tensor
    started = Started(worker.info, runner.device.is_queued, (drafter.depth, drafter.context_len) if drafter else None)
    line.socket.send(msgspec.msgpack.encode(started))
    parent.ready(Ready(), LONGEST_STEP_S)
    if worker.connector:
        threading.Thread(target=_pass_on, args=(worker.connector.ended.get, line.another()), daemon=True).start()

    def receive() -> bytes:
        parent.turned()
        return peers.queue.take(line.receive()) if peers.queue else line.receive()

    _serve(
        worker,
        receive,
        line.socket,
        _Answering(line.another(), started.is_queued, parent) if is_output else lambda _: None,
    )
