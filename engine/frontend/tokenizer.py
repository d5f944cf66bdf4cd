"""A model's tokenizer, chat template and end-of-sequence tokens, as transformers reads them."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tune.engine.config import ModelConfig
from tune.engine.errors import ConfigError, RequestError
from tune.engine.models import hub

Message = Mapping[str, Any]


class Tokenizer:
    """Without tokenizer files, prompts must be token ids, and token 42 is written <|42|>."""

    def __init__(self, model: ModelConfig, folder: Path | None) -> None:
        self._inner: Any = _load(folder) if folder and hub.has_tokenizer(folder) else None
        configs = [hub.read_config(model, folder)]
        if folder and (folder / "generation_config.json").is_file():
            configs.append(hub.read_json(folder / "generation_config.json"))
        declared = [config.get("eos_token_id") for config in configs]
        self.special_ids: frozenset[int] = frozenset()
        if self._inner is not None:
            declared.append(self._inner.eos_token_id)
            self._decoder = self._inner.backend_tokenizer
            self.special_ids = frozenset(i for i, t in self._decoder.get_added_tokens_decoder().items() if t.special)
        self.eos_ids = frozenset(
            token for ids in declared for token in (ids if isinstance(ids, list) else [ids]) if token is not None
        )

    def encode(self, text: str, field: str, *, add_special_tokens: bool) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise RequestError(field, f"not valid Unicode at character {error.start}") from None
        return list(self._require(field).encode(text, add_special_tokens=add_special_tokens, verbose=False))

    def decode(self, token_ids: list[int]) -> str:
        if self._inner is None:
            return "".join(f"<|{token}|>" for token in token_ids)
        return str(self._decoder.decode(token_ids, skip_special_tokens=False))

    def render(self, messages: Sequence[Message]) -> str:
        """Returns the prompt for the assistant's next turn. It already holds any BOS token."""
        tokenizer = self._require("messages")
        if not tokenizer.chat_template:
            raise RequestError("messages", "this model has no chat template; send a plain prompt instead")
        if not messages:
            raise RequestError("messages", "expected at least one message")
        plain = [{**message, "content": _text_of(message.get("content"))} for message in messages]
        try:
            return str(tokenizer.apply_chat_template(plain, tokenize=False, add_generation_prompt=True))
        except Exception as error:  # a template is code, and may raise anything
            raise RequestError("messages", f"the model's chat template refused them: {error}") from error

    def _require(self, field: str) -> Any:
        if self._inner is None:
            raise RequestError(field, "this model was loaded without a tokenizer; send a prompt of token ids")
        return self._inner


def _load(folder: Path) -> Any:
    from transformers import AutoTokenizer

    try:
        return AutoTokenizer.from_pretrained(folder, local_files_only=True, trust_remote_code=False)
    except Exception as error:
        raise ConfigError(f"cannot load the tokenizer in {folder}: {error}") from error


def _text_of(content: object) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    if isinstance(content, list) and all(
        isinstance(part, Mapping) and part.get("type") == "text" and isinstance(part.get("text"), str)
        for part in content
    ):
        return "\n".join(part["text"] for part in content)
    raise RequestError("messages", "content must be a string or a list of text parts")
