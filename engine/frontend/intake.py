"""Validates and tokenizes what a caller sends. Nothing that passes here can harm the core."""

import secrets
from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral
from typing import Any

from tune.engine.config import EngineConfig
from tune.engine.errors import ConfigError, RequestError
from tune.engine.frontend import chat
from tune.engine.frontend.beam_search import BeamSearch
from tune.engine.frontend.conversation import Conversation
from tune.engine.frontend.embedding import Embedding, PoolingParams
from tune.engine.frontend.generation import Generation, Task
from tune.engine.frontend.guidance import grammar_for
from tune.engine.frontend.sampling_params import SamplingParams
from tune.engine.frontend.tokenizer import Tokenizer
from tune.engine.protocol import Adapter, EngineInfo, Grammar, NewRequest, Rules, Sampling

# Text, token ids, a conversation, or a mapping: that has `prompt`, `prompt_token_ids` or the fields of a
# conversation, and maybe `cache_salt`.
Prompt = str | Sequence[int] | Conversation | Mapping[str, Any]

# Text this many times longer than the context is refused without being tokenized.
MAX_CHARACTERS_PER_TOKEN = 64
_GREEDY_BELOW = 1e-5
_NEUTRAL = {"temperature": 1.0, "top_p": 1.0, "top_k": 0, "min_p": 0.0, "repetition_penalty": 1.0}


