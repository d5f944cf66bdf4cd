"""Splits a chat reply into reasoning, content and tool calls as it arrives. Where pieces end makes no difference.

    [<think> reasoning </think>]  content  <tool_call> {"name": ..., "arguments": {...}} </tool_call>  ...
    [<think> reasoning </think>]  {"name": ..., "parameters": {...}}; ...                                 (Llama 3)

What looks like a call and is none, or names an unknown function, stays content.
"""

import contextlib
import json
import re
from collections.abc import Callable
from dataclasses import dataclass, field

from tune.engine.frontend.chat.template import ReplyFormat
from tune.engine.frontend.text.control_tokens import CALL, END_CALL, END_THINK, THINK

_PYTHON_TAG = "<|python_tag|>"
_SLICE_CHARACTERS = 4096
_HEAD = re.compile(
    r'\{\s*(?:"type"\s*:\s*"function"\s*,\s*)?"name"\s*:\s*"([^"\\]*)"\s*,\s*"(?:arguments|parameters)"\s*:\s*(?=\{)'
)


@dataclass
class CallPiece:
    index: int
    name: str | None  # only in a call's first piece
    arguments: str = ""


@dataclass
class ReplyPiece:
    reasoning: str = ""
    content: str = ""
    calls: list[CallPiece] = field(default_factory=list)


class _ObjectEnd:
    """Finds where a JSON object closes, reading each character once."""

    def __init__(self, depth: int = 0) -> None:
        self._depth, self._in_string, self._escaped = depth, False, False

    def find(self, text: str, start: int = 0) -> int | None:
        for index in range(start, len(text)):
            character = text[index]
            if self._in_string:
                self._in_string = self._escaped or character != '"'
                self._escaped = not self._escaped and character == "\\"
            elif character == '"':
                self._in_string = True
            elif character in "{}":
                self._depth += 1 if character == "{" else -1
                if self._depth == 0:
                    return index + 1
        return None


State = Callable[[], "State | None"]


