"""A model's tokens as llguidance needs them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import msgspec
from llguidance import LLTokenizer, TokenizerWrapper

from tune.engine.errors import RequestError


class GrammarVocabulary(msgspec.Struct, frozen=True):
    """What is needed to build llguidance's tokenizer, in a form that can be sent to another process."""

    definition: bytes  # the text of a tokenizer.json
    size: int  # of the model, which may have fewer rows than the tokenizer has tokens, or more
    eos_token_ids: tuple[int, ...]

    def load(self) -> "LoadedVocabulary":
        try:
            parts = msgspec.json.decode(self.definition, type=dict[str, msgspec.Raw])
            definition = msgspec.json.encode(parts | {"truncation": None, "padding": None}).decode()
            whole = LLTokenizer(definition, slices=[])
            tokens = _TextTokens(whole, self.size, self.eos_token_ids)
            tokenizer = LLTokenizer(TokenizerWrapper(tokens), eos_token=tokens.eos_token_ids)
        except ValueError as error:
            raise RequestError(None, f"guided decoding cannot use this model's tokenizer: {error}") from None
        return LoadedVocabulary(tokenizer=tokenizer, token_bytes=tokens.tokens, tokenize=whole.tokenize_bytes)


@dataclass(frozen=True, kw_only=True)
class LoadedVocabulary:
    """llguidance's tokenizer, and the way between tokens and text in which a marker such as <think> is spelt out."""

    tokenizer: LLTokenizer
    token_bytes: Sequence[bytes]  # by id
    tokenize: Callable[[bytes], list[int]]


class _TextTokens:
    """The tokens that the model has rows for, and a way to spell any text in them.

    llguidance tokenizes the text that a grammar forces. Left to itself it would write "<think>" as the added token,
    which to a grammar is no text, and fail on it.
    """

    bos_token_id = None

    def __init__(self, whole: LLTokenizer, size: int, eos_token_ids: tuple[int, ...]) -> None:
        self._whole = whole  # the tokenizer with all its tokens
        known = range(min(size, whole.vocab_size))
        unused = range(len(known), size)
        self.tokens = [whole.decode_bytes([token]) for token in known] + [b"<unused %d>" % token for token in unused]
        self.special_token_ids = [*filter(whole.is_special_token, known), *unused]
        self.eos_token_ids = [token for token in eos_token_ids if token < size] or [min(whole.eos_token, size - 1)]
        self.eos_token_id = self.eos_token_ids[0]

    def __call__(self, text: bytes) -> list[int]:
        return [each for token in self._whole.tokenize_bytes(text) for each in self._as_text(token)]

    def _as_text(self, token: int) -> list[int]:
        whole = self._whole
        if token < len(self.tokens) and not whole.is_special_token(token):
            return [token]
        spelling = whole.decode_str([token])
        return whole.greedy_tokenize(spelling[:-1]) + whole.greedy_tokenize(spelling[-1:])
