"""Compiles grammars on threads beside the step loop, and keeps the latest."""

import threading
from collections import OrderedDict
from concurrent.futures import Future, ThreadPoolExecutor

from llguidance import LLMatcher, LLTokenizer

from tune.engine.grammar.matcher import GrammarConstraint, build
from tune.engine.grammar.validator import GrammarValidator
from tune.engine.grammar.vocabulary import GrammarVocabulary
from tune.engine.protocol import Grammar

_CACHED_GRAMMARS = 64
_THREADS = 8  # mostly waiting for a validating process


class PendingGrammar:
    """A grammar that may still be compiling."""

    def __init__(self, compiled: Future[LLMatcher], vocab_size: int) -> None:
        self._compiled = compiled
        self._vocab_size = vocab_size

    def ready(self) -> bool:
        return self._compiled.done()

    def constraint(self) -> GrammarConstraint:
        """Waits, and returns a matcher at the grammar's start. Raises RequestError for a faulty grammar."""
        return GrammarConstraint(self._compiled.result(), self._vocab_size)


class Compiler:
    """Validates and compiles grammars in the background, with an LRU cache.

    It costs nothing until the first grammar. Only one thread may call `submit`.
    """

    def __init__(self, tokenizer_definition: bytes | None, vocab_size: int) -> None:
        self._definition = tokenizer_definition
        self._vocab_size = vocab_size
        self._threads = ThreadPoolExecutor(_THREADS, "grammar")
        self._cache: OrderedDict[Grammar, Future[LLMatcher]] = OrderedDict()
        self._setting_up = threading.Lock()
        self._tokenizer: LLTokenizer | None = None
        self._validator: GrammarValidator | None = None

    def submit(self, grammar: Grammar) -> PendingGrammar:
        compiled = self._cache.pop(grammar, None)
        if compiled is None or (compiled.done() and compiled.exception()):
            compiled = self._threads.submit(self._compile, grammar)
        self._cache[grammar] = compiled
        if len(self._cache) > _CACHED_GRAMMARS:
            self._cache.popitem(last=False)
        return PendingGrammar(compiled, self._vocab_size)

    def _compile(self, grammar: Grammar) -> LLMatcher:
        vocabulary = GrammarVocabulary(self._definition or b"", self._vocab_size, grammar.eos_token_ids)
        with self._setting_up:
            if self._validator is None or not self._validator.alive:
                self._validator = GrammarValidator(vocabulary)
            if self._tokenizer is None:
                self._tokenizer = vocabulary.load()
        self._validator.validate(grammar.source)
        return build(self._tokenizer, grammar.source)
