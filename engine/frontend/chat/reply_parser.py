"""Splits a chat reply into reasoning, content and tool calls as it arrives.

    [<think> reasoning </think>]  content  <tool_call> {"name": ..., "arguments": {...}} </tool_call>  ...
    [<think> reasoning </think>]  {"name": ..., "parameters": {...}}; ...                                 (Llama 3)

Text that only looks like a call, or that names an unknown function, stays content. The result does not depend on how
the text is cut into pieces.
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
# A call up to the opening brace of its arguments. From there on it can be streamed.
_CALL_HEAD = re.compile(
    r'\{\s*(?:"type"\s*:\s*"function"\s*,\s*)?"name"\s*:\s*"([^"\\]*)"\s*,\s*"(?:arguments|parameters)"\s*:\s*(?=\{)'
)


@dataclass
class ToolCallDelta:
    """The next part of a tool call."""

    index: int
    name: str | None  # only in a call's first piece
    arguments: str = ""


@dataclass
class ReplyDelta:
    """What some new text has added to a reply."""

    reasoning: str = ""
    content: str = ""
    calls: list[ToolCallDelta] = field(default_factory=list)


class _JsonObjectScanner:
    """Finds where a JSON object closes, reading each character once."""

    def __init__(self, depth: int = 0) -> None:
        self._depth = depth
        self._in_string = False
        self._escaped = False

    def find(self, text: str, start: int = 0) -> int | None:
        """Reads on from `start`, and returns the index after the closing brace if `text` has it."""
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
    """A streaming parser for one reply, written as a state machine.

    Each state is a method. It takes what it can from the unread text, and returns the next state, or None to wait for
    more.
    """

    def __init__(self, reply: ReplyFormat) -> None:
        self.num_calls = 0
        self._format = reply
        self._state: State = self._reasoning if reply.in_reasoning else self._opening
        self._unread = ""
        self._last = False  # no text will follow the unread text
        self._delta = ReplyDelta()  # what the present call of `feed` will return
        self._backlog = ""  # text that has arrived, and that no state has seen yet
        self._scanner = _JsonObjectScanner()
        self._scanned = 0  # how much of the unread text the scanner has seen
        self._lead = ""  # the tag and spaces before a possible call, which are content if it turns out to be none

    @property
    def made_whole_calls(self) -> bool:
        return self.num_calls > 0 and self._state not in (self._start_of_arguments, self._arguments)

    def feed(self, text: str, last: bool) -> ReplyDelta:
        """Takes the reply's next text, and returns what is now certain. `last` says that the reply ends here.

        A state may read all the unread text again. To keep the time linear, a long text is fed in slices, and while
        much text is held back, new text waits until there is a quarter as much.
        """
        self._delta = ReplyDelta()
        self._backlog += text
        held = len(self._unread)
        if not last and held > _SLICE_CHARACTERS and len(self._backlog) < held // 4:
            return self._delta
        text, self._backlog = self._backlog, ""
        start = 0
        while True:
            end = start + max(_SLICE_CHARACTERS, len(self._unread))
            self._unread += text[start:end]
            self._last = last and end >= len(text)
            self._run_states()
            if end >= len(text):
                break
            start = end
        if self._format.must_call:  # any content is the start of a call that was cut short
            self._delta.content = ""
        return self._delta

    def _run_states(self) -> None:
        while True:
            following = self._state()
            if following is None:
                return
            self._state = following

    def _take(self, count: int | None = None) -> str:
        taken = self._unread[:count]
        self._unread = self._unread[len(taken) :]
        return taken

    def _may_become(self, text: str, *markers: str) -> bool:
        """Whether more text could complete `text` to one of the markers."""
        return not self._last and any(marker.startswith(text) and marker != text for marker in markers)

    def _certain_length(self, marker: str) -> int:
        """Returns how much of the unread text is surely not part of `marker`, a tag with just one "<"."""
        at = self._unread.rfind("<", -len(marker))
        may_begin = at >= 0 and self._may_become(self._unread[at:], marker)
        return at if may_begin else len(self._unread)

    def _opening(self) -> State | None:
        if self._format.is_only_answer:
            return self._after_opening
        text = self._unread.lstrip()
        if text.startswith(THINK):
            self._unread = text.removeprefix(THINK)
            return self._reasoning
        return None if self._may_become(text, THINK) else self._after_opening

    def _reasoning(self) -> State | None:
        if END_THINK not in self._unread:
            self._delta.reasoning += self._take(self._certain_length(END_THINK))
            return None
        reasoning, _, self._unread = self._unread.partition(END_THINK)
        self._delta.reasoning += reasoning
        return self._after_reasoning

    def _after_reasoning(self) -> State | None:
        self._unread = self._unread.lstrip("\n")
        return self._after_opening if self._unread else None

    def _after_opening(self) -> State | None:
        if not self._format.function_names:
            self._delta.content += self._take()
            return None
        text = self._unread.lstrip()
        if self._may_become(text, _PYTHON_TAG):
            return None
        lead = len(self._unread) - len(text.removeprefix(_PYTHON_TAG))
        return self._expect_call(lead) if text.startswith(("{", _PYTHON_TAG)) else self._content

    def _content(self) -> State | None:
        """Passes content on, up to a call. Trailing whitespace waits, since it is dropped before a call."""
        at = self._unread.find(CALL)
        certain = self._unread[: at if at >= 0 else self._certain_length(CALL)]
        kept = self._take(len(certain if self._last and at < 0 else certain.rstrip()))
        self._delta.content += kept
        return self._expect_call(at - len(kept) + len(CALL)) if at >= 0 else None

    def _expect_call(self, lead: int) -> State:
        self._lead = self._take(lead)
        self._scanner = _JsonObjectScanner()
        self._scanned = 0
        return self._call

    def _call(self) -> State | None:
        """Decides whether the JSON object that starts here is a call."""
        self._lead += self._take(len(self._unread) - len(self._unread.lstrip()))
        head = _CALL_HEAD.match(self._unread)
        if head and head[1] in self._format.function_names:
            self._begin_call(head[1])
            self._take(head.end())
            return self._start_of_arguments
        end = self._scanner.find(self._unread, self._scanned) if self._unread.startswith("{") else None
        self._scanned = len(self._unread)
        if end is None and not self._last and self._unread[:1] in ("", "{"):
            return None
        if end and self._read_whole_call(self._unread[:end]):
            self._take(end)
            return self._after_call
        self._delta.content += self._lead + self._take(end or 0)
        return self._content

    def _read_whole_call(self, text: str) -> bool:
        """Reports `text` if it is a call that could not be streamed, and returns whether it is.

        Such a call has its keys in another order, or its arguments are missing or written as a string.
        """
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
        """Waits to see whether the arguments are empty, to report them as {} without whitespace."""
        if self._unread.rstrip() == "{" and not self._last:
            return None
        self._unread = re.sub(r"^\{\s+\}", "{}", self._unread)
        self._scanner = _JsonObjectScanner()
        return self._arguments

    def _arguments(self) -> State | None:
        end = self._scanner.find(self._unread)
        self._add_arguments(self._take(end))
        if end is None:
            return None
        self._scanner = _JsonObjectScanner(depth=1)
        return self._rest_of_call

    def _rest_of_call(self) -> State | None:
        end = self._scanner.find(self._unread)
        self._take(end)
        return None if end is None else self._after_call

    def _after_call(self) -> State | None:
        self._unread = self._unread.lstrip(" \t\r\n;")
        if self._unread.startswith(END_CALL):
            self._take(len(END_CALL))
            return self._after_call
        return None if END_CALL.startswith(self._unread) else self._after_opening

    def _begin_call(self, name: str) -> None:
        self.num_calls += 1
        if self._reported:
            self._delta.calls.append(ToolCallDelta(self.num_calls - 1, name))

    def _add_arguments(self, text: str) -> None:
        if text and self._reported:
            if not self._delta.calls:
                self._delta.calls.append(ToolCallDelta(self.num_calls - 1, None))
            self._delta.calls[-1].arguments += text

    @property
    def _reported(self) -> bool:
        """Whether the present call is passed on. If only one is allowed, later ones are dropped."""
        return self.num_calls == 1 or not self._format.one_call
