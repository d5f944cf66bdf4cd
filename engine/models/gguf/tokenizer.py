"""Builds the original tokenizer from a GGUF's vocabulary: byte-level BPE, SentencePiece or WordPiece.

transformers' own GGUF converters are not used. They silently give a vocabulary whose `pre` they do not know, such as
SmolLM's or BLOOM's, another's pattern. A core process also needs the tokenizer, and should not import transformers.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NoReturn

from gguf import TokenType
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from tune.engine.errors import ConfigError
from tune.engine.models.gguf.pre_tokenizers import WORD_SPLITS, WordSplit
from tune.engine.models.gguf.split_set import SplitSet
from tune.engine.models.gguf.vocabulary import Vocabulary

_KIND = "tokenizer.ggml.model"
_SPACE = "\u2581"  # as SentencePiece writes it
_LONGEST_MERGED = 256  # characters; finding a token's merges takes quadratic time
_SPECIAL_TYPES = (TokenType.CONTROL, TokenType.UNKNOWN)
# All of Phi-3's other added tokens swallow the whitespace after them, which a GGUF does not record.
_PHI3_KEEPS_WHITESPACE = ("<unk>", "<s>", "<|endoftext|>")


@dataclass(frozen=True, kw_only=True)
class _Base:
    """A tokenizer that still lacks its added tokens and its framing."""

    tokenizer: Tokenizer
    tokens: list[str]  # by id, as it spells them
    types: list[int]
    # For files that do not say:
    adds_bos: bool
    adds_eos: bool = False


def has_tokenizer(file: SplitSet) -> bool:
    return file.text(_KIND, "none") not in ("none", "no_vocab")


def check(file: SplitSet) -> None:
    """Refuses a kind of tokenizer that cannot be built. It reads no tokens."""
    kind = file.text(_KIND)
    if kind not in _BUILDERS:
        _refuse(file, f"has a tokenizer of the kind {kind!r:.40}; supported: {', '.join(_BUILDERS)}")
    if kind == "gpt2":
        _word_split(file)


def build(vocabulary: Vocabulary) -> Tokenizer:
    file = vocabulary.file
    check(file)
    base = _BUILDERS[file.text(_KIND)](vocabulary)
    strips = file.architecture == "phi3" and file.text(_KIND) == "llama"
    base.tokenizer.add_tokens(
        [
            AddedToken(
                token,
                special=kind in _SPECIAL_TYPES,
                normalized=False,
                rstrip=strips and token not in _PHI3_KEEPS_WHITESPACE,
            )
            for token, kind in zip(base.tokens, base.types, strict=True)
            if token and kind in (*_SPECIAL_TYPES, TokenType.USER_DEFINED)
        ]
    )
    base.tokenizer.post_processor = _framing(vocabulary, base)
    return base.tokenizer


def _framing(vocabulary: Vocabulary, base: _Base) -> processors.TemplateProcessing:
    """Returns what adds BOS before a text and EOS after it, as far as the model wants them."""
    metadata = vocabulary.file.metadata
    ids = vocabulary.role_ids
    last = "sep" if base.adds_eos and "sep" in ids else "eos"
    before = ["bos"] if metadata.flag("tokenizer.ggml.add_bos_token", base.adds_bos) and "bos" in ids else []
    after = [last] if metadata.flag("tokenizer.ggml.add_eos_token", base.adds_eos) and last in ids else []
    special_tokens = [{"id": role, "ids": [ids[role]], "tokens": [base.tokens[ids[role]]]} for role in before + after]
    return processors.TemplateProcessing(single=[*before, "$A", *after], special_tokens=special_tokens)


def _byte_level(vocabulary: Vocabulary) -> _Base:
    file = vocabulary.file
    split = _word_split(file)
    ids = _ids_of(file, vocabulary.tokens)
    merges = []
    for merge in file.strings("tokenizer.ggml.merges"):
        left, _, right = merge.partition(" ")
        if not (left and right and left in ids and right in ids and left + right in ids):
            file.metadata.refuse(f"its merge {merge!r:.60} is not made of its tokens")
        merges.append((left, right))
    tokenizer = Tokenizer(models.BPE(ids, merges, ignore_merges=split.keeps_known_words))
    if file.metadata.flag("tokenizer.ggml.normalizer.nfc", split.composes):
        tokenizer.normalizer = normalizers.NFC()
    tokenizer.pre_tokenizer = split.pre_tokenizer()
    tokenizer.decoder = decoders.ByteLevel()
    return _Base(tokenizer=tokenizer, tokens=vocabulary.tokens, types=vocabulary.types, adds_bos=split.adds_bos)


def _word_split(file: SplitSet) -> WordSplit:
    name = file.text("tokenizer.ggml.pre", "default")
    if name == "default":
        _refuse(file, "does not say how its tokenizer splits text, so it is from an early converter")
    if name not in WORD_SPLITS:
        _refuse(file, f"has the pre-tokenizer {name!r:.40}; supported: {', '.join(sorted(WORD_SPLITS))}")
    return WORD_SPLITS[name]


def _sentencepiece(vocabulary: Vocabulary) -> _Base:
    """Spaces are treated as by transformers, which serves the original: a text that begins with one gets no second."""
    file = vocabulary.file
    types = vocabulary.types
    # Gemma's runs of spaces are added tokens, which are matched in the raw text. Not every converter spells them so.
    tokens = [
        " " * len(token) if kind == TokenType.USER_DEFINED and len(token) > 1 and not token.strip(_SPACE) else token
        for token, kind in zip(vocabulary.tokens, types, strict=True)
    ]
    unknown = tokens[types.index(TokenType.UNKNOWN)] if TokenType.UNKNOWN in types else None
    model = models.BPE(
        _ids_of(file, tokens), _merges_by_score(vocabulary), unk_token=unknown, fuse_unk=True, byte_fallback=True
    )
    tokenizer = Tokenizer(model)
    steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    scheme = "never"
    if file.metadata.flag("tokenizer.ggml.add_space_prefix", True):
        scheme = file.text("tokenizer.ggml.metaspace.prepend_scheme", "first")
    if scheme not in ("never", "first", "always"):
        file.metadata.refuse(f"its tokenizer's prepend_scheme is {scheme!r:.40}")
    if scheme != "never":
        steps.append(decoders.Strip(" ", left=1))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(_SPACE, prepend_scheme=scheme, split=False)
    tokenizer.decoder = decoders.Sequence(steps)
    return _Base(tokenizer=tokenizer, tokens=tokens, types=types, adds_bos=True)


def _merges_by_score(vocabulary: Vocabulary) -> list[tuple[str, str]]:
    """SentencePiece joins the neighbours that make the token of the highest score. Returns that as BPE's merges."""
    scores = vocabulary.file.numbers("tokenizer.ggml.scores", vocabulary.size)
    ids = vocabulary.ordinary_ids()
    merges = []
    for token in sorted(ids, key=lambda token: -scores[ids[token]]):
        if len(token) <= _LONGEST_MERGED and vocabulary.types[ids[token]] == TokenType.NORMAL:
            # The longest left part comes first, so that a run of one character is joined from the left.
            cuts = range(len(token) - 1, 0, -1)
            merges += [(token[:cut], token[cut:]) for cut in cuts if token[:cut] in ids and token[cut:] in ids]
    return merges


