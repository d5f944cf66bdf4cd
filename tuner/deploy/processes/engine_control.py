"""Control messages from a supervisor or a search straight to running cores, past the API servers."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import msgspec
import zmq

from tune.engine.config.schema import SchedulerConfig
from tune.engine.errors import ConfigError, EngineError
from tune.engine.protocol import EngineInfo, SetLimits, TakeTimings
from tune.engine.runtime.wire import Wire
from tune.engine.steps import TimedStep

_POLL_MS = 100
_ANSWER_TIMEOUT_S = 120  # a core answers only between steps


@dataclass(frozen=True, kw_only=True)
class EngineControl:
    """A client of running cores, which changes their scheduler limits and collects their step timings."""

    info: EngineInfo
    wire: Wire
    addresses: Sequence[str]  # of the cores
    check: Callable[[], None]  # raises if one has died
    on_limits: Callable[[SchedulerConfig], None] = lambda _: None  # called once all cores have taken new limits

    def set_limits(self, limits: SchedulerConfig, slo: dict[str, str] | None = None) -> None:
        """Raises if they exceed those that a core was started with. Without `slo`, the cores keep their SLOs."""
        for address in self.addresses:
            answer = self._ask(address, SetLimits(limits.model_dump_json(), slo))
            if refusal := msgspec.msgpack.decode(answer):
                raise ConfigError(refusal)
        self.on_limits(limits)

    def take_timings(self) -> list[TimedStep]:
        """Returns the steps since the last call."""
        answers = (self._ask(address, TakeTimings()) for address in self.addresses)
        return [step for answer in answers for step in msgspec.msgpack.decode(answer, type=list[TimedStep])]

    def _ask(self, address: str, message: SetLimits | TakeTimings) -> bytes:
        deadline = time.monotonic() + _ANSWER_TIMEOUT_S
        with self.wire.connect(self.wire.socket(zmq.DEALER), address) as socket:
            socket.send(msgspec.msgpack.encode(message))
            while not socket.poll(_POLL_MS):
                self.check()
                if time.monotonic() > deadline:
                    raise EngineError(f"the engine did not answer in {_ANSWER_TIMEOUT_S} s")
            return bytes(socket.recv())
