"""The core's own process: feeds it what frontends send over ZMQ, and sends back its tokens."""

import gc
import time
from collections import defaultdict, deque

import msgspec
import torch
import zmq

from tune.engine.builder import build_core
from tune.engine.config import EngineConfig, SchedulerConfig
from tune.engine.core.loop import Core
from tune.engine.errors import RequestError
from tune.engine.grammar.compiler import Compiler, PendingGrammar
from tune.engine.process import Launch, Parent
from tune.engine.protocol import Abort, Hello, NewRequest, NewTokens, Order, SetLimits, StepWork, TakeTimings, TimedStep

_GRAMMAR_POLL_MS = 1
_MAX_TIMINGS = 50_000


class CoreDriver:
    """A request with a grammar waits here until that is compiled, and others pass it."""

    def __init__(self, core: Core, compiler: Compiler, socket: zmq.Socket[bytes]) -> None:
        self._core, self._compiler, self._socket = core, compiler, socket
        self._frontend_of: dict[str, bytes] = {}
        self._compiling: dict[str, tuple[NewRequest, PendingGrammar]] = {}
        self._timings: deque[TimedStep] | None = None
        self._encode = msgspec.msgpack.Encoder().encode
        self._decode = msgspec.msgpack.Decoder(Hello | Order | SetLimits | TakeTimings).decode

    def turn(self) -> None:
        """Takes all messages, waiting for one if there is nothing to do, then runs a step."""
        if not self._core.has_work:
            self._socket.poll(_GRAMMAR_POLL_MS if self._compiling else None)
        start = time.perf_counter()
        while int(self._socket.get(zmq.EVENTS)) & zmq.POLLIN.value:
            self._receive()
        if self._compiling:
            self._admit_compiled()
        self._report(self._core.step())
        if self._timings is not None and (plan := self._core.committed):
            self._timings.append(TimedStep(StepWork.of([chunk for _, chunk in plan]), time.perf_counter() - start))

    def _receive(self) -> None:
        frontend, payload = self._socket.recv_multipart()
        match message := self._decode(payload):
            case Hello():
                return self._send(frontend, self._core.info)
            case SetLimits(scheduler_json):
                return self._send(frontend, self._set_limits(scheduler_json))
            case TakeTimings():
                timings, self._timings = list(self._timings or ()), deque(maxlen=_MAX_TIMINGS)
                return self._send(frontend, timings)
            case NewRequest(request_id):
                self._frontend_of[request_id] = frontend
                if message.grammar:
                    self._compiling[request_id] = (message, self._compiler.submit(message.grammar))
                    return None
            case Abort(request_id):
                self._frontend_of.pop(request_id, None)
                self._compiling.pop(request_id, None)
        return self._core.obey(message)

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
                try:
                    self._core.obey(request, grammar.constraint())
                except (RequestError, OSError) as error:
                    self._report([NewTokens(request.request_id, [], "error", 0, error=str(error))])

    def _report(self, outputs: list[NewTokens]) -> None:
        batches: defaultdict[bytes, list[NewTokens]] = defaultdict(list)
        for new in outputs:
            batches[self._frontend_of[new.request_id]].append(new)
            if new.finish_reason:
                del self._frontend_of[new.request_id]
        for frontend, batch in batches.items():
            self._send(frontend, batch)

    def _send(self, frontend: bytes, message: object) -> None:
        self._socket.send(frontend, zmq.SNDMORE)
        self._socket.send(self._encode(message))


def main(launch: Launch, parent: Parent) -> None:
    socket = zmq.Context().socket(zmq.ROUTER)
    socket.sndhwm = socket.rcvhwm = socket.linger = 0  # a full queue would drop tokens
    socket.bind(launch.core_address)
    torch.set_num_threads(1)  # its idle threads would spin beside the kernels' own; the reference backend sets more
    core = build_core(EngineConfig.model_validate_json(launch.config_json), launch.folder, parent.progress)
    gc.freeze()  # a full collection over torch's objects would stall a step
    parent.ready(core.info)
    driver = CoreDriver(core, Compiler(launch.folder, core.info.vocab_size), socket)
    while True:
        driver.turn()