class ReplyParser:
    """Each state takes what it can from the unread text, and returns the next state, or None to wait for more."""

    def __init__(self, reply: ReplyFormat) -> None:
        self.num_calls = 0
        self._format = reply
        self._state: State = self._thought if reply.in_thought else self._opening
        self._unread, self._last, self._piece = "", False, ReplyPiece()
        self._backlog = ""  # text that has arrived, and that no state has seen yet
        self._object, self._scanned = _ObjectEnd(), 0
        self._lead = ""  # what came before a possible call, and is content if it is none

    @property
    def made_whole_calls(self) -> bool:
        return self.num_calls > 0 and self._state not in (self._start_of_arguments, self._arguments)

    def feed(self, text: str, last: bool) -> ReplyPiece:
        """A state may read all the unread text again. So a long text goes in slices, and where much is held back,
        new text waits until there is a quarter as much. That keeps the time linear."""
        self._piece = ReplyPiece()
        self._backlog += text
        held = len(self._unread)
        if not last and held > _SLICE_CHARACTERS and len(self._backlog) < held // 4:
            return self._piece
        text, self._backlog = self._backlog, ""
        start = 0
        while True:
            end = start + max(_SLICE_CHARACTERS, len(self._unread))
            self._unread += text[start:end]
            self._last = last and end >= len(text)
            while following := self._state():
                self._state = following
            if (start := end) >= len(text):
                break
        if self._format.must_call:  # any content is the start of a call that was cut short
            self._piece.content = ""
        return self._piece

    def _take(self, count: int | None = None) -> str:
        taken = self._unread[:count]
        self._unread = self._unread[len(taken) :]
        return taken

    def _may_become(self, text: str, *markers: str) -> bool:
        return not self._last and any(marker.startswith(text) and marker != text for marker in markers)

    def _certain_length(self, marker: str) -> int:
        """Returns where the unread text may begin a tag, in which only the first character is a "<"."""
        at = self._unread.rfind("<", -len(marker))
        may_begin = at >= 0 and self._may_become(self._unread[at:], marker)
        return at if may_begin else len(self._unread)

    def _opening(self) -> State | None:
        if self._format.is_only_answer:
            return self._answer
        text = self._unread.lstrip()
        if text.startswith(THINK):
            self._unread = text.removeprefix(THINK)
            return self._thought
        return None if self._may_become(text, THINK) else self._answer

    def _thought(self) -> State | None:
        if END_THINK not in self._unread:
            self._piece.reasoning += self._take(self._certain_length(END_THINK))
            return None
        reasoning, _, self._unread = self._unread.partition(END_THINK)
        self._piece.reasoning += reasoning
        return self._after_thought

    def _after_thought(self) -> State | None:
        self._unread = self._unread.lstrip("\n")
        return self._answer if self._unread else None

    def _answer(self) -> State | None:
        if not self._format.function_names:
            self._piece.content += self._take()
            return None
        text = self._unread.lstrip()
        if self._may_become(text, _PYTHON_TAG):
            return None
        lead = len(self._unread) - len(text.removeprefix(_PYTHON_TAG))
        return self._expect_call(lead) if text.startswith(("{", _PYTHON_TAG)) else self._content

    def _content(self) -> State | None:
        """Whitespace before a call is no part of the content, so it waits for what follows."""
        at = self._unread.find(CALL)
        certain = self._unread[: at if at >= 0 else self._certain_length(CALL)]
        kept = self._take(len(certain if self._last and at < 0 else certain.rstrip()))
        self._piece.content += kept
        return self._expect_call(at - len(kept) + len(CALL)) if at >= 0 else None

    def _expect_call(self, lead: int) -> State:
        self._lead, self._object, self._scanned = self._take(lead), _ObjectEnd(), 0
        return self._call

    def _call(self) -> State | None:
        self._lead += self._take(len(self._unread) - len(self._unread.lstrip()))
        head = _HEAD.match(self._unread)
        if head and head[1] in self._format.function_names:
            self._begin_call(head[1])
            self._take(head.end())
            return self._start_of_arguments
        end = self._object.find(self._unread, self._scanned) if self._unread.startswith("{") else None
        self._scanned = len(self._unread)
        if end is None and not self._last and self._unread[:1] in ("", "{"):
            return None
        if end and self._read_whole_call(self._unread[:end]):
            self._take(end)
            return self._after_call
        self._piece.content += self._lead + self._take(end or 0)
        return self._content

    def _read_whole_call(self, text: str) -> bool:
        """For a call whose keys come in another order, or whose arguments are missing or written as a string."""
        with contextlib.suppress(ValueError, RecursionError):
            call = json.loads(text)
            name, arguments = call.get("name"), call.get("arguments", call.get("parameters"))
            arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
            known = isinstance(name, str) and name in self._format.function_names
            if known and (isinstance(arguments, dict) or (arguments is None and CALL in self._lead)):
                self._begin_call(name)
                self._add_arguments(json.dumps(arguments or {}))
                return True
        return False

    def _start_of_arguments(self) -> State | None:
        """No arguments are always written {}."""
        if self._unread.rstrip() == "{" and not self._last:
            return None
        self._unread, self._object = re.sub(r"^\{\s+\}", "{}", self._unread), _ObjectEnd()
        return self._arguments

    def _arguments(self) -> State | None:
        end = self._object.find(self._unread)
        self._add_arguments(self._take(end))
        if end is None:
            return None
        self._object = _ObjectEnd(depth=1)
        return self._rest_of_call

    def _rest_of_call(self) -> State | None:
        self._take(end := self._object.find(self._unread))
        return None if end is None else self._after_call

    def _after_call(self) -> State | None:
        self._unread = self._unread.lstrip(" \t\r\n;")
        if self._unread.startswith(END_CALL):
            self._take(len(END_CALL))
            return self._after_call
        return None if END_CALL.startswith(self._unread) else self._answer

    def _begin_call(self, name: str) -> None:
        self.num_calls += 1
        if self._reported:
            self._piece.calls.append(CallPiece(self.num_calls - 1, name))

    def _add_arguments(self, text: str) -> None:
        if text and self._reported:
            if not self._piece.calls:
                self._piece.calls.append(CallPiece(self.num_calls - 1, None))
            self._piece.calls[-1].arguments += text

    @property
    def _reported(self) -> bool:
        return self.num_calls == 1 or not self._format.one_call
