"""The core's own process: feeds it what frontends send over ZMQ, and sends back its tokens."""

import gc
from collections import defaultdict

import msgspec
import zmq

from tune.engine.builder import build_core
from tune.engine.config import EngineConfig
from tune.engine.core.loop import Core
from tune.engine.process import Launch, Parent
from tune.engine.protocol import Abort, Hello, NewRequest, NewTokens


class CoreDriver:
    def __init__(self, core: Core, socket: zmq.Socket[bytes]) -> None:
        self._core, self._socket = core, socket
        self._frontend_of: dict[str, bytes] = {}
        self._encode = msgspec.msgpack.Encoder().encode
        self._decode = msgspec.msgpack.Decoder(Hello | NewRequest | Abort).decode

    def turn(self) -> None:
        """Takes all messages, waiting for one if there is nothing to do, then runs a step."""
        while not self._core.has_work or int(self._socket.get(zmq.EVENTS)) & zmq.POLLIN.value:
            self._receive()
        batches: defaultdict[bytes, list[NewTokens]] = defaultdict(list)
        for new in self._core.step():
            batches[self._frontend_of[new.request_id]].append(new)
            if new.finish_reason:
                del self._frontend_of[new.request_id]
        for frontend, batch in batches.items():
            self._send(frontend, batch)

    def _receive(self) -> None:
        frontend, payload = self._socket.recv_multipart()
        match self._decode(payload):
            case NewRequest() as request:
                self._frontend_of[request.request_id] = frontend
                self._core.scheduler.add(request)
            case Abort(request_id):
                self._frontend_of.pop(request_id, None)
                self._core.scheduler.abort(request_id)
            case Hello():
                self._send(frontend, self._core.info)

    def _send(self, frontend: bytes, message: object) -> None:
        self._socket.send(frontend, zmq.SNDMORE)
        self._socket.send(self._encode(message))


def main(launch: Launch, parent: Parent) -> None:
    socket = zmq.Context().socket(zmq.ROUTER)
    socket.sndhwm = socket.rcvhwm = socket.linger = 0  # a full queue would drop tokens
    socket.bind(launch.core_address)
    core = build_core(EngineConfig.model_validate_json(launch.config_json), launch.folder, parent.progress)
    gc.freeze()  # a full collection over torch's objects would stall a step
    parent.ready(core.info)
    driver = CoreDriver(core, socket)
    while True:
        driver.turn()
