"""Decides which grammar a request gets, from its structured output and its tools."""

import json
from collections.abc import Iterator
from contextlib import contextmanager

from tune.engine.errors import RequestError
from tune.engine.frontend.chat.conversation import Conversation
from tune.engine.frontend.chat.template import ReplyFormat
from tune.engine.frontend.params.sampling_params import StructuredOutputsParams
from tune.engine.frontend.text.control_tokens import CALL, END_CALL, END_THINK, THINK
from tune.engine.frontend.text.tokenizer import Tokenizer
from tune.engine.grammar.builder import GrammarBuilder
from tune.engine.protocol import Grammar

MAX_GRAMMAR_CHARACTERS = 512 << 10
_KINDS = ("json", "json_object", "regex", "choice", "grammar")
_ANY_ARGUMENTS = {"additionalProperties": True}
_TEXT_THAT_IS_NO_OBJECT = r"/[^{\s](.|\n)*/"


def grammar_for(
    structured: StructuredOutputsParams | None,
    structured_field: str,
    chat: tuple[Conversation, ReplyFormat] | None,
    tokenizer: Tokenizer,
) -> tuple[Grammar | None, str]:
    """Returns the grammar, if the request needs one, and the field to name in an error about it."""
    conversation, reply = chat or (None, None)
    functions = conversation.callable_functions if conversation else []
    must_call = conversation is not None and conversation.must_call
    fields = []
    if structured is not None:
        fields.append(structured_field)
    if must_call or any(function.strict for function in functions):
        fields.append("tools")
    if not fields:
        return None, structured_field
    field = " or ".join(fields)
    tokenizer.require(field)

    # `start` is the grammar's start rule. It begins as the content, and gains the calls and then the reasoning.
    builder = GrammarBuilder(tokenizer.added_tokens)
    with _errors_as(structured_field):
        start = "" if structured is None else _content(builder, structured)
    if reply and functions:
        schemas = {
            function.name: (function.parameters or {}) if must_call or function.strict else _ANY_ARGUMENTS
            for function in functions
        }
        with _errors_as("tools"):
            _check_size(json.dumps(schemas))
            call = builder.call(schemas, "arguments" if reply.tagged_calls else "parameters")
        start = _calls(builder, call, reply, otherwise=None if must_call else start)
    if reply and (reply.in_reasoning or reply.may_think):
        rest = rf"{builder.text_up_to(END_THINK)} /\n{{0,2}}/"
        start = f"{rest} ({start})" if reply.in_reasoning else f"({builder.marker(THINK)} {rest})? ({start})"
    with _errors_as(field):
        return Grammar(builder.finish(start), tuple(sorted(tokenizer.eos_ids))), field


@contextmanager
def _errors_as(field: str) -> Iterator[None]:
    """Turns a fault in building the grammar into a RequestError for `field`."""
    try:
        yield
    except (TypeError, ValueError, RecursionError) as error:
        raise RequestError(field, str(error)[:500]) from None


def _check_size(text: str) -> str:
    if len(text) > MAX_GRAMMAR_CHARACTERS:
        raise ValueError(f"has {len(text)} characters; the most is {MAX_GRAMMAR_CHARACTERS}")
    return text


def _content(builder: GrammarBuilder, params: StructuredOutputsParams) -> str:
    """Returns the Lark expression for a structured output."""
    given = [kind for kind in _KINDS if getattr(params, kind) is not None and getattr(params, kind) is not False]
    if len(given) != 1:
        raise ValueError(f"expected exactly one of {', '.join(_KINDS)}")
    if params.choice is not None:
        _check_size(" ".join(params.choice))
        return builder.choice(params.choice)
    if params.regex is not None:
        return builder.regex(_check_size(params.regex))
    if params.grammar is not None:
        return builder.grammar(_check_size(params.grammar))
    schema = {"type": "object"} if params.json_object else params.json
    schema = json.loads(_check_size(schema if isinstance(schema, str) else json.dumps(schema)))
    if not isinstance(schema, dict):
        raise ValueError("expected a JSON Schema object")
    return builder.schema(schema, compact=params.disable_any_whitespace)


def _calls(builder: GrammarBuilder, call: str, reply: ReplyFormat, otherwise: str | None) -> str:
    """Returns the Lark expression for a reply with tool calls.

    `otherwise` is what may stand instead of calls: a structured output's expression, "" for any text, or None for
    nothing.
    """
    if reply.tagged_calls:
        opening = builder.marker(CALL)
        gap = r'"\n"'
        call = rf'"\n" {call} "\n" {builder.marker(END_CALL)}'
        if otherwise == "":
            return f"({builder.text_up_to(CALL)} {call})* TEXT"
    else:
        opening = ""
        gap = '";" " "'
    calls = f"{opening} {call}"
    # A model that was not trained on tools tends to repeat a forced call for as long as it may.
    if reply.knows_tools and not reply.one_call:
        calls += f" ({gap} {opening} {call})*"
    if otherwise is None:
        return calls
    return f"{calls} | {otherwise or _TEXT_THAT_IS_NO_OBJECT}"
