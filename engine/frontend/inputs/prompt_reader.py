"""Turns a prompt of any kind into tokens, at a cost that the context bounds and not the prompt's size."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any, Literal

from tune.engine.errors import RequestError
from tune.engine.frontend.chat import template as chat
from tune.engine.frontend.chat.conversation import Conversation
from tune.engine.frontend.params.sampling_params import SamplingParams
from tune.engine.frontend.text.excerpt import excerpt
from tune.engine.frontend.text.tokenizer import Tokenizer
from tune.engine.protocol import EngineInfo

# Text this many times longer than the context is refused without being tokenized.
MAX_CHARACTERS_PER_TOKEN = 64
# What is tokenized at once, unless the context needs more. It takes about 350 bytes a token and 60 a byte.
MAX_TEXT_TOKENS = 1 << 19
MAX_TEXT_BYTES = 2 << 20
_BYTES_PER_TOKEN_OF_CONTEXT = 8
_ALWAYS_COUNTED_TOKENS = 1 << 17  # up to here a text that is too long is told its exact length


def is_whole(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


@dataclass(frozen=True)
class Keep:
    """The part of a prompt that a caller will use."""

    num_tokens: int
    side: Literal["start", "end"]


@dataclass(frozen=True)
class ReadPrompt:
    token_ids: Sequence[int]  # unchecked, if they came as ids
    text: str | None = None
    reply: chat.ReplyFormat | None = None  # for a chat


class PromptReader:
    def __init__(self, info: EngineInfo, tokenizer: Tokenizer) -> None:
        self.most_tokens = max(MAX_TEXT_TOKENS, info.max_model_len)
        self._most_bytes = max(MAX_TEXT_BYTES, _BYTES_PER_TOKEN_OF_CONTEXT * info.max_model_len)
        self._context = info.max_model_len
        self._counted = max(_ALWAYS_COUNTED_TOKENS, info.max_model_len)
        self._tokenizer = tokenizer
        self._all_ids = _numbers(info.vocab_size)

    def read(
        self, prompt: Any, params: SamplingParams, field: str, *, keep: Keep | None = None, must_fit: bool = True
    ) -> ReadPrompt:
        """With `keep`, a long text gives only a few more tokens than are kept."""
        reply = aliased = None
        if isinstance(prompt, Conversation):
            rendered = chat.render(prompt, params, self._tokenizer, self._most_bytes)
            prompt, aliased, reply = rendered.text, rendered.aliased, rendered.reply
        elif params.chat_template_kwargs or params.continue_final_message:
            name = "chat_template_kwargs" if params.chat_template_kwargs else "continue_final_message"
            raise RequestError(name, "applies only to a chat")
        if not isinstance(prompt, str):
            if not hasattr(prompt, "__len__") or isinstance(prompt, bytes | Mapping):
                raise RequestError(field, "expected text or a list of token ids")
            return ReadPrompt(prompt)
        if must_fit and not keep and len(prompt) > self._context * MAX_CHARACTERS_PER_TOKEN:
            raise RequestError(field, f"{len(prompt)} characters cannot fit the context of {self._context} tokens")

        self._tokenizer.require(field)
        try:
            prompt.encode()
        except UnicodeEncodeError as error:
            raise RequestError(field, f"not valid Unicode at character {error.start}") from None
        whole, is_aliased = aliased or prompt, aliased is not None
        most = min(keep.num_tokens, self.most_tokens) if keep else self._counted if must_fit else self.most_tokens
        from_end = keep is not None and keep.side == "end"
        part = excerpt(whole, most, functools.partial(self._tokenizer.count, is_aliased=is_aliased), from_end=from_end)
        if len(part) < len(whole) and not keep:
            bound = f"the context has {self._context}" if must_fit else "that is the most"
            raise RequestError(field, f"has more than {most} tokens, and {bound}")
        if (size := len(part.encode())) > self._most_bytes:
            raise RequestError(field, f"has {size} bytes of text to tokenize; the most is {self._most_bytes}")
        special = reply is None if params.add_special_tokens is None else params.add_special_tokens
        token_ids = self._tokenizer.encode(part, field, add_special_tokens=special, is_aliased=is_aliased)
        return ReadPrompt(token_ids, prompt, reply)

    def token_ids(self, field: str, values: Iterable[Any]) -> list[int]:
        """Checks them. All prompts share one object for each id, so that a token takes 8 bytes and not 40."""
        size, checked = len(self._all_ids), []
        for value in values:
            if not ((type(value) is int or is_whole(value)) and 0 <= value < size):
                raise RequestError(field, f"{value!r:.40} is not a token id from 0 to {size - 1}")
            checked.append(self._all_ids[value])
        return checked


@functools.cache
def _numbers(count: int) -> list[int]:
    return list(range(count))
