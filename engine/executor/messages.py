"""What a core and its worker processes say to each other."""

from msgspec import Struct

from tune.engine.models.footprint import CacheSize
from tune.engine.protocol import EngineInfo, LogitsEdits, Step, StepResult, Transfer

# The start. Each worker sends these three in turn, and the core answers when it has one from all.


class Arrival(Struct, tag=True):
    rank: int
    socket_folder: str  # those with the core's own can map its memory
    store: tuple[str, int] | None  # where torch.distributed meets; from the first worker
    shared_memory: str | None  # for collectives; from each stage's first rank
    experts_memory: str | None = None  # and from each rank of the first replica in lockstep


class Sized(Struct, tag=True):
    cache: CacheSize


class Started(Struct, tag=True):
    info: EngineInfo
    is_queued: bool
    drafter: tuple[int, int] | None  # its depth and context_len


class Meeting(Struct, tag=True):
    arrivals: list[list[Arrival]]  # by replica in lockstep, and by rank
    queue: str | None  # the path of the broadcast queue, for a worker that can map it


# Steps. All workers get a Forward or a Move, and only the last stage the others.


class Forward(Struct, tag=True, array_like=True):
    step: Step
    least_rows: int = 0


class Sample(Struct, tag=True, array_like=True):
    steers: dict[int, LogitsEdits]


class Follow(Struct, tag=True, array_like=True):
    step: Step
    sources: list[int]


class Draft(Struct, tag=True, array_like=True):
    rounds: list[Step]


class Move(Struct, tag=True, array_like=True):
    """Each worker answers each transfer with a Moved, whenever that ends."""

    transfers: list[Transfer]


class Adapted(Struct, tag=True):
    """Each worker answers each Forward that brings adapters, since any of them may fail to read one."""

    number: int  # among those
    errors: dict[int, str]  # by the chunk's index


Call = Forward | Sample | Follow | Draft | Move
Answer = list[StepResult]  # from the last stage's first rank, to each Sample and Draft in turn
