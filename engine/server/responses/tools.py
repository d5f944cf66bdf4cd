"""Translates the tools of the Responses API into a chat's functions."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from pydantic import Field

from tune.engine.config.knobs import nearest
from tune.engine.errors import RequestError
from tune.engine.frontend.chat.conversation import MAX_TOOLS
from tune.engine.protocol import Json
from tune.engine.server.dialect.translation import OpenRecord, function_tool, read_at

CUSTOM_ARGUMENT = "input"  # to the model, a custom tool is a function of this one string
_OWN_TYPES = ("function", "custom")
_NEAR_MISS = 0.8  # any type that is less similar to these counts as hosted


class _Typed(OpenRecord):
    """Any tool, read only for its type."""

    type: str


class _InputFormat(OpenRecord):
    """What a custom tool's input must follow."""

    type: Literal["text", "grammar"] = "text"
    syntax: Literal["lark", "regex"] = "lark"
    definition: str = ""


class _Tool(OpenRecord):
    """A function, a custom tool, or a namespace of those."""

    name: str
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None
    format: _InputFormat = _InputFormat()
    tools: list[Any] = Field([], max_length=MAX_TOOLS)


class ToolName(NamedTuple):
    """A tool as its client knows it."""

    name: str
    namespace: str | None = None
    is_custom: bool = False


def flat_name(name: str, namespace: str | None) -> str:
    """Returns the name under which the model knows a tool."""
    return f"{namespace.removesuffix('__')}__{name}" if namespace else name


class Toolbox:
    """A request's tools. Hosted ones, such as web search, are left out, since nothing here could run them."""

    def __init__(self) -> None:
        self.functions: dict[str, Json] = {}  # by their flat names. A later definition replaces an earlier one.
        self.names: dict[str, ToolName] = {}  # likewise
        self.joined: list[object] = []  # in the course of the conversation, as they were given
        self._hosted_types: list[str] = []

    def join(self, place: str, tools: Sequence[object]) -> None:
        self.add(place, tools)
        self.joined += tools

    def add(self, place: str, tools: Sequence[object], namespace: _Tool | None = None) -> None:
        for index, given in enumerate(tools):
            at = f"{place}.{index}"
            kind = read_at(at, _Typed, given).type
            if kind == "namespace" and not namespace:
                inner = read_at(at, _Tool, given)
                self.add(f"{at}.tools", inner.tools, inner)
            elif kind in _OWN_TYPES:
                self._add_tool(read_at(at, _Tool, given), kind == "custom", namespace, is_first=index == 0)
            elif guess := nearest(kind[:80], _OWN_TYPES, _NEAR_MISS):
                raise RequestError(f"{at}.type", f"is not a known type; did you mean {guess}?")
            else:
                self._hosted_types.append(kind)

    def chat_choice(self, choice: object) -> object:
        """Translates `tool_choice`. It refuses one that could be met only by a hosted tool."""
        match choice:
            case "required" if self._hosted_types and not self.functions:
                raise _forces_hosted(self._hosted_types[0])
            case None | "auto" | "none" | "required":
                return choice
            case {"type": "function" | "custom", "name": str()}:
                return self._named(choice)
            case {"type": "allowed_tools", "mode": mode, "tools": list(tools)} if len(tools) <= MAX_TOOLS:
                own = [self._named(each) for each in tools if isinstance(each, dict) and each.get("type") in _OWN_TYPES]
                return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": own}}
            case {"type": str(kind)} if kind not in (*_OWN_TYPES, "allowed_tools"):
                raise _forces_hosted(kind)
        raise RequestError(
            "tool_choice", 'expected none, auto, required, allowed_tools or {"type": "function", "name": NAME}'
        )

    def _named(self, reference: Any) -> Json:
        """A reference may leave out the namespace."""
        name = flat_name(str(reference.get("name")), str(reference.get("namespace") or ""))
        if name not in self.names:
            name = next((flat for flat, tool in self.names.items() if tool.name == name), name)
        return {"type": "function", "function": {"name": name}}

    def _add_tool(self, tool: _Tool, is_custom: bool, namespace: _Tool | None, is_first: bool) -> None:
        if len(self.functions) == MAX_TOOLS:
            raise RequestError("tools", f"there are more than {MAX_TOOLS}")
        name = flat_name(tool.name, namespace.name if namespace else None)
        self.names[name] = ToolName(tool.name, namespace.name if namespace else None, is_custom)
        descriptions = [namespace.description if namespace and is_first else None, tool.description]
        parameters = _custom_parameters(tool.format) if is_custom else tool.parameters
        description = "\n".join(filter(None, descriptions)) or None
        self.functions[name] = function_tool(name, description, parameters, tool.strict)


def _custom_parameters(wanted: _InputFormat) -> Json:
    """A Lark grammar cannot be enforced inside a call's string, so the model is only shown it."""
    text: Json = {"type": "string"}
    if wanted.type == "grammar" and wanted.syntax == "regex":
        text["pattern"] = f"^(?:{wanted.definition})$"
    elif wanted.type == "grammar":
        text["description"] = f"Text that follows this Lark grammar:\n{wanted.definition}"
    return {"type": "object", "properties": {CUSTOM_ARGUMENT: text}, "required": [CUSTOM_ARGUMENT]}


def _forces_hosted(kind: str) -> RequestError:
    return RequestError("tool_choice", f"forces the hosted tool {kind!r:.80}, which cannot run here")
