"""The made-up chat with which a template is probed. Its words occur in no template, so they can be found again."""

from collections.abc import Callable, Mapping
from typing import Any

from tune.engine.errors import RequestError
from tune.engine.frontend.chat.fitting.rewrites import TemplateInput
from tune.engine.protocol import Json

QUESTION = "zqquestion"
ANSWER = "zqanswer"
THOUGHT = "zqthought"
RESULT = "zqresult"
DESCRIPTION = "zqdescription"
NAMES = ("zqfirst", "zqsecond")
KEYS = ("zqkeya", "zqkeyb")
VALUES = ("zqvaluea", "zqvalueb")
IDS = ("zqidfirst", "zqidsecnd")  # of nine characters, as Mistral's templates demand

# Takes a chat, whether the assistant's turn is to be opened, and the template's variables. May raise RequestError.
Render = Callable[[TemplateInput, bool, Mapping[str, Any]], str]

_PARAMETERS = {
    "type": "object",
    "properties": {key: {"type": "string", "description": DESCRIPTION} for key in KEYS},
    "required": [KEYS[0]],
}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": DESCRIPTION, "parameters": _PARAMETERS}}
    for name in NAMES
]


def turn(role: str, content: str = "", **fields: Any) -> Json:
    return {"role": role, "content": content, **fields}


USER = turn("user", QUESTION)


def call(index: int = 0, arguments: Json | None = None) -> Json:
    """Returns a call of the first or the second function, by default with one argument."""
    function = {"name": NAMES[index], "arguments": arguments or {KEYS[0]: VALUES[index]}}
    return {"id": IDS[index], "type": "function", "function": function}


def calling(*calls: Json, **fields: Any) -> Json:
    return turn("assistant", tool_calls=list(calls or [call()])) | fields


def result(index: int = 0) -> Json:
    return turn("tool", RESULT, tool_call_id=IDS[index])


def try_render(render: Render, chat: TemplateInput, new_turn: bool = False, **variables: Any) -> str:
    """Returns the prompt, or "" if the template refuses the chat."""
    try:
        return render(chat, new_turn, variables)
    except RequestError:
        return ""
