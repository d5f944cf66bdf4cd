"""Turns a conversation into a prompt, and says in which format the model will reply."""

import contextlib
import json
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from tune.engine.errors import RequestError
from tune.engine.frontend.chat.conversation import Conversation, Message
from tune.engine.frontend.params.sampling_params import SamplingParams
from tune.engine.frontend.text.control_tokens import CALL, END_CALL, END_THINK, REPLY_TAGS, THINK
from tune.engine.frontend.text.tokenizer import Tokenizer
from tune.engine.protocol import Json

# A template may write each JSON value on a line of its own, indented by its depth.
MAX_TEMPLATE_VALUES = 1 << 21
MAX_JSON_DEPTH = 200
# The longest chat may have one bracket in so many characters, since escaping makes a bracket twenty times as long.
_CHARACTERS_PER_BRACKET = 8


@dataclass(frozen=True, kw_only=True)
class ReplyFormat:
    """How the model will mark reasoning and tool calls in its reply. The reply parser and the grammar follow it."""

    in_reasoning: bool  # the prompt has opened <think>
    may_think: bool  # the model may open it
    tagged_calls: bool  # <tool_call>{...}</tool_call> as in Hermes and Qwen, or else Llama 3's bare JSON
    function_names: frozenset[str]
    one_call: bool
    knows_tools: bool  # its template handles tools, so it was trained on them
    marker_ids: frozenset[int]  # tokens that the parser must see, even if they are special
    must_call: bool = False
    is_only_answer: bool = False  # it is one of some given strings without reasoning, so a <think> in it is text


@dataclass(frozen=True)
class ChatPrompt:
    """A conversation after templating."""

    text: str  # it already holds any BOS token
    aliased: str | None  # what to tokenize instead, if the messages spell control tokens
    reply: ReplyFormat


def render(conversation: Conversation, params: SamplingParams, tokenizer: Tokenizer, max_characters: int) -> ChatPrompt:
    """Applies the chat template, in such a way that the messages cannot spell control tokens."""
    continuing = params.continue_final_message
    if continuing and conversation.add_generation_prompt:
        raise RequestError("continue_final_message", "cannot be combined with add_generation_prompt")
    new_turn = not continuing and conversation.add_generation_prompt is not False
    messages = [_for_template(message) for message in conversation.messages]
    tools = [{"type": "function"} | tool.model_dump(exclude_none=True) for tool in conversation.tools or ()] or None
    variables = params.chat_template_kwargs or {}
    _check_size([messages, tools, variables], max_characters)
    template = tokenizer.chat_template(tools)

    def apply(messages: list[Json], tools: list[Json] | None, variables: Json) -> str:
        if not _knows_tools(template):
            messages = _spell_out_tools(messages, tools if conversation.callable_functions else None)
            tools = None
        return tokenizer.apply_template(messages, tools, new_turn, continuing, variables)

    text = apply(messages, tools, variables)

    # Render it again with escapes. If that has other markers, the messages spelt some; see control_tokens.py.
    control = tokenizer.control_tokens
    max_starts = max_characters // _CHARACTERS_PER_BRACKET
    if control.count_starts(text) > max_starts:
        raise RequestError("messages", f"they have more than {max_starts} characters that could begin a control token")
    escaped_messages = list(map(control.escaped_message, messages))
    escaped = (escaped_messages, control.escaped(tools), control.escaped(variables))
    escaped_text = text if escaped == (messages, tools, variables) else apply(*escaped)
    aliased = None
    spells_markers = escaped_text is not text and control.markers_in(text) != control.markers_in(escaped_text)
    if spells_markers or control.are_normalized:
        text = control.unescaped(escaped_text)
        aliased = control.aliased(escaped_text)

    # Only the reply's own turn can open reasoning: a user may well write the tag.
    if continuing:
        reply_start = escaped_messages[-1]["content"]
    elif new_turn:
        reply_start = escaped_text.rstrip()[-len(END_THINK) :]
    else:
        reply_start = ""
    return ChatPrompt(text, aliased, _reply_format(conversation, params, tokenizer, template, reply_start))


def _knows_tools(template: str) -> bool:
    return "tools" in template or "tool_calls" in template


