"""Decides whether there is room for a request: for its body, its answers and the memory that they will take.

Each bound refuses only once it has been reached. So an idle server takes any legal request, and a bound is passed by
at most one. Small requests have some room of their own, so that large ones cannot shut them out.
"""

import asyncio

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request

from tune.engine.config.schema import EngineConfig
from tune.engine.server.limits.shared_counters import SharedCounters

MAX_BODY_BYTES = 8 << 20
MAX_BODIES_BYTES = 64 << 20  # of all that are being read, or wait to be prepared
MAX_HELD_BYTES = 192 << 20  # for all admitted requests
_RESERVED_FOR_S = 2.0
_SMALL_BYTES = 128 << 10
_ROOM_FOR_SMALL_BYTES = 32 << 20


class _Memory:
    """A bound on bytes, and the small requests' room beside it."""

    def __init__(self, most_bytes: int, purpose: str) -> None:
        self._most_bytes = most_bytes
        self._purpose = purpose
        self._small_bytes = 0
        self._all_bytes = 0

    def require_room(self, wanted_bytes: int) -> None:
        fits_beside = wanted_bytes <= _SMALL_BYTES and self._small_bytes < _ROOM_FOR_SMALL_BYTES
        if self._all_bytes >= self._most_bytes and not fits_beside:
            raise _busy(f"other requests take up the server's {self._most_bytes >> 20} MiB for {self._purpose}")

    def resize(self, old_bytes: int, new_bytes: int) -> int:
        """Changes what one request holds, and returns its new size."""
        for sign, size in ((-1, old_bytes), (1, new_bytes)):
            self._all_bytes += sign * size
            if size <= _SMALL_BYTES:
                self._small_bytes += sign * size
        return new_bytes


class Admission:
    """Requests and answers are counted over all API servers of the port, and memory for this one."""

    def __init__(self, board: SharedCounters) -> None:
        self.board = board
        self.bodies = _Memory(MAX_BODIES_BYTES, "bodies")
        self.held = _Memory(MAX_HELD_BYTES, "prompts and answers")
        self._capacity = self._places = 0

    def configure(self, config: EngineConfig) -> None:
        self._capacity = config.most_open_answers
        self._places = self._capacity - config.scheduler.max_queue  # in the batches of all replicas

    def require_place(self, answers: int) -> None:
        """A request that is within its share of the batch will not wait, so a full queue does not stop it."""
        is_within_share = answers * (self.board.total("requests") + 1) <= self._places
        if self.board.total("answers") >= self._capacity and not is_within_share:
            raise _busy("the server's queue is full (scheduler.max_queue)")


class Ticket:
    """What one request holds. Whoever makes it must close it."""

    def __init__(self, admission: Admission) -> None:
        self._admission = admission
        self._body_bytes = 0
        self._held_bytes = 0
        self._answers = 0

    async def read_body(self, request: Request) -> bytes:
        """Room for a declared length is taken at once, or many half-read bodies would keep each other from ending.

        A body that is slow to come keeps only the room that it fills.
        """
        pieces, size = [], 0

        def give_back_unused_room() -> None:
            self._body_bytes = self._admission.bodies.resize(self._body_bytes, size)

        self._make_room_for_body(int(request.headers.get("content-length", 0)))
        timer = asyncio.get_running_loop().call_later(_RESERVED_FOR_S, give_back_unused_room)
        try:
            async for piece in request.stream():
                size += len(piece)
                self._make_room_for_body(size)
                pieces.append(piece)
        except ClientDisconnect:
            raise HTTPException(400, "the body was cut short") from None
        finally:
            timer.cancel()
        return b"".join(pieces)

    def take_places(self, answers: int) -> None:
        self.set_open_answers(0)
        self._admission.require_place(answers)
        self.set_open_answers(answers)

    def set_open_answers(self, answers: int) -> None:
        board = self._admission.board
        board["requests"] += bool(answers) - bool(self._answers)
        board["answers"] += answers - self._answers
        self._answers = answers

    def hold(self, held_bytes: int) -> None:
        """Exchanges the body's room for that of what has been made of it."""
        self._body_bytes = self._admission.bodies.resize(self._body_bytes, 0)
        self._admission.held.require_room(held_bytes)
        self._held_bytes = self._admission.held.resize(self._held_bytes, held_bytes)

    def close(self) -> None:
        self.set_open_answers(0)
        self._body_bytes = self._admission.bodies.resize(self._body_bytes, 0)
        self._held_bytes = self._admission.held.resize(self._held_bytes, 0)

    def _make_room_for_body(self, size_bytes: int) -> None:
        if size_bytes > MAX_BODY_BYTES:
            raise HTTPException(413, f"the body is larger than {MAX_BODY_BYTES >> 20} MiB")
        if size_bytes > self._body_bytes:
            self._admission.bodies.require_room(size_bytes)
            self._body_bytes = self._admission.bodies.resize(self._body_bytes, size_bytes)


def _busy(reason: str) -> HTTPException:
    return HTTPException(503, reason, {"Retry-After": "1"})
