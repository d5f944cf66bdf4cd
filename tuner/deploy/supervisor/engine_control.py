"""A supervisor's or a search's own line to running cores."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import msgspec
import zmq

from tune.engine.config.schema import SchedulerConfig
from tune.engine.errors import ConfigError, EngineError
from tune.engine.protocol import EngineInfo, SetLimits, TakeTimings, TimedStep
from tune.engine.runtime.wire import Wire

_POLL_MS = 100
_ANSWER_WITHIN_S = 120  # the core answers between steps


@dataclass(frozen=True)
class EngineControl:
    info: EngineInfo
    wire: Wire
    addresses: Sequence[str]  # of the cores
    check: Callable[[], None]  # raises if one has died
    on_limits: Callable[[SchedulerConfig], None] = lambda _: None  # hears those that the engine has taken

    def set_limits(self, limits: SchedulerConfig) -> None:
        for address in self.addresses:
            if refusal := msgspec.msgpack.decode(self._ask(address, SetLimits(limits.model_dump_json()))):
                raise ConfigError(refusal)
        self.on_limits(limits)

    def take_timings(self) -> list[TimedStep]:
        """Returns the steps since the last call."""
        answers = (self._ask(address, TakeTimings()) for address in self.addresses)
        return [step for answer in answers for step in msgspec.msgpack.decode(answer, type=list[TimedStep])]

    def _ask(self, address: str, message: SetLimits | TakeTimings) -> bytes:
        deadline = time.monotonic() + _ANSWER_WITHIN_S
        with self.wire.connect(self.wire.socket(zmq.DEALER), address) as socket:
            socket.send(msgspec.msgpack.encode(message))
            while not socket.poll(_POLL_MS):
                self.check()
                if time.monotonic() > deadline:
                    raise EngineError(f"the engine did not answer in {_ANSWER_WITHIN_S} s")
            return bytes(socket.recv())
