"""The executor whose workers are processes, one for each rank of each stage. It imports no torch."""

import functools
import itertools
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import msgspec
import zmq
from msgspec.structs import replace

from tune.engine.config.knobs import parse_duration_s
from tune.engine.config.schema import EngineConfig
from tune.engine.errors import EngineError
from tune.engine.executor.broadcast import Writer
from tune.engine.executor.lockstep import Lockstep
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
from tune.engine.protocol import ChunkResult, LogitsEdits, Step, StepResult, Transfer, TransferResult
from tune.engine.runtime.child_main import LONGEST_STEP_S
from tune.engine.runtime.messages import Meet
from tune.engine.runtime.wire import Wire, has_message

_POLL_MS, _MOMENT_MS = 100, 2
_Fact = TypeVar("_Fact")


class ParallelExecutor:
    """Whoever hears `on_listening` has the workers connect. `while_waiting` may raise, if one of them has ended."""

    def __init__(
        self,
        config: EngineConfig,
        wire: Wire,
        name: str,
        on_listening: Callable[[Meet], None],
        while_waiting: Callable[[], None],
        lockstep: Lockstep | None = None,
    ) -> None:
        parallel, self._while_waiting = config.parallel, while_waiting
        self.lockstep, self.num_dummy_steps = lockstep, 0
        self._everyone = range(parallel.workers)
        self._last_stage = self._everyone[-parallel.tensor :]
        self._socket, self._queue = wire.socket(zmq.ROUTER), Writer(parallel.workers, wire.folder)
        self._encode, self._decode = (
            msgspec.msgpack.Encoder().encode,
            msgspec.msgpack.Decoder(Answer | TransferResult | Adapted).decode,
        )
        self._asked, self._answered, self._answers = itertools.count(), itertools.count(), dict[int, Answer]()
        self._adapting, self._adapted = itertools.count(), defaultdict[int, list[Adapted]](list)
        self._latest_adapting: int | None = None
        self._is_in_step, self._moved = True, list[TransferResult]()
        on_listening(Meet(wire.listen(self._socket, f"{name}-workers")))
        started = self._shake_hands(wire, parallel.start_timeout)
        notes = tuple(dict.fromkeys(note for each in started for note in each.info.notes))
        gpus = tuple(index for each in started for index in each.info.gpu_indices)
        cache_bytes = max(each.info.cache_bytes for each in started)
        self.info = replace(started[0].info, notes=notes, cache_bytes=cache_bytes, gpu_indices=gpus)
        runs_ahead = (
            started[0].is_queued if config.device.async_scheduling == "auto" else config.device.async_scheduling
        )
        self.stages, self.depth = parallel.pipeline, max(parallel.pipeline, 1 + runs_ahead)
        self.drafter = _RemoteDrafter(self, *started[-1].drafter) if started[-1].drafter else None
        self.connector = _RemoteConnector(self, parallel.workers) if config.connector else None

    def forward(self, step: Step, overlap: bool) -> None:
        rows = self.lockstep.vote(step.num_tokens).rows if self.lockstep else 0
        self._latest_adapting = next(self._adapting) if any(chunk.adapter for chunk in step.chunks) else None
        if step.chunks or rows:
            self.num_dummy_steps += not step.chunks
            self._send(Forward(step, rows), self._everyone)

    def sample(self, step: Step, steers: Mapping[int, LogitsEdits]) -> Callable[[], StepResult]:
        answer, adapting = self.ask(Sample(dict(steers))), self._latest_adapting
        return lambda: answer()[0] if adapting is None else self._with_errors(answer()[0], adapting)

    def tell(self, call: Call) -> None:
        self._send(call, self._last_stage)

    def ask(self, call: Call) -> Callable[[], Answer]:
        self.tell(call)
        return functools.partial(self._answer, next(self._asked))

    def move(self, transfers: list[Transfer]) -> None:
        self._send(Move(transfers), self._everyone)

    def take_moved(self, wait: bool) -> list[TransferResult]:
        if wait and not self._moved and not self._socket.poll(_MOMENT_MS):
            self._while_waiting()
        while has_message(self._socket):
            self._receive()
        moved, self._moved = self._moved, []
        return moved

    def _receive(self) -> None:
        self._check_in_step()
        try:
            if isinstance(message := self._decode(self._socket.recv_multipart()[1]), TransferResult):
                self._moved.append(message)
            elif isinstance(message, Adapted):
                self._adapted[message.number].append(message)
            else:
                self._answers[next(self._answered)] = message
        except (RecursionError, msgspec.DecodeError) as error:  # no worker sends such
            print(f"Dropped malformed message: {error!s:.200}", file=sys.stderr, flush=True)
        self._is_in_step = True

    def _answer(self, number: int) -> Answer:
        self._receive_until(lambda: number in self._answers)
        return self._answers.pop(number)

    def _with_errors(self, sampled: StepResult, number: int) -> StepResult:
        self._receive_until(lambda: len(self._adapted[number]) == len(self._everyone))
        errors = {index: error for each in self._adapted.pop(number) for index, error in each.errors.items()}
        return [ChunkResult([], error=errors[i]) if i in errors else result for i, result in enumerate(sampled)]

    def _receive_until(self, is_done: Callable[[], bool]) -> None:
        deadline = time.monotonic() + LONGEST_STEP_S
        while not is_done():
            if not self._wait(deadline):
                raise EngineError(f"the workers did not finish a step in {LONGEST_STEP_S} s")
            self._receive()

    def _send(self, call: Call, ranks: Sequence[int]) -> None:
        message, local = self._encode(call), [rank for rank in ranks if rank in self._local]
        self._check_in_step()
        ticket = self._queue.put(message, local)
        for rank in ranks:
            self._send_to(rank, ticket if rank in self._local else message)
        self._is_in_step = True

    def _check_in_step(self) -> None:
        """Until `_is_in_step` is set again, an interrupt could leave the ranks with different messages."""
        if not self._is_in_step:
            raise EngineError("an interrupt has left the workers out of step; start the engine anew")
        self._is_in_step = False

    def _send_to(self, rank: int, payload: bytes) -> None:
        try:
            self._socket.send_multipart((self._peers[rank], payload))
        except zmq.ZMQError as error:
            self._wait(time.monotonic() + 1)  # for its parent's account, which says more
            raise EngineError(f"worker {rank} cannot be reached") from error

    def _wait(self, deadline: float) -> bool:
        while not self._socket.poll(_POLL_MS):
            self._while_waiting()
            if time.monotonic() > deadline:
                return False
        return True

    def _of_all_replicas(self, own: _Fact, kind: type[_Fact]) -> list[_Fact]:
        if not self.lockstep:
            return [own]
        return [msgspec.msgpack.decode(each, type=kind) for each in self.lockstep.vote(0, self._encode(own)).facts]

    def _shake_hands(self, wire: Wire, timeout: str) -> list[Started]:
        deadline = time.monotonic() + parse_duration_s(timeout)
        rank_of = dict[bytes, int]()

        def gather(kind: Any, what: str) -> list[Any]:
            heard: dict[int, Any] = {}
            while missing := [str(rank) for rank in self._everyone if rank not in heard]:
                if not self._wait(deadline):
                    who = f"worker{'s' * (len(missing) > 1)} {', '.join(missing)}"
                    raise EngineError(f"{who} did not {what} within parallel.start_timeout, {timeout}")
                peer, payload = self._socket.recv_multipart()
                message = msgspec.msgpack.decode(payload, type=kind)
                heard[rank_of.setdefault(peer, getattr(message, "rank", 0))] = message
            return [heard[rank] for rank in self._everyone]

        arrivals: list[Arrival] = gather(Arrival, "arrive")
        self._peers = sorted(rank_of, key=rank_of.__getitem__)
        self._local = {each.rank for each in arrivals if each.socket_folder == wire.folder}
        of_all = self._of_all_replicas(arrivals, list[Arrival])
        for rank in self._everyone:
            self._send_to(rank, self._encode(Meeting(of_all, self._queue.path if rank in self._local else None)))
        sizes = self._of_all_replicas(gather(Sized, "load the weights"), list[Sized])
        smallest = min(itertools.chain(*sizes), key=lambda each: each.cache.num_blocks)
        for rank in self._everyone:
            self._send_to(rank, self._encode(smallest))
        return gather(Started, "warm up")