def is_whole(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


class Intake:
    def __init__(self, config: EngineConfig, info: EngineInfo, tokenizer: Tokenizer) -> None:
        self._config, self._info, self._tokenizer = config, info, tokenizer
        declared = {name: value for name, value in tokenizer.generation_config.items() if value is not None}
        try:
            self._defaults = SamplingParams(
                **{name: declared.get(name, neutral) for name, neutral in _NEUTRAL.items()},
                max_tokens=declared.get("max_new_tokens"),
            )
        except RequestError as error:
            raise ConfigError(f"the generation_config.json of {config.model.name} is not valid: {error}") from None

    def prepare(
        self,
        prompt: Prompt,
        params: SamplingParams,
        answer_field: str = "structured_outputs",
        adapter: Adapter | None = None,
    ) -> Generation:
        """`answer_field` is the name under which the caller gave `params.structured_outputs`."""
        if not isinstance(params, SamplingParams):
            raise RequestError("sampling_params", f"expected SamplingParams, got {type(params).__name__}")
        if not self._info.generates:
            raise RequestError("model", "only embeds; use /v1/embeddings or LLM.embed")
        params = params.model_copy()  # the caller may go on to change its own
        if isinstance(prompt, Mapping):
            prompt, params = _unpack(dict(prompt), params)
        field = "messages" if isinstance(prompt, Conversation) else "prompt"
        text, token_ids, reply = self.read(prompt, params)
        max_tokens = params.max_completion_tokens or params.max_tokens
        if (keep := params.truncate_prompt_tokens) and len(token_ids) > (keep := self._room(keep, max_tokens)):
            text, token_ids = None, token_ids[-keep:]
        max_tokens = self._fit(field, len(token_ids), max_tokens, params)

        turn = (prompt, reply) if isinstance(prompt, Conversation) and reply else None
        grammar, rules_field = grammar_for(params.structured_outputs, answer_field, turn, self._tokenizer)
        if params.use_beam_search and (grammar or max_tokens == 0):
            raise RequestError("tools" if grammar else "max_tokens", "cannot be combined with beam search")
        stop_ids = frozenset(self.token_ids("stop_token_ids", params.stop_token_ids or ()))
        request = NewRequest(
            request_id=secrets.token_hex(12),
            prompt_token_ids=self.token_ids(field, token_ids),
            max_tokens=max_tokens,
            sampling=self._sampling(params),
            stop_token_ids=stop_ids if params.ignore_eos else stop_ids | self._tokenizer.eos_ids,
            priority=self._priority(params),
            cache_salt=params.cache_salt,
            rules=None if params.use_beam_search else self._rules(params, grammar),
            adapter=adapter,
        )
        shareable = self._config.cache.prefix_caching and len(token_ids) > self._info.block_size
        blamed = rules_field if grammar else "allowed_token_ids" if params.allowed_token_ids else "bad_words"
        task = Task(request, params, text, reply, blamed, shareable or params.num_prompt_logprobs is not None)
        if params.use_beam_search:
            return BeamSearch(task, self._tokenizer, self._info.vocab_size)
        return Generation(task, self._tokenizer)

    def prepare_embedding(
        self, prompt: Prompt, wanted: PoolingParams, adapter: Adapter | None = None, field: str = "prompt"
    ) -> Embedding:
        if not isinstance(wanted, PoolingParams):
            raise RequestError("pooling_params", f"expected PoolingParams, got {type(wanted).__name__}")
        params, info = SamplingParams(**wanted.model_dump(exclude={"dimensions"})), self._info
        if (wanted.dimensions or 0) > info.width:
            raise RequestError("dimensions", f"this model's embeddings have only {info.width}")
        if isinstance(prompt, Mapping):
            prompt, params = _unpack(dict(prompt), params)
        if isinstance(prompt, str) and info.pooling.lowers_case:
            prompt = prompt.lower()
        try:
            text, token_ids, reply = self.read(prompt, params)
        except RequestError as error:
            raise RequestError(field if error.field == "prompt" else error.field, error.reason) from None
        token_ids = self.token_ids(field, token_ids)
        if (keep := params.truncate_prompt_tokens) and len(token_ids) > (keep := self._room(keep, 0)):
            token_ids = self._tokenizer.shortened(token_ids, keep, text is not None and wanted.add_special_tokens)
        if not 0 < len(token_ids) <= info.max_model_len:
            too_long = (
                f"{len(token_ids)} tokens are more than the {info.max_model_len} that fit; see truncate_prompt_tokens"
            )
            raise RequestError(field, too_long if token_ids else "is empty")
        request = NewRequest(
            secrets.token_hex(12),
            token_ids,
            0,
            priority=self._priority(params),
            cache_salt=params.cache_salt,
            adapter=adapter,
            embeds=True,
        )
        task = Task(request, params, text, reply, "model")
        return Embedding(task, self._tokenizer, wanted.dimensions, info.pooling.normalises)

    def read(self, prompt: Any, params: SamplingParams) -> tuple[str | None, Sequence[int], chat.ReplyFormat | None]:
        """Returns a prompt's text, its tokens (unchecked if they came as ids), and the format of a chat's reply."""
        field, reply = "prompt", None
        if isinstance(prompt, Conversation):
            field, (prompt, reply) = "messages", chat.render(prompt, params, self._tokenizer)
        elif params.chat_template_kwargs or params.continue_final_message:
            name = "chat_template_kwargs" if params.chat_template_kwargs else "continue_final_message"
            raise RequestError(name, "applies only to a chat")
        if not isinstance(prompt, str):
            if not hasattr(prompt, "__len__") or isinstance(prompt, bytes | Mapping):
                raise RequestError(field, "expected text or a list of token ids")
            return None, prompt, None
        limit = self._info.max_model_len
        if len(prompt) > limit * MAX_CHARACTERS_PER_TOKEN and not params.truncate_prompt_tokens:
            raise RequestError(field, f"{len(prompt)} characters cannot fit the context of {limit} tokens")
        special = reply is None if params.add_special_tokens is None else params.add_special_tokens
        return prompt, self._tokenizer.encode(prompt, field, add_special_tokens=special), reply

    def token_ids(self, field: str, values: Iterable[Any]) -> list[int]:
        size = self._info.vocab_size
        for value in values:
            if not ((type(value) is int or is_whole(value)) and 0 <= value < size):
                raise RequestError(field, f"{value!r:.40} is not a token id from 0 to {size - 1}")
        return list(map(int, values))

    def _priority(self, params: SamplingParams) -> int:
        if params.priority and self._config.scheduler.policy != "priority":
            raise RequestError("priority", "needs an engine with scheduler.policy=priority")
        return params.priority

    def _room(self, keep: int, max_tokens: int | None) -> int:
        return keep if keep > 0 else max(1, self._info.max_model_len - (1 if max_tokens is None else max_tokens))

    def _fit(self, field: str, prompt_len: int, max_tokens: int | None, params: SamplingParams) -> int:
        info, limit = self._info, self._info.max_model_len
        bound = "KV cache" if info.groups.blocks_for(limit + 1, info.block_size) > info.num_blocks else "context"
        if prompt_len == 0:
            raise RequestError(field, "is empty")
        if prompt_len + (max_tokens != 0) > limit:
            raise RequestError(
                field, f"{prompt_len} tokens leave no room for an answer in the {bound} of {limit} tokens"
            )
        if max_tokens is None:
            max_tokens = min(limit - prompt_len, self._defaults.max_tokens or limit)
        if prompt_len + max_tokens > limit:
            raise RequestError(
                "max_completion_tokens" if params.max_completion_tokens else "max_tokens",
                f"{prompt_len} prompt tokens plus {max_tokens} is {prompt_len + max_tokens}, "
                f"more than the {bound} of {limit} tokens",
            )
        if params.min_tokens > max_tokens:
            raise RequestError(
                "min_tokens", f"{params.min_tokens} is more than the {max_tokens} tokens that may follow"
            )
        return max_tokens

    def _setting(self, params: SamplingParams, name: str) -> Any:
        return getattr(self._defaults if getattr(params, name) is None else params, name)

    def _sampling(self, params: SamplingParams) -> Sampling:
        size = self._info.vocab_size
        temperature, top_k = self._setting(params, "temperature"), self._setting(params, "top_k")
        logprobs, prompt_logprobs = (
            top and min(top, size) for top in (params.num_logprobs, params.num_prompt_logprobs)
        )
        return Sampling(
            temperature=0.0 if temperature < _GREEDY_BELOW else temperature,
            top_k=top_k if 0 < top_k < size else 0,
            top_p=self._setting(params, "top_p"),
            min_p=self._setting(params, "min_p"),
            seed=secrets.randbits(64) if params.seed is None else params.seed,
            logprobs=logprobs,
            prompt_logprobs=prompt_logprobs,
        )

    def _rules(self, params: SamplingParams, grammar: Grammar | None) -> Rules | None:
        self.token_ids("logit_bias", params.logit_bias or ())
        # A word is spelt with other tokens at the start of a text than after a space.
        spellings = {form for word in params.bad_words or () for form in (word, word.lstrip(), " " + word.lstrip())}
        banned = [self._tokenizer.encode(text, "bad_words", add_special_tokens=False) for text in sorted(spellings)]
        rules = Rules(
            logit_bias=params.logit_bias or {},
            repetition_penalty=self._setting(params, "repetition_penalty"),
            frequency_penalty=params.frequency_penalty,
            presence_penalty=params.presence_penalty,
            allowed_token_ids=params.allowed_token_ids
            and self.token_ids("allowed_token_ids", params.allowed_token_ids),
            banned_sequences=[self.token_ids("bad_words", tokens) for tokens in banned if tokens],
            min_tokens=params.min_tokens,
            grammar=grammar,
        )
        return None if rules == Rules() else rules


def _unpack(parts: dict[str, Any], params: SamplingParams) -> tuple[Any, SamplingParams]:
    params = params.changed(cache_salt=parts.pop("cache_salt", None))
    for name in parts.keys() & {"prompt_embeds", "multi_modal_data"}:
        raise RequestError(name, "is not supported; a prompt is text or token ids")
    if "messages" in parts:
        return Conversation(**parts), params
    if list(parts) not in (["prompt"], ["prompt_token_ids"]):
        raise RequestError("prompt", f"expected one of prompt, prompt_token_ids or messages, got {list(parts)}")
    return parts.popitem()[1], params
