"""The two ways in which a reranker joins a query and a document: with special tokens, or in its chat template."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from tune.engine.errors import RequestError
from tune.engine.frontend.pooling.params import ScoringParams
from tune.engine.frontend.text.tokenizer import Tokenizer
from tune.engine.protocol import Classifier, Json

MAX_VARIABLE_CHARACTERS = 1 << 16
# Each pair in a template has the query and the template's own text again, and is tokenized whole. So the pairs of a
# request may have only so many characters more than twice those of its texts. A pair that is cut may be rendered twice.
MAX_REPEATED_CHARACTERS = 1 << 22
_PROBES = ("tunequery", "tunedocument")


class Text(NamedTuple):
    """A query or a document."""

    token_ids: list[int]  # by itself, with no special tokens
    text: str | None  # unless it has been cut


class Pair(NamedTuple):
    """What the model is given for a query and a document."""

    token_ids: list[int]
    second_text_at: int | None = None  # if the tokens from there on have the second type


class PairFormat(Protocol):
    """A way to join two texts."""

    query_prefix: str  # goes before a query's text

    @property
    def num_own_tokens(self) -> int:
        """How many tokens it adds to those of the texts. Where they are tokenized together, that may be a few off."""

    def join(self, query: Text, document: Text) -> Pair: ...


def pair_format(
    tokenizer: Tokenizer, classifier: Classifier, prompt: str, params: ScoringParams, given_characters: int
) -> PairFormat:
    """Returns the format in which sentence-transformers gives a model its pairs.

    `prompt` is the model's default, and `given_characters` the length of all the request's texts.
    """
    if classifier.templates_pairs is not False and tokenizer.has_chat_template:
        for has_parts in (False, True):
            template = _Template(tokenizer, prompt, classifier.adds_generation_prompt, has_parts)
            if template.shows_both_texts():
                return TemplatedPairs(template, params, max_characters=2 * given_characters + MAX_REPEATED_CHARACTERS)
    if classifier.templates_pairs:
        raise RequestError(
            "model",
            "its chat template does not show messages with the roles query and document; set model.chat_template "
            "to one that does",
        )
    params.refuse_template_settings()
    return SeparatedPairs(tokenizer, classifier, prompt, params.add_special_tokens is not False)


class SeparatedPairs:
    """Pairs as the tokenizer frames them, such as [CLS] query [SEP] document [SEP]. No text is tokenized again."""

    def __init__(self, tokenizer: Tokenizer, classifier: Classifier, prompt: str, add_special_tokens: bool) -> None:
        example = tokenizer.require("documents")("a", "b", add_special_tokens=add_special_tokens)
        token_ids: list[int] = example["input_ids"]
        owners = example.sequence_ids()  # 0 for the query, 1 for the document, and None for a special token
        query_end = len(owners) - owners[::-1].index(0)
        self.query_prefix = prompt
        self._before = token_ids[: owners.index(0)]
        self._between = token_ids[query_end : owners.index(1)]
        self._after = token_ids[len(owners) - owners[::-1].index(1) :]
        self.num_own_tokens = owners.count(None)
        types = example.get("token_type_ids", []) if classifier.has_token_types else []
        self._second_type_after_query = types.index(1) - query_end if 1 in types else None

    def join(self, query: Text, document: Text) -> Pair:
        first = self._before + query.token_ids
        gap = self._second_type_after_query
        second_text_at = None if gap is None else len(first) + gap
        return Pair(first + self._between + document.token_ids + self._after, second_text_at)


@dataclass(frozen=True)
class _Template:
    """A chat template, given messages with the roles query and document."""

    tokenizer: Tokenizer
    system_prompt: str
    adds_generation_prompt: bool
    has_parts: bool  # whether it reads a message's content as a list of parts

    def render(self, query: str, document: str, variables: Mapping[str, Any]) -> str:
        texts = {"system": self.system_prompt} if self.system_prompt else {}
        texts |= {"query": query, "document": document}
        messages: list[Json] = [
            {"role": role, "content": [{"type": "text", "text": text}] if self.has_parts else text}
            for role, text in texts.items()
        ]
        options = {"add_generation_prompt": self.adds_generation_prompt}
        return self.tokenizer.apply_template(
            self.tokenizer.chat_template(has_tools=False), messages, options, variables
        )

    def shows_both_texts(self) -> bool:
        try:
            rendered = self.render(*_PROBES, {})
        except RequestError:
            return False
        return all(probe in rendered for probe in _PROBES)


class TemplatedPairs:
    """Pairs in a chat template, for one request. As in a chat, their text cannot spell control tokens."""

    query_prefix = ""

    def __init__(self, template: _Template, params: ScoringParams, max_characters: int) -> None:
        variables = params.template_variables
        if len(json.dumps(variables, default=str)) > MAX_VARIABLE_CHARACTERS:
            field = "chat_template_kwargs" if params.chat_template_kwargs else "instruction"
            raise RequestError(field, f"has more than {MAX_VARIABLE_CHARACTERS} characters")
        self._template = template
        self._tokenizer = template.tokenizer
        self._variables = self._tokenizer.control_tokens.escaped(variables)
        self._add_special_tokens = bool(params.add_special_tokens)
        self._max_characters = max_characters
        self._num_characters = 0  # that have been rendered
        self.num_own_tokens = len(self.join(Text([], ""), Text([], "")).token_ids)

    def join(self, query: Text, document: Text) -> Pair:
        control = self._tokenizer.control_tokens
        escaped = self._template.render(self._escaped(query), self._escaped(document), self._variables)
        text = control.unescaped(escaped)
        self._num_characters += len(text)
        if self._num_characters > self._max_characters:
            raise RequestError(
                "documents",
                f"the pairs repeat more than {MAX_REPEATED_CHARACTERS} characters of the query and the template; "
                "split the request",
            )
        is_aliased = control.are_normalized or control.markers_in(text) != control.markers_in(escaped)
        token_ids = self._tokenizer.encode(
            control.aliased(escaped) if is_aliased else text,
            "documents",
            add_special_tokens=self._add_special_tokens,
            is_aliased=is_aliased,
        )
        return Pair(token_ids)

    def _escaped(self, given: Text) -> str:
        """Returns a text for the template. One that was cut is decoded, less any character that the cut has split."""
        text = self._tokenizer.decode(given.token_ids).strip("\ufffd") if given.text is None else given.text
        return str(self._tokenizer.control_tokens.escaped(text))
