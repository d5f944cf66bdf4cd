"""Decides how a request's output is guided: by which grammar, from where on, and what is checked at its end."""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from tune.engine.errors import RequestError
from tune.engine.frontend.chat.conversation import Conversation
from tune.engine.frontend.chat.formats.reply import ReplyFormat
from tune.engine.frontend.chat.formats.syntax import JsonArguments, LiteralArguments
from tune.engine.frontend.chat.parsing.reply_parser import calls_in, parse_reply
from tune.engine.frontend.inputs.guidance.calls import CallsGrammar, triggers_of
from tune.engine.frontend.params.sampling_params import SamplingParams, StructuredOutputsParams
from tune.engine.frontend.text.tokenizer import Tokenizer
from tune.engine.grammar.builder import GrammarBuilder
from tune.engine.grammar.schemas.inspection import parts_of
from tune.engine.grammar.schemas.simplification import SimplifiedSchema, simplified
from tune.engine.grammar.schemas.validation import SchemaChecker
from tune.engine.protocol import Grammar, Json, Reasoning

MAX_GRAMMAR_CHARACTERS = 512 << 10
_KINDS = ("json", "json_object", "regex", "choice", "grammar")
_ANY_ARGUMENTS = SimplifiedSchema({"type": "object"}, is_widened=True)
_LEADING_SPACE = r'(" " | "\n" "\n"?)?'  # as some templates begin a turn
_FAULTS = (TypeError, ValueError, RecursionError)  # in building a grammar


class Chat(NamedTuple):
    """A conversation, and the format of its reply."""

    conversation: Conversation
    reply: ReplyFormat


@dataclass(frozen=True, kw_only=True)
class AnswerCheck:
    """The schemas with rules that a request's grammar does not enforce."""

    reply: ReplyFormat | None
    content_field: str
    content: Json | None
    arguments: Mapping[str, Json]  # by the function's name

    def for_one_prompt(self) -> Callable[[str], None]:
        """Returns a function that raises RequestError for a finished output that breaks its schema."""
        checker = SchemaChecker()

        def check(output: str) -> None:
            for field, answer, schema in self._answers_in(output):
                if fault := checker.fault_in(answer, schema):
                    raise RequestError(field, f"the model's answer breaks a rule that no grammar enforces: {fault}")

        return check

    def _answers_in(self, output: str) -> Iterator[tuple[str, str, Json]]:
        calls: list[tuple[str, str]] = []
        if self.reply:
            pieces = parse_reply(self.reply, output)
            calls = calls_in(pieces)
            output = "".join(piece.text for piece in pieces if piece.kind == "content")
        yield from (("tools", text, self.arguments[name]) for name, text in calls if name in self.arguments)
        if self.content is not None and not calls:
            yield self.content_field, output, self.content


class Guide(NamedTuple):
    """How an output is guided, and the field to name in an error about that."""

    grammar: Grammar | None
    field: str
    check: AnswerCheck | None = None


def guide_for(params: SamplingParams, structured_field: str, chat: Chat | None, tokenizer: Tokenizer) -> Guide:
    if params.thinking_token_budget is not None and not chat:
        raise RequestError("thinking_token_budget", "applies only to a chat")
    if params.structured_outputs:
        tokenizer.require(structured_field)
    return _GuideWriter(params, structured_field, chat, tuple(sorted(tokenizer.eos_ids))).guide()


