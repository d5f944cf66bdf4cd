"""Rewrites the messages that a chat template would refuse or drop. All others reach it as they came.

No rewrite looks ahead to later turns, so the prompt of a longer chat begins with that of the shorter one, and the
prefix cache serves it.
"""

import hashlib
import itertools
import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Self

from tune.engine.errors import RequestError
from tune.engine.frontend.chat.fitting.parameters import with_plain_parameters, with_references_inlined
from tune.engine.frontend.chat.fitting.traits import TemplateTraits
from tune.engine.frontend.chat.formats.syntax import CallSyntax
from tune.engine.frontend.chat.formats.writing import write_calls
from tune.engine.protocol import Json

SHORT_ID_LEN = 9
_USUAL_ROLES = ("system", "user", "assistant", "tool")
_SHORT_ID = re.compile(f"[A-Za-z0-9]{{{SHORT_ID_LEN}}}")


@dataclass(frozen=True)
class TemplateInput:
    """What a chat template is given."""

    messages: list[Json]
    tools: list[Json] | None = None
    documents: list[Json] | None = None

    def with_guide(self, guide: str) -> Self:
        """Returns it with some text at the end of its system message, which it gains if it has none."""
        first, *rest = self.messages
        if first["role"] != "system":
            return replace(self, messages=[{"role": "system", "content": guide}, first, *rest])
        return replace(self, messages=[first | {"content": _joined(first["content"], guide)}, *rest])


def fit(chat: TemplateInput, traits: TemplateTraits, syntax: CallSyntax, *, may_call: bool = True) -> TemplateInput:
    """Returns the chat as the template can take it. Calls that it would drop are written in `syntax`."""
    _check_roles(chat.messages, traits)
    if not traits.takes_later_system:
        chat = replace(chat, messages=_with_one_system_message(chat.messages))
    chat = _with_listings(chat, traits, syntax, may_call)
    messages = [_with_whole_calls(message, traits) for message in chat.messages]
    if not traits.takes_user_after_result:
        messages = list(_with_missing_results(messages))
    if traits.needs_result_names:
        messages = list(_with_result_names(messages))
    if not traits.writes_results:
        messages = _with_results_as_user_turns(messages)
    if not traits.writes_calls:
        messages = [_with_calls_as_text(message, syntax) for message in messages]
    has_tools = bool(chat.tools) or any(message["role"] == "tool" for message in messages)
    if not traits.takes_system or (has_tools and not traits.keeps_system_after_results):
        messages = _with_system_in_first_turn(messages)
    messages = _in_turns(messages, traits)
    if not traits.takes_parallel_calls:
        messages = list(_with_one_call_each(messages))
    return replace(chat, messages=[in_template_style(message, traits) for message in messages])


def with_plain_tools(chat: TemplateInput) -> TemplateInput:
    """Returns the chat with its tools' schemas in the form that every template can describe."""
    return _with_parameters(chat, with_plain_parameters)


def in_template_style(message: Json, traits: TemplateTraits) -> Json:
    """Returns a message with its calls, ids and content of the types that the template expects."""
    message = dict(message)
    if message["role"] == "tool" and traits.needs_short_ids:
        message["tool_call_id"] = _short_id(message.get("tool_call_id"))
    if message["role"] == "assistant" and traits.needs_reasoning:
        message.setdefault("reasoning_content", "")
    if "tool_calls" not in message:
        return message
    message["tool_calls"] = [_call_in_style(call, traits) for call in message["tool_calls"]]
    if message["content"] and not traits.takes_content_beside_calls:
        message["reasoning_content"] = _joined(str(message.get("reasoning_content", "")), message["content"])
        message.pop("reasoning", None)
        message["content"] = ""
    if traits.needs_null_content:
        message["content"] = message["content"] or None
    return message


def _call_in_style(call: Json, traits: TemplateTraits) -> Json:
    if traits.needs_short_ids:
        call = call | {"id": _short_id(call.get("id"))}
    function = call["function"]
    if traits.needs_text_arguments and not isinstance(function["arguments"], str):
        call = call | {"function": function | {"arguments": json.dumps(function["arguments"], ensure_ascii=False)}}
    return call


def _short_id(given: object) -> str:
    text = str(given)
    return text if _SHORT_ID.fullmatch(text) else hashlib.sha256(ascii(text).encode()).hexdigest()[:SHORT_ID_LEN]


def _check_roles(messages: list[Json], traits: TemplateTraits) -> None:
    for index, message in enumerate(messages):
        if message["role"] not in _USUAL_ROLES and not traits.takes_other_roles:
            raise RequestError(
                f"messages.{index}.role",
                f"this model's chat template has no role {message['role']!r}; use one of {', '.join(_USUAL_ROLES)}",
            )


def _with_listings(chat: TemplateInput, traits: TemplateTraits, syntax: CallSyntax, may_call: bool) -> TemplateInput:
    """Puts documents and tools into the system message, if the template would leave them out."""
    if chat.documents and not traits.lists_documents:
        listing = "\n".join(json.dumps(document, ensure_ascii=False) for document in chat.documents)
        chat = replace(chat.with_guide(f"You can use these documents:\n{listing}"), documents=None)
    if chat.tools and not traits.lists_tools:
        listing = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in chat.tools)
        example = write_calls(syntax, [("NAME", {"ARGUMENT": "VALUE"})])
        guide = f"You can call these functions:\n{listing}\nTo call one, write:\n{example}"
        if not traits.writes_results:
            guide += "\nIts result comes back in <tool_response>. Then use it to answer the user."
        return replace(chat.with_guide(guide) if may_call else chat, tools=None)
    if chat.tools and not traits.lists_references:
        chat = _with_parameters(chat, with_references_inlined)
    if chat.tools and traits.needs_full_tools:
        return replace(chat, tools=[tool | {"function": _in_full(tool["function"])} for tool in chat.tools])
    return chat


