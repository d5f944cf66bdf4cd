"""The records that pass between a child process and its parent."""

from pathlib import Path
from typing import Any

from msgspec import Struct

from tune.engine.errors import Failure
from tune.engine.protocol import EngineInfo

BEAT_S = 0.5

# Parent to child


class Serving(Struct, frozen=True, tag=True):
    """The settings of an API server that can change while it runs."""

    scheduler_json: str
    api_key: str | None = None
    limits_s: dict[str, float] = {}  # of the SLOs, by metric
    log_requests: bool = False


class Drain(Struct, frozen=True, tag=True):
    """Take no new connections, finish what has begun, and exit."""

    grace_s: float  # then what is left gets an error
    linger_s: float = 0.0  # how long a connection must have been idle to be closed


class Launch(Struct, frozen=True):
    """What a child is told first."""

    config_json: str
    model_folder: str | None
    socket_folder: str  # only its owner can enter it, and so reach the core
    core_name: str = "core"
    # For an API server:
    server_json: str | None = None
    listener_fd: int | None = None
    serving: Serving | None = None
    resumes: bool = False  # a lost core will be replaced

    @property
    def folder(self) -> Path | None:
        return None if self.model_folder is None else Path(self.model_folder)

    @property
    def core_address(self) -> str:
        return f"ipc://{self.socket_folder}/{self.core_name}"


Instruction = Serving | Drain

# Child to parent


class Progress(Struct, frozen=True, tag=True):
    text: str


class Ready(Struct, frozen=True, tag=True):
    info: EngineInfo | None = None


class Activity(Struct, frozen=True):
    running: int = 0
    waiting: int = 0
    cache_usage: float = 0.0
    within_slo: float | None = None  # the share of recent requests, if there are any and an SLO


class Beat(Struct, frozen=True, tag=True):
    """Says that the child is not frozen."""

    activity: Activity | None = None
    requests: list[dict[str, Any]] = []  # for the log


Report = Progress | Ready | Beat | Failure
