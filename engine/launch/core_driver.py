"""A core's step loop between two threads: one decodes what frontends send, and one encodes and sends its tokens."""

import contextlib
import queue
import sys
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Iterable

import msgspec

from tune.engine.config.schema import SchedulerConfig
from tune.engine.core.loop import Core
from tune.engine.executor.parallel import ParallelExecutor
from tune.engine.grammar.compiler import Compiler, PendingGrammar
from tune.engine.protocol import (
    Abort,
    Constraint,
    CoreOutputs,
    CoreRequest,
    EngineLoad,
    NewRequest,
    NewTokens,
    SetLimits,
    Step,
    StepWork,
    TakeTimings,
    TimedStep,
)
from tune.engine.runtime.messages import BEAT_S, Loaded
from tune.engine.runtime.wire import SharedSocket, Socket

_GRAMMAR_WAIT_S, _IDLE_WAIT_S = 0.001, 0.9 * BEAT_S
_LOAD_EVERY_S = 0.1
_MAX_TIMINGS = 50_000

Message = CoreRequest | SetLimits | TakeTimings


class Post:
    """`inbox` gets each message with its sender, and None with a peer that has gone."""

    def __init__(self, socket: Socket) -> None:
        self.inbox = queue.SimpleQueue[tuple[bytes, Message | None]]()
        self.outbox = queue.SimpleQueue[tuple[bytes, object]]()
        self._decode, self._dropped = msgspec.msgpack.Decoder(Message).decode, 0
        self._socket = SharedSocket(socket, self._receive)
        threading.Thread(target=self._send_all, name="output", daemon=True).start()

    def _receive(self, frames: list[bytes]) -> None:
        try:
            peer, payload = frames
            self.inbox.put((peer, self._decode(payload)))
        except (ValueError, RecursionError, msgspec.DecodeError) as error:
            self._dropped += 1
            if self._dropped.bit_count() == 1:  # ever more rarely
                print(f"Dropped malformed message {self._dropped}: {error!s:.200}", file=sys.stderr, flush=True)

    def _send_all(self) -> None:
        encode = msgspec.msgpack.Encoder().encode
        while True:
            peer, message = self.outbox.get()
            if not self._socket.send(peer, encode(message)):
                self.inbox.put((peer, None))


