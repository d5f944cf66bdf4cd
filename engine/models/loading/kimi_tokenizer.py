"""Kimi's tokenizer, which is published as a file of tiktoken's ranks and some Python. This needs only the file."""

import base64
from pathlib import Path
from typing import Any

from transformers import PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import TikTokenConverter

from tune.engine.models.loading.checkpoint_files import KIMI_TOKENIZER, read_bytes, read_json_if_there

_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
# Its pieces are those of OpenAI's o200k, but Chinese characters form their own.
_PIECES = (
    r"[\p{Han}]+",
    f"{_LEAD}{_UPPER}*{_LOWER}+{_CONTRACTION}",
    f"{_LEAD}{_UPPER}+{_LOWER}*{_CONTRACTION}",
    r"\p{N}{1,3}",
    r" ?[^\s\p{L}\p{N}]+[\r\n]*",
    r"\s*[\r\n]+",
    r"\s+(?!\S)",
    r"\s+",
)
_RESERVED_TOKENS = 256  # follow the ranks; tokenizer_config.json names those that are in use


class _Converter(TikTokenConverter):
    """transformers' converter, reading a local file without the tiktoken package."""

    @staticmethod
    def load_tiktoken_bpe(tiktoken_url: str) -> dict[bytes, int]:
        lines = (line.split() for line in read_bytes(Path(tiktoken_url)).splitlines() if line)
        return {base64.b64decode(token, validate=True): int(rank) for token, rank in lines}


def load(folder: Path) -> Any:
    settings = read_json_if_there(folder / "tokenizer_config.json")
    if settings.get("tokenizer_class") != "TikTokenTokenizer":
        raise ValueError(f"{KIMI_TOKENIZER} does not say how to split a text; give the folder a tokenizer.json")
    inner = _Converter(str(folder / KIMI_TOKENIZER), pattern="|".join(_PIECES)).converted()  # type: ignore[no-untyped-call]
    named = settings.get("added_tokens_decoder", {})
    first = inner.get_vocab_size()
    for index in range(first, first + _RESERVED_TOKENS):
        token = named.get(str(index), {"content": f"<|reserved_token_{index}|>", "special": True})
        add = inner.add_special_tokens if token.get("special") else inner.add_tokens
        add([token["content"]])
    file = folder / "chat_template.jinja"
    template = file.read_text(encoding="utf-8") if file.is_file() else settings.get("chat_template")
    roles = {key: settings[key] for key in ("bos_token", "eos_token", "pad_token", "unk_token") if key in settings}
    return PreTrainedTokenizerFast(tokenizer_object=inner, chat_template=template, **roles)