def _wordpiece(vocabulary: Vocabulary) -> _Base:
    """The converter marks the tokens that begin a word, whereas WordPiece marks those that continue one."""
    file = vocabulary.file
    special = set(vocabulary.role_ids.values())
    types = [TokenType.CONTROL if index in special else kind for index, kind in enumerate(vocabulary.types)]
    tokens = [
        token[1:] if token.startswith(_SPACE) else token if kind in _SPECIAL_TYPES else f"##{token}"
        for token, kind in zip(vocabulary.tokens, types, strict=True)
    ]
    if "unk" not in vocabulary.role_ids:
        file.metadata.refuse("its WordPiece tokenizer has no unknown token")
    tokenizer = Tokenizer(models.WordPiece(_ids_of(file, tokens), unk_token=tokens[vocabulary.role_ids["unk"]]))
    # Files from before this key do not say. An uncased vocabulary has no capital letter.
    lowercase = file.metadata.flag("tokenizer.ggml.normalizer.lowercase", "A" not in tokens)
    strip_accents = file.metadata.flag("tokenizer.ggml.normalizer.strip_accents", lowercase)
    tokenizer.normalizer = normalizers.BertNormalizer(lowercase=lowercase, strip_accents=strip_accents)
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.decoder = decoders.WordPiece()
    return _Base(tokenizer=tokenizer, tokens=tokens, types=types, adds_bos=True, adds_eos=True)


def _ids_of(file: SplitSet, tokens: list[str]) -> dict[str, int]:
    ids = {token: token_id for token_id, token in enumerate(tokens)}
    if len(ids) < len(tokens):
        repeated = next(token for token_id, token in enumerate(tokens) if ids[token] != token_id)
        file.metadata.refuse(f"it has the token {repeated!r:.60} twice")
    return ids


def _refuse(file: SplitSet, what: str) -> NoReturn:
    raise ConfigError(f"{file.path} {what}. Use another GGUF of this model, or its original.")


_BUILDERS: dict[str, Callable[[Vocabulary], _Base]] = {
    "gpt2": _byte_level,
    "llama": _sentencepiece,
    "bert": _wordpiece,
}
