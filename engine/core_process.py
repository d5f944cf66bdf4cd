"""The core's own process: feeds it what frontends send over ZMQ, and sends back its tokens."""

import gc
import time
from collections import deque

import msgspec
import torch
import zmq

from tune.engine.builder import build_core
from tune.engine.config import EngineConfig, SchedulerConfig
from tune.engine.core.loop import Core
from tune.engine.errors import RequestError
from tune.engine.grammar.compiler import Compiler, PendingGrammar
from tune.engine.lifeline import BEAT_S, Launch
from tune.engine.process import Parent
from tune.engine.protocol import (
    Abort,
    Hello,
    Load,
    NewRequest,
    NewTokens,
    Order,
    Outputs,
    SetLimits,
    StepWork,
    TakeTimings,
    TimedStep,
)

_GRAMMAR_POLL_MS, _IDLE_POLL_MS = 1, round(900 * BEAT_S)
_LONGEST_STEP_S = 600  # one that still computes after this long counts as frozen
_MAX_TIMINGS = 50_000


class CoreDriver:
    """A request with a grammar waits here until that is compiled, and others pass it."""

    def __init__(self, core: Core, compiler: Compiler, socket: zmq.Socket[bytes]) -> None:
        self._core, self._compiler, self._socket = core, compiler, socket
        self._frontend_of: dict[str, bytes] = {}
        self._told: dict[bytes, Load | None] = {}  # the load that each frontend last heard of
        self._admitted_at: dict[str, float] = {}  # until a request's next tokens
        self._compiling: dict[str, tuple[NewRequest, PendingGrammar]] = {}
        self._timings: deque[TimedStep] | None = None
        self._encode = msgspec.msgpack.Encoder().encode
        self._decode = msgspec.msgpack.Decoder(Hello | Order | SetLimits | TakeTimings).decode

    def turn(self) -> None:
        """Takes all messages, waiting a moment for one if there is nothing to do, then runs a step."""
        if not self._core.has_work:
            self._socket.poll(_GRAMMAR_POLL_MS if self._compiling else _IDLE_POLL_MS)
        start = time.perf_counter()
        while int(self._socket.get(zmq.EVENTS)) & zmq.POLLIN.value:
            self._receive()
        if self._compiling:
            self._admit_compiled()
        outputs = self._core.step()
        for request, chunk in self._core.launched:
            if chunk.sampling and request.spec.request_id in self._frontend_of:
                self._admitted_at.setdefault(request.spec.request_id, start)
        self._report(outputs)
        if self._timings is not None and (plan := self._core.committed):
            self._timings.append(TimedStep(StepWork.of([chunk for _, chunk in plan]), time.perf_counter() - start))

    def _receive(self) -> None:
        frontend, payload = self._socket.recv_multipart()
        self._obey(frontend, self._decode(payload))

    def _obey(self, frontend: bytes, message: Hello | Order | SetLimits | TakeTimings) -> None:
        match message:
            case Hello():
                self._told[frontend] = None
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
                self._admitted_at.pop(request_id, None)
        return self._core.obey(message)

    def _set_limits(self, scheduler_json: str) -> str | None:
        try:
            self._core.scheduler.set_limits(SchedulerConfig.model_validate_json(scheduler_json))
        except ValueError as error:
            return str(error)
        return None

    def _admit_compiled(self) -> None:
        for request, grammar in list(self._compiling.values()):
            if request.request_id in self._compiling and grammar.ready():
                del self._compiling[request.request_id]
                try:
                    self._core.obey(request, grammar.constraint())
                except (RequestError, OSError) as error:
                    self._report([NewTokens(request.request_id, [], "error", 0, error=str(error))])

    def _report(self, outputs: list[NewTokens]) -> None:
        load = self._core.scheduler.load
        batches = {frontend: list[NewTokens]() for frontend, told in self._told.items() if told != load}
        for new in outputs:
            batches.setdefault(self._frontend_of[new.request_id], []).append(new)
            if admitted_at := self._admitted_at.pop(new.request_id, None):
                new.prefill_s = time.perf_counter() - admitted_at
            if new.finish_reason:
                del self._frontend_of[new.request_id]
        for frontend, batch in batches.items():
            self._told[frontend] = load
            self._send(frontend, Outputs(batch, load))

    def _send(self, frontend: bytes, message: object) -> None:
        """The requests of a frontend that has gone are aborted."""
        try:
            self._socket.send(frontend, zmq.SNDMORE)
            self._socket.send(self._encode(message))
        except zmq.ZMQError as error:
            if error.errno != zmq.EHOSTUNREACH:
                raise
            self._told.pop(frontend, None)
            for request_id in [each for each, owner in self._frontend_of.items() if owner == frontend]:
                self._obey(frontend, Abort(request_id))


def calm_the_collector() -> None:
    """A full collection over torch's objects, or over every request's tokens, would stall a step."""
    gc.freeze()
    gc.set_threshold(50_000)  # more objects than a step makes and drops


def main(launch: Launch, parent: Parent) -> None:
    socket = zmq.Context().socket(zmq.ROUTER)
    socket.sndhwm = socket.rcvhwm = socket.linger = 0  # a full queue would drop tokens
    socket.router_mandatory = True  # so that a frontend's death is noticed
    socket.bind(launch.core_address)
    torch.set_num_threads(1)  # its idle threads would spin beside the kernels' own; the reference backend sets more
    core = build_core(EngineConfig.model_validate_json(launch.config_json), launch.folder, parent.progress)
    calm_the_collector()
    parent.ready(core.info, _LONGEST_STEP_S)
    driver = CoreDriver(core, Compiler(launch.folder, core.info.vocab_size), socket)
    while True:
        driver.turn()
        parent.turned()
