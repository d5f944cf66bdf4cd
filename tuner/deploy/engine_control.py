"""A supervisor's or a search's own line to a running core."""

import time
from collections.abc import Callable
from dataclasses import dataclass

import msgspec
import zmq

from tune.engine.config import SchedulerConfig
from tune.engine.errors import ConfigError, EngineError
from tune.engine.protocol import EngineInfo, SetLimits, TakeTimings, TimedStep

_POLL_MS = 100
_ANSWER_WITHIN_S = 120  # the core answers between steps


@dataclass(frozen=True)
class EngineControl:
    info: EngineInfo
    address: str
    check: Callable[[], None]  # raises if the engine has died
    on_limits: Callable[[SchedulerConfig], None] = lambda _: None  # hears those that the engine has taken

    def set_limits(self, limits: SchedulerConfig) -> None:
        if refusal := msgspec.msgpack.decode(self._ask(SetLimits(limits.model_dump_json()))):
            raise ConfigError(refusal)
        self.on_limits(limits)

    def take_timings(self) -> list[TimedStep]:
        """Returns the steps since the last call."""
        return msgspec.msgpack.decode(self._ask(TakeTimings()), type=list[TimedStep])

    def _ask(self, message: SetLimits | TakeTimings) -> bytes:
        deadline = time.monotonic() + _ANSWER_WITHIN_S
        socket: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.DEALER)
        with socket:
            socket.linger = 0
            socket.connect(self.address)
            socket.send(msgspec.msgpack.encode(message))
            while not socket.poll(_POLL_MS):
                self.check()
                if time.monotonic() > deadline:
                    raise EngineError(f"the engine did not answer in {_ANSWER_WITHIN_S} s")
            return bytes(socket.recv())