class _GuideWriter:
    """Writes one request's guide.

    A structured output or a forced call gives a grammar for the whole output. Tools that are merely offered give one
    that starts with a call. A function is *binding* if it is forced or strict: a fault in its schema is then refused,
    and its arguments are checked. For the others, the grammar does what it can.
    """

    def __init__(self, params: SamplingParams, structured_field: str, chat: Chat | None, eos: tuple[int, ...]) -> None:
        self._params = params
        self._structured_field = structured_field
        self._reply = chat.reply if chat else None
        self._eos = eos
        self._builder = GrammarBuilder(chat.reply.markers if chat else {})
        functions = chat.conversation.callable_functions if chat else []
        self._binding = {each.name for each in functions if each.strict or (chat and chat.reply.must_call)}
        self._content_to_check: Json | None = None
        self._arguments_to_check: dict[str, Json] = {}

    def guide(self) -> Guide:
        reply = self._reply
        structured = self._params.structured_outputs
        field = "tools"
        if structured:
            field = f"{self._structured_field} or tools" if self._binding else self._structured_field
        if structured or (reply and reply.must_call):
            grammar: Grammar | None = self._whole_output(field)
        else:
            grammar = self._from_a_call_on(reply) if reply else None
        if self._content_to_check is None and not self._arguments_to_check:
            return Guide(grammar, field)
        check = AnswerCheck(
            reply=reply,
            content_field=self._structured_field,
            content=self._content_to_check,
            arguments=self._arguments_to_check,
        )
        return Guide(grammar, field, check)

    def _whole_output(self, field: str) -> Grammar:
        reply = self._reply
        builder = self._builder
        options = []
        if self._params.structured_outputs:
            with _errors_as(self._structured_field):
                content = self._content(self._params.structured_outputs)
            opening = builder.text(reply.format.content.open) if reply and not reply.is_continued else ""
            options = [] if reply and reply.must_call else [f"{opening} {content}"]
        if reply and reply.functions:
            with _errors_as("tools"):
                calls = self._calls(reply, is_triggered=False).forced()
            # If an answer is allowed too, whitespace must not decide against it.
            options.append(f"{_LEADING_SPACE} ({calls})" if reply.must_call else calls)
        start = " | ".join(options)
        if reply and (reply.in_reasoning or reply.may_think):
            marks = reply.format.reasoning
            rest = rf'{builder.text_up_to(marks.close)} "\n"? "\n"?'
            reasoning = rest if reply.in_reasoning else rf'("\n"? {builder.text(marks.open.strip())} {rest})?'
            start = f"{reasoning} ({start})"
        with _errors_as(field):
            return Grammar(builder.finish(start), self._eos, reasoning=self._limited_reasoning())

    def _from_a_call_on(self, reply: ReplyFormat) -> Grammar | None:
        limited = self._limited_reasoning()
        without_calls = Grammar("", self._eos, reasoning=limited) if limited else None
        triggers = triggers_of(reply) if reply.functions else ()
        if not triggers or (not self._binding and self._would_harm(reply)):
            return without_calls
        try:
            with _errors_as("tools"):
                source = self._builder.finish(self._calls(reply, is_triggered=True).triggered())
        except RequestError:
            if self._binding:
                raise
            return without_calls
        reasoning = limited or (None if reply.is_continued else _reasoning_of(reply, None))
        return Grammar(source, self._eos, triggers, reasoning, is_optional=not self._binding)

    def _would_harm(self, reply: ReplyFormat) -> bool:
        """Whether a grammar for calls would end an output that is to go on, or a string at a quote inside it."""
        arguments = reply.format.calls[0].arguments
        has_bare_quotes = isinstance(arguments, LiteralArguments) and arguments.has_bare_quotes
        return has_bare_quotes or self._params.ignore_eos or self._params.use_beam_search

    def _limited_reasoning(self) -> Reasoning | None:
        reply = self._reply
        budget = self._params.thinking_token_budget
        if reply is None or budget in (None, -1) or not (reply.in_reasoning or reply.may_think):
            return None
        return _reasoning_of(reply, budget)

    def _content(self, params: StructuredOutputsParams) -> str:
        """Returns the Lark expression for a structured output."""
        builder = self._builder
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
        simple = simplified(schema)
        if simple.is_widened:
            self._content_to_check = schema
        return builder.schema(simple.schema, compact=params.disable_any_whitespace)

    def _calls(self, reply: ReplyFormat, *, is_triggered: bool) -> CallsGrammar:
        _check_size(json.dumps(reply.functions))
        is_json = all(syntax.arguments == JsonArguments() for syntax in reply.format.calls)
        schemas = {}
        for name, parameters in reply.functions.items():
            try:
                simple = _simplified_parameters(parameters)
            except _FAULTS:
                if name in self._binding:
                    raise
                simple = _ANY_ARGUMENTS
            schemas[name] = simple.schema
            # A call may slip past its trigger.
            if name in self._binding and (simple.is_widened or not is_json or is_triggered):
                self._arguments_to_check[name] = parameters
        return CallsGrammar(self._builder, reply, schemas, ordered=self._binding)


def _simplified_parameters(parameters: Json) -> SimplifiedSchema:
    """A function that names no parameters takes none, unless its schema says otherwise."""
    if parameters.get("type", "object") != "object":
        raise ValueError(f"a function's parameters must have the type object, got {parameters['type']!r:.40}")
    simple = simplified(parameters)
    schema = simple.schema | {"type": "object"}
    describing = ("properties", "additionalProperties", "patternProperties", "required", "minProperties")
    if not any(part.get(keyword, []) not in ([], {}) for part in parts_of(schema, schema) for keyword in describing):
        schema = {"additionalProperties": "additionalProperties" in parameters} | schema
    return SimplifiedSchema(schema, simple.is_widened)


def _reasoning_of(reply: ReplyFormat, max_tokens: int | None) -> Reasoning:
    marks = reply.format.reasoning
    return Reasoning(open=marks.open, close=marks.close, is_open=reply.in_reasoning, max_tokens=max_tokens)


@contextmanager
def _errors_as(field: str) -> Iterator[None]:
    """Turns a fault in building the grammar into a RequestError for `field`."""
    try:
        yield
    except _FAULTS as error:
        raise RequestError(field, str(error)[:500]) from None


def _check_size(text: str) -> str:
    if len(text) > MAX_GRAMMAR_CHARACTERS:
        raise ValueError(f"has {len(text)} characters; the most is {MAX_GRAMMAR_CHARACTERS}")
    return text
