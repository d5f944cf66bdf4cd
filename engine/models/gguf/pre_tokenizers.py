"""How each byte-level vocabulary cuts text into words. A GGUF has only a name for that, in tokenizer.ggml.pre."""

from dataclasses import dataclass

from tokenizers import Regex, pre_tokenizers

_CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_BEFORE_WORD = r"[^\r\n\p{L}\p{N}]?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def _by_letters(digits: str) -> str:
    """The pattern of GPT-4, for numbers of so many digits."""
    return rf"{_CONTRACTIONS}|{_BEFORE_WORD}\p{{L}}+|\p{{N}}{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}"


def _by_case(digits: str, ending: str) -> str:
    """The pattern of GPT-4o, which also cuts before a capital letter."""
    words = f"{_BEFORE_WORD}{_UPPER}*{_LOWER}+{ending}|{_BEFORE_WORD}{_UPPER}+{_LOWER}*{ending}"
    return rf"{words}|\p{{N}}{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


@dataclass(frozen=True, kw_only=True)
class WordSplit:
    """The rules that go with a name."""

    patterns: tuple[str, ...]  # each cuts the pieces that those before it left
    keeps_known_words: bool = False  # whether a word that is a token is taken whole, whatever the merges say
    # For files that do not say:
    composes: bool = False  # whether text is brought into Unicode's NFC
    adds_bos: bool = False

    def pre_tokenizer(self) -> pre_tokenizers.PreTokenizer:
        splits = [pre_tokenizers.Split(Regex(pattern), behavior="isolated") for pattern in self.patterns]
        return pre_tokenizers.Sequence([*splits, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)])


_NAMES = {
    ("gpt-2", "phi-2"): WordSplit(patterns=(_GPT2,)),
    ("smollm", "starcoder", "refact"): WordSplit(patterns=(r"\p{N}", _GPT2)),
    ("llama-bpe", "llama3", "llama-v3"): WordSplit(
        patterns=(_by_letters("{1,3}"),), keeps_known_words=True, adds_bos=True
    ),
    ("dbrx", "smaug-bpe"): WordSplit(patterns=(_by_letters("{1,3}"),)),
    ("qwen2", "deepseek-r1-qwen"): WordSplit(patterns=(_by_letters(""),), composes=True),
    ("tekken", "pixtral"): WordSplit(patterns=(_by_case("", ""),), keeps_known_words=True, adds_bos=True),
    ("gpt-4o",): WordSplit(patterns=(_by_case("{1,3}", f"{_CONTRACTIONS}?"),)),
    ("bloom", "poro-chat", "gpt3-finnish"): WordSplit(
        patterns=(" ?[^(\\s|.,!?\u2026\u3002\uff0c\u3001\u0964\u06d4\u060c)]+",)
    ),
    ("deepseek-coder",): WordSplit(
        patterns=(r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[\u0800-\u9fa5\uac00-\ud7ff]+", r"\p{N}")
    ),
}
WORD_SPLITS = {name: split for names, split in _NAMES.items() for name in names}