class CoreDriver:
    """A request with a grammar waits here until that is compiled, and others pass it."""

    def __init__(
        self, core: Core, compiler: Compiler, socket: Socket, executor: ParallelExecutor | None = None
    ) -> None:
        """It needs the `executor` only to keep step with other replicas."""
        self._core, self._compiler, self._post = core, compiler, Post(socket)
        self._executor, self._lockstep = executor, executor and executor.lockstep
        if self._lockstep:
            self._lockstep.on_wake = lambda: self._post.inbox.put((b"", None))
        self._loaded, self._load_changed = Loaded(core.load, 0), threading.Event()
        self._frontend_of: dict[str, bytes] = {}
        self._open, self._taken = Counter[bytes](), Counter[bytes]()  # requests, by frontend
        self._admitted_at: dict[str, float] = {}  # until a request's next tokens
        self._compiling: dict[str, tuple[NewRequest, PendingGrammar]] = {}
        self._timings: deque[TimedStep] | None = None

    def turn(self) -> None:
        """Takes all messages, waiting a moment for one if there is nothing to do, then runs a step."""
        inbox, messages = self._post.inbox, []
        if not self._core.has_work and not self._is_in_a_wave:
            with contextlib.suppress(queue.Empty):
                messages.append(inbox.get(timeout=_GRAMMAR_WAIT_S if self._compiling else _IDLE_WAIT_S))
        start = time.perf_counter()
        messages += [inbox.get() for _ in range(inbox.qsize())]
        for peer, message in messages:
            self._handle(peer, message)
        if messages:
            self._report([], {peer for peer, message in messages if isinstance(message, NewRequest | Abort)})
        if self._compiling:
            self._admit_compiled()
        outputs = self._core.step()
        if self._executor and self._is_in_a_wave and not self._core.launched:
            self._executor.forward(Step([]), overlap=False)
        for request, chunk in self._core.launched:
            if chunk.sampling and request.spec.request_id in self._frontend_of:
                self._admitted_at.setdefault(request.spec.request_id, start)
        self._report(outputs)
        if self._timings is not None and (plan := self._core.committed):
            work = StepWork.of(Step([chunk for _, chunk in plan]), self._core.info.groups)
            self._timings.append(TimedStep(work, time.perf_counter() - start))

    def pass_on_load(self, send: Callable[[Loaded], None]) -> None:
        """Never returns."""
        while self._load_changed.wait():
            self._load_changed.clear()
            send(self._loaded)
            time.sleep(_LOAD_EVERY_S)

    @property
    def _is_in_a_wave(self) -> bool:
        return bool(self._lockstep and self._lockstep.is_in_a_wave)

    def _handle(self, peer: bytes, message: Message | None) -> None:
        match message:
            case None:
                for request_id in [each for each, owner in self._frontend_of.items() if owner == peer]:
                    self._abort(request_id)
                del self._taken[peer]
            case SetLimits(scheduler_json):
                self._post.outbox.put((peer, self._set_limits(scheduler_json)))
            case TakeTimings():
                timings, self._timings = list(self._timings or ()), deque(maxlen=_MAX_TIMINGS)
                self._post.outbox.put((peer, timings))
            case NewRequest(request_id):
                self._abort(request_id)  # it comes again if its frontend has had to connect anew
                self._frontend_of[request_id] = peer
                self._open[peer] += 1
                self._taken[peer] += 1
                if message.grammar:
                    self._compiling[request_id] = (message, self._compiler.submit(message.grammar))
                else:
                    self._admit(message, lambda: None)
            case Abort(request_id):
                if self._frontend_of.get(request_id) == peer:
                    self._abort(request_id)
                elif request_id not in self._frontend_of:
                    self._core.handle(message)
            case _:
                self._core.handle(message)

    def _abort(self, request_id: str) -> None:
        if request_id in self._frontend_of:
            self._forget(request_id)
            self._compiling.pop(request_id, None)
            self._admitted_at.pop(request_id, None)
            self._core.handle(Abort(request_id))

    def _forget(self, request_id: str) -> None:
        self._open[peer := self._frontend_of.pop(request_id)] -= 1
        if not self._open[peer]:
            del self._open[peer]

    def _set_limits(self, scheduler_json: str) -> str | None:
        try:
            self._core.scheduler.set_limits(SchedulerConfig.model_validate_json(scheduler_json))
        except ValueError as error:
            return str(error)
        return None

    def _admit_compiled(self) -> None:
        for request, grammar in list(self._compiling.values()):
            if grammar.ready():
                del self._compiling[request.request_id]
                self._admit(request, grammar.constraint)

    def _admit(self, request: NewRequest, constraint: Callable[[], Constraint | None]) -> None:
        """A request that was sized for another replica's cache may not fit this one."""
        try:
            self._core.handle(request, constraint())
        except (ValueError, OSError) as error:
            self._report(
                [
                    NewTokens(
                        request_id=request.request_id,
                        token_ids=[],
                        finish_reason="error",
                        num_cached_tokens=0,
                        error=str(error),
                    )
                ]
            )

    def _report(self, outputs: list[NewTokens], due: Iterable[bytes] = ()) -> None:
        batches = {peer: list[NewTokens]() for peer in due}
        if (load := self._load()) != self._loaded.load:
            self._loaded = Loaded(load, self._loaded.serial + 1)
            self._load_changed.set()
            batches |= {peer: [] for peer in self._open}
        for new in outputs:
            batches.setdefault(self._frontend_of[new.request_id], []).append(new)
            if admitted_at := self._admitted_at.pop(new.request_id, None):
                new.prefill_s = time.perf_counter() - admitted_at
            if new.finish_reason:
                self._forget(new.request_id)
        for peer, batch in batches.items():
            self._post.outbox.put((peer, CoreOutputs(batch, load, self._loaded.serial, self._taken[peer])))

    def _load(self) -> EngineLoad:
        load, dummies = self._core.load, self._executor.num_dummy_steps if self._executor else 0
        return msgspec.structs.replace(load, waiting=load.waiting + len(self._compiling), dummy_steps=dummies)
