"""What commands and a supervisor say to each other: lines of JSON, over a socket that only the owner can open."""

import socket
from collections.abc import Callable, Iterable
from typing import Any, Literal

import msgspec
from msgspec import Struct

from tune.engine.config.pools import Role
from tune.engine.errors import EngineError, Failure
from tune.engine.protocol import Adapter, EngineInfo
from tune.engine.runtime.messages import Activity
from tune.tuner.deploy.registry.records import Record

MAX_LINE_BYTES = 16 << 20
_ANSWER_WITHIN_S = 5.0

State = Literal["starting", "ready", "restarting", "updating", "stopping"]
BUSY = ("starting", "updating", "stopping")  # states in which no update is taken


class Wanted(Struct, frozen=True):
    """A recipe, with all that it means in the shell where `tune up` was typed. It is never written to disk."""

    recipe_yaml: str
    environment: dict[str, str]
    cwd: str
    model_folder: str | None = None
    file_stamps: dict[str, str] = {}  # by knob; a stamp changes with the file
    cache_bytes: int | None = None  # in place of a share of the memory
    adapters: dict[str, Adapter] = {}


class Change(Struct, frozen=True):
    action: Literal["none", "live", "roll", "replace", "recreate"]
    lines: list[str] = []

    @property
    def is_in_place(self) -> bool:
        return self.action in ("none", "live")


class Process(Struct, frozen=True):
    role: str
    pid: int
    is_draining: bool
    replica: int | None = None
    host: str | None = None  # if it is not the supervisor's machine
    pool: Role | None = None


class PoolStatus(Struct, frozen=True):
    role: Role
    min: int
    max: int
    replicas: int  # that are to serve
    ready_replicas: int
    running: int = 0
    waiting: int = 0
    transfers: int = 0  # under way
    loaded_tokens: int = 0  # by the replicas that run now
    saved_tokens: int = 0
    failed_transfers: int = 0


class Status(Struct, frozen=True):
    name: str
    url: str
    model: str
    state: State
    restarts: int
    processes: list[Process]
    activity: Activity | None
    info: EngineInfo | None
    variables: dict[str, str]  # those that the recipe uses
    replicas: int = 1
    ready_replicas: int = 1
    cwd: str = ""  # against which the recipe's paths are read
    pools: list[PoolStatus] = []  # if it has two, a range, or a connector


# To the supervisor


class Describe(Struct, frozen=True, tag=True):
    """With `wanted`, the answer also says what that would change."""

    wanted: Wanted | None = None


class Apply(Struct, frozen=True, tag=True):
    wanted: Wanted
    recreate: bool = False


class Scale(Struct, frozen=True, tag=True):
    """Changes the sizes of the pools alone. New replicas get the surroundings of the running ones."""

    sizes: dict[str, Any]  # by knob
    cache_bytes: int | None = None


Request = Describe | Apply | Scale

# From the supervisor


class Said(Struct, frozen=True, tag=True):
    text: str
    is_warning: bool = False


class Done(Struct, frozen=True, tag=True):
    status: Status
    change: Change | None = None


Reply = Said | Done | Failure


def socket_path(socket_folder: str) -> str:
    return f"{socket_folder}/control"


def line_of(message: object) -> bytes:
    return msgspec.json.encode(message) + b"\n"


def follow(lines: Iterable[bytes], hear: Callable[[Said], None]) -> Done | None:
    """Returns None if the replies break off."""
    for line in lines:
        reply: Reply = msgspec.json.decode(line, type=Reply)
        if isinstance(reply, Failure):
            raise reply.error()
        if isinstance(reply, Done):
            return reply
        hear(reply)
    return None


def ask(record: Record, request: Request, hear: Callable[[Said], None] = lambda _: None) -> Done:
    try:
        with socket.socket(socket.AF_UNIX) as connection, connection.makefile("rb") as replies:
            connection.settimeout(_ANSWER_WITHIN_S if isinstance(request, Describe) else None)
            connection.connect(socket_path(record.socket_folder))
            connection.sendall(line_of(request))
            done, cause = follow(replies, hear), "it has stopped"
    except (OSError, msgspec.DecodeError) as error:
        done, cause = None, str(error)
    if done is None:
        raise EngineError(f"the deployment {record.name} does not answer ({cause}); `tune down {record.name}` ends it")
    return done
