"""A reply as a sequence of blocks that are opened, filled and closed. Responses and Messages both send it so."""

import secrets
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

from tune.engine.frontend.chat.fitting.rewrites import SHORT_ID_LEN
from tune.engine.frontend.chat.formats.reply import ReplyFormat
from tune.engine.frontend.chat.parsing.reply_parser import ReplyParser, ReplyPiece
from tune.engine.frontend.outputs.generation import Generation
from tune.engine.protocol import Json
from tune.engine.server.dialect.interface import StreamBuilder


def new_call_id(reply: ReplyFormat, prefix: str) -> str:
    """Returns an id for a tool call, which the model's template will take back."""
    digits = secrets.token_hex(12)
    return digits[:SHORT_ID_LEN] if reply.has_short_ids else prefix + digits


@dataclass(kw_only=True)
class Block:
    """A run of reasoning, a run of content, or one tool call."""

    index: int
    kind: Literal["reasoning", "content", "call"]
    name: str = ""  # of a call's function
    call_id: str = ""
    parts: list[str] = field(default_factory=list)  # of its text, which for a call is the arguments
    is_cut_short: bool = False

    @property
    def text(self) -> str:
        return "".join(self.parts)


class BlockBuilder(StreamBuilder):
    """Builds the response to a chat with one choice. The whole response has just what its stream would have."""

    call_id_prefix: str

    def __init__(self, generation: Generation, is_streamed: bool) -> None:
        assert generation.input.reply is not None
        self.generations = [generation]
        self.is_streamed = is_streamed
        self._generation = generation
        self._choice = generation.choices[0]
        self._reply = generation.input.reply
        self._parser = ReplyParser(self._reply)
        self._blocks: list[Block] = []
        self._has_started = False

    @abstractmethod
    def _start_events(self) -> Iterator[Json]: ...

    @abstractmethod
    def _open_events(self, block: Block) -> Iterator[Json]: ...

    @abstractmethod
    def _delta_events(self, block: Block, text: str) -> Iterator[Json]: ...

    @abstractmethod
    def _close_events(self, block: Block) -> Iterator[Json]: ...

    def events(self, generation: Generation) -> Iterator[Json]:
        if not self._has_started:
            self._has_started = True
            yield from self._start_events()
        delta = self._choice.take_delta()
        if delta is None:
            return
        is_last = self._choice.finish_reason is not None
        for piece in self._parser.feed(delta.text, is_last):
            yield from self._add(piece)
        if is_last:
            if not self._blocks:
                yield from self._open(Block(index=0, kind="content"))
            last = self._blocks[-1]
            was_stopped = self._choice.finish_reason == "stop"
            last.is_cut_short = self._parser.is_in_call if last.kind == "call" else not was_stopped
            yield from self._close_events(last)

    def _read_the_rest(self) -> None:
        """Fills the blocks of a response that is not streamed."""
        for _ in self.events(self._generation):
            pass

    @property
    def _num_reasoning_tokens(self) -> int:
        return self._choice.num_tokens_before(self._parser.reasoning_end)

    def _add(self, piece: ReplyPiece) -> Iterator[Json]:
        index = len(self._blocks)
        if piece.kind == "call":
            call_id = new_call_id(self._reply, self.call_id_prefix)
            yield from self._open(Block(index=index, kind="call", name=piece.text, call_id=call_id))
            return
        if piece.kind != "arguments" and (not self._blocks or self._blocks[-1].kind != piece.kind):
            yield from self._open(Block(index=index, kind=piece.kind))
        self._blocks[-1].parts.append(piece.text)
        yield from self._delta_events(self._blocks[-1], piece.text)

    def _open(self, block: Block) -> Iterator[Json]:
        if self._blocks:
            yield from self._close_events(self._blocks[-1])
        self._blocks.append(block)
        yield from self._open_events(block)
