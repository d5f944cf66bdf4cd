"""What is known about a reply before the model writes it."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from tune.engine.frontend.chat.formats.syntax import ToolFormat
from tune.engine.protocol import Json


@dataclass(frozen=True, kw_only=True)
class ReplyFormat:
    """The tool format, and what one request's prompt and settings add to it. Parser and grammar both follow it."""

    format: ToolFormat
    markers: Mapping[str, int] = field(default_factory=dict)  # the added tokens that its texts hold, with their ids
    functions: Mapping[str, Json] = field(default_factory=dict)  # that may be called, with their parameters' schemas
    in_reasoning: bool = False  # the prompt has opened it
    may_think: bool = False  # the model is known to open it by itself
    is_continued: bool = False  # the prompt holds the start of the content
    must_call: bool = False
    one_call: bool = False  # later calls are dropped
    writes_several_calls: bool = True  # the model was trained to, so a grammar may let it
    is_only_answer: bool = False  # it is one of some given strings without reasoning, so a <think> in it is text
    has_short_ids: bool = False  # the template takes only call ids of nine characters
