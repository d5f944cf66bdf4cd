"""Writes one llguidance grammar for all that a reply may hold: reasoning, then content or tool calls."""

import itertools
import json
import re
from collections.abc import Iterator, Mapping, Sequence

from llguidance import regex_to_lark
from llguidance.gbnf_to_lark import gbnf_to_lark

from tune.engine.protocol import Json

# llguidance allows any amount by default, and a model that loves whitespace would never close its object.
_WHITESPACE = r"[ \t]|\r?\n[ \t]{0,24}"
SPACE = f"/{_WHITESPACE}/?"  # the expression for what may stand between the tokens of JSON
_LARK = re.compile(r"^[ \t]*(%llguidance\b|[?!]?start[ \t]*:(?!:=))", re.MULTILINE)
_MAX_WRITTEN_CHARACTERS = 4 << 20  # a schema's definitions may be repeated for each of its arguments
_LEXEME = re.compile(r'"[\w.:/-]+"|\w+|.', re.DOTALL)


def literal(text: str) -> str:
    """Returns the Lark expression for exactly this text."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def _lexemes(text: str) -> Iterator[str]:
    """The space after a key is optional. While the text could also be a schema's JSON, llguidance skips it as that."""
    for before, lexeme in itertools.pairwise(["", *_LEXEME.findall(text)]):
        yield literal(lexeme) + ("?" if before + lexeme == ": " else "")


class GrammarBuilder:
    """Collects the rules and the sub-grammars of one grammar.

    Its methods return Lark expressions, and raise ValueError for what cannot be one. The caller combines them into a
    start rule, and gives that to `finish`.
    """

    def __init__(self, markers: Mapping[str, int]) -> None:
        """`markers` are the added tokens that `text` may meet, with their ids."""
        self._markers = markers
        longest_first = sorted(markers, key=len, reverse=True)
        self._marker_pattern = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
        self._rules = [r"TEXT: /(.|\n)*/"]
        self._rule_names: dict[str, str] = {}  # by their definitions
        self._parts: dict[str, Json] = {}  # by their JSON
        self._num_characters = 0

    def finish(self, start: str) -> str:
        main = {"lark_grammar": "\n".join([f"start: {start}", *self._rules])}
        return json.dumps({"grammars": [main, *self._parts.values()]}, allow_nan=False)

    def rule(self, expression: str, *, attributes: str = "") -> str:
        """Returns the name of a rule for an expression, so that it is written once however often it is used."""
        definition = f"{attributes}: {expression}"
        if definition not in self._rule_names:
            self._count(definition)
            self._rule_names[definition] = f"rule_{len(self._rules)}"
            self._rules.append(self._rule_names[definition] + definition)
        return self._rule_names[definition]

    def define(self, name: str, expression: str) -> None:
        """Adds a rule under a name of the caller's, which it needs if the rule refers to itself."""
        self._rules.append(f"{name}: {expression}")

    def choice(self, options: Sequence[str]) -> str:
        return self._embed({"lark_grammar": "start: " + " | ".join(map(literal, options))})

    def regex(self, pattern: str) -> str:
        return self._embed({"lark_grammar": f"start: /{regex_to_lark(pattern, use_ascii='dw')}/"})

    def grammar(self, text: str) -> str:
        try:
            return self._embed({"lark_grammar": text if _LARK.search(text) else gbnf_to_lark(text)})
        except Exception as error:  # the converter raises plain Exception
            raise ValueError(f"has no Lark `start:` rule, and is not valid GBNF: {error}") from None

    def schema(self, schema: Json, *, compact: bool = False) -> str:
        """Takes a schema that has been simplified."""
        spacing = {"whitespace_flexible": False} if compact else {"whitespace_pattern": _WHITESPACE}
        return self._embed({"json_schema": schema | {"x-guidance": spacing}})

    def text(self, text: str) -> str:
        """Returns the expression for a format's text, such as <tool_call>{"name":.

        A marker in it is its token's id, since to llguidance an added token matches no text. The rest is cut as JSON
        is, into strings, words and characters. llguidance's lexer never backs up, so of two options that begin alike
        but are cut differently, it would lose one.
        """
        expressions = []
        for part in self._marker_pattern.split(text):
            if part in self._markers:
                expressions.append(f"<[{self._markers[part]}]>")
            else:
                expressions += _lexemes(part)
        return self.rule(" ".join(expressions)) if expressions else ""

    def text_up_to(self, mark: str) -> str:
        """Returns the expression for any text, and then a closing mark."""
        if found := self._marker_pattern.search(mark):
            return f"TEXT {self.text(mark[found.start() :])}"
        return self.rule(f"TEXT {literal(mark.lstrip())}", attributes="[lazy]")

    def _embed(self, part: Json) -> str:
        """Adds a sub-grammar, and returns a reference to it."""
        text = json.dumps(part)
        self._count(text)
        named = self._parts.setdefault(text, {"name": f"part_{len(self._parts)}", **part})
        return f"@{named['name']}"

    def _count(self, text: str) -> None:
        self._num_characters += len(text)
        if self._num_characters > _MAX_WRITTEN_CHARACTERS:
            raise ValueError(f"is too complex: its grammar has more than {_MAX_WRITTEN_CHARACTERS} characters")
