"""The records that pass between a child process and its parent."""

from pathlib import Path
from typing import Any

from msgspec import Struct

from tune.engine.errors import Failure
from tune.engine.protocol import Adapter, EngineInfo, EngineLoad, LocalRank
from tune.engine.runtime.wire import Wire

BEAT_S = 0.5

# Parent to child


class Serving(Struct, frozen=True, tag=True):
    """The settings of an API server that can change while it runs."""

    config_json: str
    api_key: str | None = None
    limits_s: dict[str, float] = {}  # of the SLOs, by metric
    log_requests: bool = False
    adapters: dict[str, Adapter] = {}


class Drain(Struct, frozen=True, tag=True):
    """Take nothing new, finish what has begun, and exit."""

    grace_s: float  # then what is left gets an error, or goes to another replica
    linger_s: float = 0.0  # how long a connection must have been idle to be closed


class Meet(Struct, frozen=True, tag=True):
    """Where a core waits for its workers. It tells its parent, and that tells them."""

    address: str
    is_for_cores: bool = False  # the first of the replicas in lockstep waits for the others


class Launch(Struct, frozen=True):
    """What a child is told first. The machine that starts it fills in `wire` and `model_folder`."""

    config_json: str
    name: str = "core"  # of its replica, or of the API servers' coordinator
    rank: int = 0  # among that replica's workers, or those API servers
    seat: LocalRank = LocalRank()
    replica: int = 0  # among those in lockstep
    wire: Wire = Wire("")
    model_folder: str | None = None
    listener_fd: int | None = None
    # For an API server:
    server_json: str | None = None
    serving: Serving | None = None
    resumes: bool = False  # a lost replica will be replaced

    @property
    def folder(self) -> Path | None:
        return None if self.model_folder is None else Path(self.model_folder)


Instruction = Serving | Drain | Meet

# Child to parent


class Progress(Struct, frozen=True, tag=True):
    text: str


class Ready(Struct, frozen=True, tag=True):
    info: EngineInfo | None = None
    addresses: tuple[str, ...] = ()  # of a core, or of all in lockstep


class Loaded(Struct, frozen=True, tag=True):
    """A core's load, a few times a second while it changes."""

    load: EngineLoad
    serial: int


class Activity(Struct, frozen=True):
    running: int = 0
    waiting: int = 0
    cache_usage: float = 0.0
    within_slo: float | None = None  # the share of recent requests, if there are any and an SLO
    # This API server's own, since it started: the seconds and the number of first tokens, and of gaps between tokens.
    latencies: tuple[float, int, float, int] = (0.0, 0, 0.0, 0)


class Beat(Struct, frozen=True, tag=True):
    """Says that the child is not frozen."""

    activity: Activity | None = None
    requests: list[dict[str, Any]] = []  # for the log


Report = Progress | Meet | Ready | Loaded | Beat | Failure
