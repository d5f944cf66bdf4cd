"""The protocol between commands and a supervisor: lines of JSON, over a socket that only the owner can open.

A supervisor may be older than the command that talks to it, so the tags and field names on the wire must stay.
"""

import socket
from collections.abc import Callable, Iterable
from typing import Any, Literal

import msgspec
from msgspec import Struct, field

from tune.engine.errors import EngineError, Failure
from tune.engine.protocol import Adapter, EngineInfo, Role
from tune.engine.runtime.messages import Activity
from tune.tuner.deploy.registry.records import DeploymentRecord

MAX_LINE_BYTES = 16 << 20
_DESCRIBE_TIMEOUT_S = 5.0  # the other requests take as long as their update

DeploymentState = Literal["starting", "ready", "restarting", "updating", "stopping"]
BUSY_STATES = ("starting", "updating", "stopping")  # in which no update is taken


class DesiredState(Struct, frozen=True, kw_only=True):
    """A recipe, with the environment and files of the shell where `tune up` was typed.

    It holds secrets, so it is never written to disk.
    """

    recipe_yaml: str
    environment: dict[str, str]
    cwd: str
    model_folder: str | None = None
    file_stamps: dict[str, str] = {}  # by knob; a stamp changes with the files that the knob names
    cache_bytes: int | None = None  # a fixed size for each KV cache, in place of a share of the memory
    adapters: dict[str, Adapter] = {}


class Change(Struct, frozen=True):
    """How an update is carried out, with a line for the user on each difference.

    none:      nothing differs
    live:      the running processes take the new settings
    roll:      the replicas are replaced one at a time
    replace:   a new instance starts beside the old one, and then takes over
    recreate:  the old instance stops before the new one starts
    """

    action: Literal["none", "live", "roll", "replace", "recreate"]
    lines: list[str] = []

    @property
    def is_in_place(self) -> bool:
        return self.action in ("none", "live")


class ProcessStatus(Struct, frozen=True, kw_only=True):
    """One process of a deployment, as `tune ps --json` shows it."""

    role: str
    pid: int
    is_draining: bool
    replica: int | None = None
    host: str | None = None  # if it is not the supervisor's machine
    pool: Role | None = None


class PoolStatus(Struct, frozen=True, kw_only=True):
    """The size and load of one pool of replicas."""

    role: Role
    min: int
    max: int
    replicas: int  # that should be serving
    ready_replicas: int
    running: int = 0
    waiting: int = 0
    transfers: int = 0  # KV transfers under way
    loaded_tokens: int = 0  # this and the next two are totals of the replicas that run now
    saved_tokens: int = 0
    failed_transfers: int = 0


class DeploymentStatus(Struct, frozen=True, kw_only=True):
    """A snapshot of a running deployment."""

    name: str
    url: str
    model: str
    state: DeploymentState
    restarts: int
    processes: list[ProcessStatus]
    activity: Activity | None
    info: EngineInfo | None
    variables: dict[str, str]  # the environment variables that the recipe uses
    replicas: int = 1
    ready_replicas: int = 1
    cwd: str = ""  # against which the recipe's paths are read
    pools: list[PoolStatus] = []  # only with two pools, autoscaling or a KV connector


# To the supervisor


class Describe(Struct, frozen=True, tag=True):
    """A request for the status. With `desired`, the answer also says what applying that would change."""

    desired: DesiredState | None = field(default=None, name="wanted")


class Apply(Struct, frozen=True, tag=True):
    """A request to update the deployment."""

    desired: DesiredState = field(name="wanted")
    recreate: bool = False


class Scale(Struct, frozen=True, tag=True):
    """A request to change only the sizes of the pools. New replicas get the environment of the running ones."""

    sizes: dict[str, Any]  # by knob
    cache_bytes: int | None = None


ControlRequest = Describe | Apply | Scale

# From the supervisor: any number of notices, and then `Done` or a `Failure`


class Notice(Struct, frozen=True, tag="Said"):
    """A line of progress or a warning, for the user who waits for a start or an update."""

    text: str
    is_warning: bool = False


class Done(Struct, frozen=True, tag=True):
    """The last reply to a request that has succeeded."""

    status: DeploymentStatus
    change: Change | None = None


ControlReply = Notice | Done | Failure
SendReply = Callable[[ControlReply], None]


def socket_path(socket_folder: str) -> str:
    return f"{socket_folder}/control"


def encode_line(message: object) -> bytes:
    return msgspec.json.encode(message) + b"\n"


def read_replies(lines: Iterable[bytes], on_notice: Callable[[Notice], None]) -> Done | None:
    """Reads up to the last reply, and raises if that is a failure. Returns None if the replies break off."""
    for line in lines:
        reply: ControlReply = msgspec.json.decode(line, type=ControlReply)
        if isinstance(reply, Failure):
            raise reply.error()
        if isinstance(reply, Done):
            return reply
        on_notice(reply)
    return None


def ask(
    record: DeploymentRecord, request: ControlRequest, on_notice: Callable[[Notice], None] = lambda _: None
) -> Done:
    """Sends a request to a deployment's supervisor, and waits until it has been carried out."""
    try:
        with socket.socket(socket.AF_UNIX) as connection, connection.makefile("rb") as replies:
            connection.settimeout(_DESCRIBE_TIMEOUT_S if isinstance(request, Describe) else None)
            connection.connect(socket_path(record.socket_folder))
            connection.sendall(encode_line(request))
            if done := read_replies(replies, on_notice):
                return done
        cause = "it has stopped"
    except (OSError, msgspec.DecodeError) as error:
        cause = str(error)
    raise EngineError(f"the deployment {record.name} does not answer ({cause}); `tune down {record.name}` ends it")
