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
from tune.engine.grammar.source import Source
from tune.engine.protocol import Grammar

MAX_GRAMMAR_CHARACTERS = 512 << 10
_KINDS = ("json", "json_object", "regex", "choice", "grammar")
_ANY_ARGUMENTS = {"additionalProperties": True}


def grammar_for(
    answer: StructuredOutputsParams | None,
    answer_field: str,
    chat: tuple[Conversation, ReplyFormat] | None,
    tokenizer: Tokenizer,
) -> tuple[Grammar | None, str]:
    """Also returns the field that a fault in the grammar is blamed on."""
    conversation, reply = chat or (None, None)
    functions = conversation.callable_functions if conversation else []
    must_call = conversation is not None and conversation.must_call
    has_schemas = must_call or any(function.strict for function in functions)
    if answer is None and not has_schemas:
        return None, answer_field
    field = " or ".join([answer_field] * (answer is not None) + ["tools"] * has_schemas)
    tokenizer.require(field)
    source = Source(tokenizer.added_tokens)
    with _blaming(answer_field):
        start = "" if answer is None else _answer(source, answer)
    if reply and functions:
        schemas = {f.name: f.parameters or {} if must_call or f.strict else _ANY_ARGUMENTS for f in functions}
        with _blaming("tools"):
            _check_size(json.dumps(schemas))
            call = source.call(schemas, "arguments" if reply.tagged_calls else "parameters")
        start = _calls(source, call, reply, otherwise=None if must_call else start)
    if reply and (reply.in_thought or reply.may_think):
        rest = rf"{source.text_up_to(END_THINK)} /\n{{0,2}}/"
        start = f"{rest} ({start})" if reply.in_thought else f"({source.marker(THINK)} {rest})? ({start})"
    with _blaming(field):
        return Grammar(source.finish(start), tuple(sorted(tokenizer.eos_ids))), field


@contextmanager
def _blaming(field: str) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError, RecursionError) as error:
        raise RequestError(field, str(error)[:500]) from None


def _check_size(text: str) -> str:
    if len(text) > MAX_GRAMMAR_CHARACTERS:
        raise ValueError(f"has {len(text)} characters; the most is {MAX_GRAMMAR_CHARACTERS}")
    return text


def _answer(source: Source, params: StructuredOutputsParams) -> str:
    given = [kind for kind in _KINDS if getattr(params, kind) is not None and getattr(params, kind) is not False]
    if len(given) != 1:
        raise ValueError(f"expected exactly one of {', '.join(_KINDS)}")
    if params.choice is not None:
        _check_size(" ".join(params.choice))
        return source.choice(params.choice)
    if params.regex is not None:
        return source.regex(_check_size(params.regex))
    if params.grammar is not None:
        return source.grammar(_check_size(params.grammar))
    schema = {"type": "object"} if params.json_object else params.json
    schema = json.loads(_check_size(schema if isinstance(schema, str) else json.dumps(schema)))
    if not isinstance(schema, dict):
        raise ValueError("expected a JSON Schema object")
    return source.schema(schema, compact=params.disable_any_whitespace)


def _calls(source: Source, call: str, reply: ReplyFormat, otherwise: str | None) -> str:
    """`otherwise` is what may stand instead of calls: an answer's grammar, "" for any text, or None for nothing."""
    opening, gap = "", '";" " "'
    if reply.tagged_calls:
        opening, gap, call = source.marker(CALL), r'"\n"', rf'"\n" {call} "\n" {source.marker(END_CALL)}'
        if otherwise == "":
            return f"({source.text_up_to(CALL)} {call})* TEXT"
    # A model that was not trained on tools tends to repeat a forced call for as long as it may.
    calls = f"{opening} {call}" + ("" if reply.one_call or not reply.knows_tools else f" ({gap} {opening} {call})*")
    return calls if otherwise is None else f"{calls} | " + (otherwise or r"/[^{\s](.|\n)*/")
