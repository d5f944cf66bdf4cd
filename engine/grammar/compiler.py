"""Compiles grammars on threads beside the step loop, and keeps the latest."""

import threading
from collections import OrderedDict
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

from llguidance import LLMatcher

from tune.engine.errors import RequestError
from tune.engine.grammar.matcher import GrammarConstraint, build
from tune.engine.grammar.reply_constraint import ReplyConstraint
from tune.engine.grammar.validator import GrammarValidator
from tune.engine.grammar.vocabulary import GrammarVocabulary, LoadedVocabulary
from tune.engine.protocol import Constraint, Grammar

_CACHED_GRAMMARS = 64
_THREADS = 8  # mostly waiting for a validating process


class _Compiled(NamedTuple):
    """A matcher at the start of a grammar, unless there is none to follow, and the vocabulary that it works on."""

    matcher: LLMatcher | None
    vocabulary: LoadedVocabulary


class PendingGrammar:
    """A grammar that may still be compiling."""

    def __init__(self, grammar: Grammar, compiled: Future[_Compiled], vocab_size: int) -> None:
        self._grammar = grammar
        self._compiled = compiled
        self._vocab_size = vocab_size

    def ready(self) -> bool:
        return self._compiled.done()

    def constraint(self) -> Constraint:
        """Waits, and returns a constraint at the output's start. Raises RequestError for a faulty grammar."""
        compiled, vocabulary = self._compiled.result()
        matcher = GrammarConstraint(compiled, self._vocab_size) if compiled else None
        if matcher and not self._grammar.triggers and not self._grammar.reasoning:
            return matcher
        return ReplyConstraint(self._grammar, matcher, vocabulary)


class Compiler:
    """Validates and compiles grammars in the background, with an LRU cache.

    It costs nothing until the first grammar. Only one thread may call `submit`.
    """

    def __init__(self, tokenizer_definition: bytes | None, vocab_size: int) -> None:
        self._definition = tokenizer_definition
        self._vocab_size = vocab_size
        self._threads = ThreadPoolExecutor(_THREADS, "grammar")
        self._cache: OrderedDict[tuple[str, bool], Future[_Compiled]] = OrderedDict()
        self._setting_up = threading.Lock()
        self._vocabulary: LoadedVocabulary | None = None
        self._validator: GrammarValidator | None = None

    def submit(self, grammar: Grammar) -> PendingGrammar:
        key = (grammar.source, grammar.is_optional)
        compiled = self._cache.pop(key, None)
        if compiled is None or (compiled.done() and compiled.exception()):
            compiled = self._threads.submit(self._compile, grammar)
        self._cache[key] = compiled
        if len(self._cache) > _CACHED_GRAMMARS:
            self._cache.popitem(last=False)
        return PendingGrammar(grammar, compiled, self._vocab_size)

    def _compile(self, grammar: Grammar) -> _Compiled:
        vocabulary = GrammarVocabulary(self._definition or b"", self._vocab_size, grammar.eos_token_ids)
        with self._setting_up:
            if self._validator is None or not self._validator.alive:
                self._validator = GrammarValidator(vocabulary)
            if self._vocabulary is None:
                self._vocabulary = vocabulary.load()
        if not grammar.source:
            return _Compiled(None, self._vocabulary)
        try:
            self._validator.validate(grammar.source)
            return _Compiled(build(self._vocabulary.tokenizer, grammar.source), self._vocabulary)
        except RequestError:
            if grammar.is_optional:
                return _Compiled(None, self._vocabulary)
            raise