class _RemoteConnector:
    """A transfer has come as far as its slowest worker."""

    def __init__(self, executor: ParallelExecutor, workers: int) -> None:
        self._executor, self._workers = executor, workers
        self._open: dict[int, tuple[str, list[TransferResult]]] = {}

    def start(self, transfers: list[Transfer]) -> None:
        self._open |= {transfer.number: (transfer.kind, []) for transfer in transfers}
        self._executor.move(transfers)

    def finished(self, wait: bool) -> list[TransferResult]:
        ended = []
        for moved in self._executor.take_moved(wait):
            kind, heard = self._open[moved.number]
            heard.append(moved)
            if len(heard) == self._workers:
                del self._open[moved.number]
                blocks = (min if kind == "load" else max)(each.blocks for each in heard)
                ended.append(replace(next((each for each in heard if each.fault), moved), blocks=blocks))
        return ended


class _RemoteDrafter:
    def __init__(self, executor: ParallelExecutor, depth: int, context_len: int) -> None:
        self._executor, self.depth, self.context_len = executor, depth, context_len

    def follow(self, step: Step, sources: list[int]) -> None:
        self._executor.tell(Follow(step, sources))

    def draft(self, rounds: list[Step]) -> list[StepResult]:
        return self._executor.ask(Draft(rounds))()