def _reply_format(
    conversation: Conversation, params: SamplingParams, tokenizer: Tokenizer, template: str, reply_start: str
) -> ReplyFormat:
    """`reply_start` is the part of the reply's turn that the prompt already holds."""
    knows_tools = _knows_tools(template)
    may_think = END_THINK in template and END_THINK not in reply_start and not params.continue_final_message
    choices = (params.structured_outputs and params.structured_outputs.choice) or []
    return ReplyFormat(
        in_reasoning=reply_start.rfind(THINK) > reply_start.rfind(END_THINK),
        may_think=may_think,
        is_only_answer=bool(choices) and not may_think and not any(END_THINK in each for each in choices),
        tagged_calls=CALL in template or not knows_tools,
        function_names=frozenset(function.name for function in conversation.callable_functions),
        one_call=conversation.one_call,
        must_call=conversation.must_call,
        knows_tools=knows_tools,
        marker_ids=frozenset(tokenizer.added_tokens.get(tag, -1) for tag in REPLY_TAGS),
    )


def _check_size(level: list[Any], max_characters: int) -> None:
    """Refuses JSON values that are too large to render. A chat is rendered whole, even if it is then cut."""
    size = characters = 0
    for depth in range(MAX_JSON_DEPTH + 1):
        characters += sum(map(_characters_of, level))
        if characters > max_characters:
            raise RequestError("messages", f"with the tools they have more than {max_characters} characters")
        level = [inner for value in level for inner in _values_in(value)]
        size += len(level) * (depth + 1)
        if size > MAX_TEMPLATE_VALUES:
            raise RequestError(
                "messages",
                f"with the tools they hold more than {MAX_TEMPLATE_VALUES} JSON values, "
                "counted once for each level of their depth",
            )
        if not level:
            return
    raise RequestError("messages", f"a tool call's arguments are nested more than {MAX_JSON_DEPTH} deep")


def _characters_of(value: object) -> int:
    """Returns the length of a string or of an object's keys. The values inside are counted on their level."""
    if isinstance(value, dict):
        return sum(len(str(key)) for key in value)
    return len(value) if isinstance(value, str) else 0


def _values_in(value: object) -> Iterable[Any]:
    if isinstance(value, dict):
        return value.values()
    return value if isinstance(value, list) else ()


def _for_template(message: Message) -> Json:
    """Returns a message as templates expect it."""
    plain = message.model_dump(exclude_none=True)
    if message.role == "developer":  # OpenAI's newer name, which open models were not trained on
        plain["role"] = "system"
    if "reasoning" in plain:
        plain.setdefault("reasoning_content", plain["reasoning"])
    if not message.tool_calls:
        plain.pop("tool_calls", None)
    for call in plain.get("tool_calls", ()):
        arguments: Any = call["function"].get("arguments") or {}
        with contextlib.suppress(TypeError, ValueError, RecursionError):  # a model may have written anything
            arguments = json.loads(arguments)
        call["function"]["arguments"] = arguments
    return plain


def _spell_out_tools(messages: list[Json], tools: list[Json] | None) -> list[Json]:
    """Writes tools, calls and results into the text, for a template that would drop them."""
    spelt = []
    for message in messages:
        content = message["content"]
        if message["role"] == "tool":
            message = {"role": "user", "content": f"<tool_response>\n{content}\n</tool_response>"}
        elif calls := message.get("tool_calls"):
            written = [_format_call(call["function"]["name"], call["function"]["arguments"]) for call in calls]
            message = {"role": message["role"], "content": "\n".join(filter(None, [content, *written]))}
        spelt.append(message)
    if tools:
        listing = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
        example = _format_call("NAME", {"ARGUMENT": "VALUE"})
        guide = f"You can call these functions:\n{listing}\nTo call one, write:\n{example}"
        own = [spelt.pop(0)["content"]] if spelt[0]["role"] == "system" else []
        spelt.insert(0, {"role": "system", "content": "\n\n".join([*own, guide])})
    return spelt


def _format_call(name: str, arguments: object) -> str:
    return f"{CALL}\n{json.dumps({'name': name, 'arguments': arguments}, ensure_ascii=False)}\n{END_CALL}"
