"""What a head and its nodes say to each other."""

import importlib.metadata

from msgspec import Struct

from tune.engine.errors import Failure
from tune.engine.runtime.messages import Instruction, Launch, Loaded, Meet, Progress, Ready


def own_version() -> str:
    return importlib.metadata.version("tune-serve")


class Pulse(Struct, tag=True):
    """Goes both ways. The head's says after how much silence a node, or a process on one, counts as lost."""

    timeout_s: float = 0.0


# Node to head


class Join(Struct, tag=True):
    """This and Refusal must stay readable for other versions."""

    version: str
    node: str
    host: str
    settings: dict[str, str]  # of its recipe; a node that Ray has started has none
    process: str  # tells a node that comes back from another with its name
    deployment: str = ""  # which it was part of before; the recipe may have been updated since


class Leaving(Struct, tag=True):
    grace_s: float


class Spawned(Struct, tag=True):
    pid: int


class Line(Struct, tag=True):
    text: str


class Heard(Struct, tag=True):
    """Of one process. A Failure is the last."""

    number: int
    event: Spawned | Progress | Meet | Ready | Loaded | Line | Failure


ToHead = Join | Pulse | Leaving | Heard

# Head to node


class Welcome(Struct, tag=True):
    deployment: str


class Refusal(Struct, tag=True):
    text: str
    retry_s: float = 0.0  # for how long the cause may yet pass


class Start(Struct, tag=True):
    number: int
    role: str
    launch: Launch
    model: str  # the fingerprint of the head's files


class Tell(Struct, tag=True):
    number: int
    instruction: Instruction


class Kill(Struct, tag=True):
    number: int


class Forgotten(Struct, tag=True):
    """The head took the node for lost, so that has to join anew."""


class Goodbye(Struct, tag=True):
    pass


ToNode = Welcome | Refusal | Pulse | Start | Tell | Kill | Forgotten | Goodbye