def _with_parameters(chat: TemplateInput, rewrite: Callable[[Json], Json]) -> TemplateInput:
    def rewritten(function: Json) -> Json:
        return function | {"parameters": rewrite(function["parameters"])} if "parameters" in function else function

    return replace(chat, tools=[tool | {"function": rewritten(tool["function"])} for tool in chat.tools or ()])


def _in_full(function: Json) -> Json:
    parameters = function.get("parameters", {})
    defaults = {"type": "object", "properties": {}, "required": []}
    parameters = parameters | {key: value for key, value in defaults.items() if key not in parameters}
    return function | {"description": function.get("description", ""), "parameters": parameters}


def _with_whole_calls(message: Json, traits: TemplateTraits) -> Json:
    """Templates loop over a call's arguments, which fails for those that were cut short and are no object."""
    if "tool_calls" not in message or traits.needs_text_arguments or not traits.writes_calls:
        return message
    calls = [
        call
        if isinstance(call["function"]["arguments"], dict)
        else call | {"function": call["function"] | {"arguments": {"arguments": call["function"]["arguments"]}}}
        for call in message["tool_calls"]
    ]
    return message | {"tool_calls": calls}


def _with_one_system_message(messages: list[Json]) -> list[Json]:
    """Joins the leading system messages. A later one becomes a user's, so that it stays where it stands."""
    count = next((index for index, each in enumerate(messages) if each["role"] != "system"), len(messages))
    later = [each | {"role": "user"} if each["role"] == "system" else each for each in messages[count:]]
    return _merged(messages[:count], "system", "system") + later


def _with_system_in_first_turn(messages: list[Json]) -> list[Json]:
    if messages[0]["role"] != "system":
        return messages
    return _merged([messages[0] | {"role": "user"}, *messages[1:2]], "user", "user") + messages[2:]


def _in_turns(messages: list[Json], traits: TemplateTraits) -> list[Json]:
    """Returns the messages with their roles in an order that the template takes."""
    if not traits.takes_empty_answer:
        earlier = (
            each for each in messages[:-1] if each["role"] != "assistant" or each["content"] or "tool_calls" in each
        )
        messages = [*earlier, messages[-1]]
    first = next((index for index, each in enumerate(messages) if each["role"] != "system"), 0)
    if not traits.takes_assistant_first and messages[first]["role"] == "assistant":
        messages = [*messages[:first], {"role": "user", "content": ""}, *messages[first:]]
    if not traits.takes_repeated_role:
        messages = _merged(messages, "user", "user")
        messages = _merged(messages, "assistant", "assistant")
    return messages if traits.takes_user_after_result else _merged(messages, "tool", "user")


def _with_missing_results(messages: list[Json]) -> Iterator[Json]:
    """Answers the calls that a user has interrupted."""
    for message, following in itertools.zip_longest(messages, messages[1:]):
        yield message
        if following and following["role"] == "user":
            for call in message.get("tool_calls", ()):
                yield {"role": "tool", "tool_call_id": call.get("id"), "content": "The call was not made."}


def _with_result_names(messages: list[Json]) -> Iterator[Json]:
    names: dict[str, str] = {}
    for message in messages:
        names |= {str(call.get("id")): call["function"]["name"] for call in message.get("tool_calls", ())}
        if message["role"] == "tool":
            message = {"name": names.get(str(message.get("tool_call_id")), "")} | message
        yield message


def _with_results_as_user_turns(messages: list[Json]) -> list[Json]:
    return [
        {"role": "user", "content": f"<tool_response>\n{message['content']}\n</tool_response>"}
        if message["role"] == "tool"
        else message
        for message in messages
    ]


def _with_calls_as_text(message: Json, syntax: CallSyntax) -> Json:
    if "tool_calls" not in message:
        return message
    calls = [(call["function"]["name"], call["function"]["arguments"]) for call in message["tool_calls"]]
    content = "\n".join(filter(None, [message["content"], write_calls(syntax, calls)]))
    return {key: value for key, value in message.items() if key != "tool_calls"} | {"content": content}


def _merged(messages: list[Json], first_role: str, next_role: str) -> list[Json]:
    """Joins each turn of `next_role` to a turn of `first_role` that comes just before it."""
    runs: list[list[Json]] = []
    for message in messages:
        follows = runs and runs[-1][0]["role"] == first_role and "tool_calls" not in runs[-1][-1]
        if follows and message["role"] == next_role:
            runs[-1].append(message)
        else:
            runs.append([message])
    return [run[-1] | run[0] | {"content": _joined(*(each["content"] for each in run))} for run in runs]


def _with_one_call_each(messages: list[Json]) -> Iterator[Json]:
    """Gives each call a turn of its own, which its result follows."""
    index = 0
    while index < len(messages):
        message = messages[index]
        index += 1
        calls = message.get("tool_calls", ())
        if len(calls) < 2:
            yield message
            continue
        start = index
        while index < len(messages) and messages[index]["role"] == "tool":
            index += 1
        order = {str(call.get("id")): place for place, call in enumerate(calls)}
        results = sorted(messages[start:index], key=lambda each: order.get(str(each.get("tool_call_id")), len(calls)))
        for place, call in enumerate(calls):
            yield (message if place == 0 else {"role": "assistant", "content": ""}) | {"tool_calls": [call]}
            yield from results[place : place + 1]
        yield from results[len(calls) :]


def _joined(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))
