"""Validates and tokenizes what a caller sends. Nothing that passes here can fail in the core."""

import secrets
from collections.abc import Mapping, Sequence
from typing import Any

from tune.engine.config import EngineConfig
from tune.engine.errors import RequestError
from tune.engine.frontend.generation import Generation
from tune.engine.frontend.sampling_params import SamplingParams, is_whole
from tune.engine.frontend.tokenizer import Tokenizer
from tune.engine.protocol import EngineInfo, NewRequest, Sampling

# Text, token ids, or a mapping with one of `prompt`, `prompt_token_ids` or `messages`, and maybe `cache_salt`.
Prompt = str | Sequence[int] | Mapping[str, Any]

# Text this many times longer than the context is refused without being tokenized.
MAX_CHARACTERS_PER_TOKEN = 64
MAX_SALT_LENGTH = 1024
_GREEDY_BELOW = 1e-5


class Intake:
    def __init__(self, config: EngineConfig, info: EngineInfo, tokenizer: Tokenizer) -> None:
        self._info, self._tokenizer = info, tokenizer
        self._has_priorities = config.scheduler.policy == "priority"

    def prepare(self, prompt: Prompt, params: SamplingParams, priority: int = 0) -> Generation:
        parts = dict(prompt) if isinstance(prompt, Mapping) else {"prompt": prompt}
        salt = parts.pop("cache_salt", None)
        if salt is not None and not (isinstance(salt, str) and len(salt) <= MAX_SALT_LENGTH and salt.isprintable()):
            raise RequestError("cache_salt", f"expected at most {MAX_SALT_LENGTH} printable characters")
        if not is_whole(priority, -(2**63), 2**63 - 1):
            raise RequestError("priority", "expected a 64-bit whole number")
        if priority and not self._has_priorities:
            raise RequestError("priority", "needs an engine with scheduler.policy=priority")
        if len(parts) != 1 or not parts.keys() <= {"prompt", "prompt_token_ids", "messages"}:
            raise RequestError("prompt", f"expected one of prompt, prompt_token_ids or messages, got {list(parts)}")
        ((field, content),) = parts.items()

        text, token_ids = self._read(field, content)
        max_tokens = self._fit(field, len(token_ids), params.max_tokens)
        stop_ids = frozenset(self._token_ids("stop_token_ids", params.stop_token_ids or ()))
        request = NewRequest(
            request_id=secrets.token_hex(12),
            prompt_token_ids=self._token_ids(field, token_ids),
            max_tokens=max_tokens,
            sampling=self._sampling(params),
            stop_token_ids=stop_ids if params.ignore_eos else stop_ids | self._tokenizer.eos_ids,
            priority=int(priority),
            cache_salt=salt,
        )
        return Generation(request, text, params, self._tokenizer)

    def _read(self, field: str, content: Any) -> tuple[str | None, Sequence[int]]:
        text = self._tokenizer.render(content) if field == "messages" else content
        if not isinstance(text, str):
            if not hasattr(content, "__len__") or isinstance(content, bytes):
                raise RequestError(field, "expected text or a list of token ids")
            return None, content
        if len(text) > MAX_CHARACTERS_PER_TOKEN * self._info.max_model_len:
            raise RequestError(
                field, f"{len(text)} characters cannot fit the context of {self._info.max_model_len} tokens"
            )
        return text, self._tokenizer.encode(text, field, add_special_tokens=field != "messages")

    def _fit(self, field: str, prompt_len: int, max_tokens: int | None) -> int:
        limit = self._info.max_model_len
        bound = "KV cache" if limit == self._info.num_blocks * self._info.block_size else "context"
        if prompt_len == 0:
            raise RequestError(field, "is empty")
        if prompt_len >= limit:
            raise RequestError(
                field, f"{prompt_len} tokens leave no room for an answer in the {bound} of {limit} tokens"
            )
        if max_tokens is not None and prompt_len + max_tokens > limit:
            raise RequestError(
                "max_tokens",
                f"{prompt_len} prompt tokens plus {max_tokens} is {prompt_len + max_tokens}, "
                f"more than the {bound} of {limit} tokens",
            )
        return int(max_tokens or limit - prompt_len)

    def _token_ids(self, field: str, values: Sequence[int]) -> list[int]:
        size = self._info.vocab_size
        for value in values:
            if not (0 <= value < size if type(value) is int else is_whole(value, 0, size - 1)):
                raise RequestError(field, f"{value!r:.40} is not a token id from 0 to {size - 1}")
        return list(map(int, values))

    def _sampling(self, params: SamplingParams) -> Sampling:
        if params.temperature < _GREEDY_BELOW:
            return Sampling()
        top_k = int(params.top_k) if 0 < params.top_k < self._info.vocab_size else 0
        seed = secrets.randbits(64) if params.seed is None else int(params.seed)
        return Sampling(float(params.temperature), top_k, float(params.top_p), seed)
