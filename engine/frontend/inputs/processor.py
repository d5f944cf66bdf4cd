"""Validates and tokenizes what a caller sends. Nothing that passes here can harm the core."""

import functools
import secrets
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from tune.engine.config.schema import EngineConfig
from tune.engine.errors import ConfigError, RequestError
from tune.engine.frontend.chat.conversation import Conversation
from tune.engine.frontend.chat.template import ReplyFormat
from tune.engine.frontend.inputs.guidance import grammar_for
from tune.engine.frontend.inputs.prompt_reader import Keep, PromptReader
from tune.engine.frontend.outputs.beam_search import BeamSearch
from tune.engine.frontend.outputs.embedding import Embedding, PoolingParams
from tune.engine.frontend.outputs.generation import Generation, Task
from tune.engine.frontend.params.sampling_params import SamplingParams
from tune.engine.frontend.text.stop_strings import StopStrings
from tune.engine.frontend.text.tokenizer import Tokenizer
from tune.engine.protocol import Adapter, EngineInfo, Grammar, LogitsRules, NewRequest, Sampling

# Text, token ids, a conversation, or a mapping: that has `prompt`, `prompt_token_ids` or the fields of a
# conversation, and maybe `cache_salt`.
Prompt = str | Sequence[int] | Conversation | Mapping[str, Any]

_GREEDY_BELOW = 1e-5
_NEUTRAL = {"temperature": 1.0, "top_p": 1.0, "top_k": 0, "min_p": 0.0, "repetition_penalty": 1.0}


class _Guide(NamedTuple):
    """What steers and ends an answer. Plain prompts with the same params share one."""

    rules: LogitsRules | None
    blamed_field: str  # if the rules cannot be followed
    stop_token_ids: frozenset[int]
    stops: StopStrings


class InputProcessor:
    def __init__(self, config: EngineConfig, info: EngineInfo, tokenizer: Tokenizer) -> None:
        self._config, self._info, self._tokenizer = config, info, tokenizer
        self.reader = PromptReader(info, tokenizer)
        declared = {name: value for name, value in tokenizer.generation_config.items() if value is not None}
        try:
            self._defaults = SamplingParams(
                **{name: declared.get(name, neutral) for name, neutral in _NEUTRAL.items()},
                max_tokens=declared.get("max_new_tokens"),
            )
        except RequestError as error:
            raise ConfigError(f"the generation_config.json of {config.model.name} is not valid: {error}") from None

    def prepare(self, prompt: Prompt, params: SamplingParams, adapter: Adapter | None = None) -> Generation:
        return next(self.prepare_each([prompt], params, adapter))

    def prepare_each(
        self,
        prompts: Iterable[Prompt],
        params: SamplingParams,
        adapter: Adapter | None = None,
        *,
        answer_field: str = "structured_outputs",
        longest_default: Callable[[int], int] | None = None,
        group: str | None = None,
    ) -> Iterator[Generation]:
        """`answer_field` is the name under which the caller gave `params.structured_outputs`.

        `longest_default` bounds an answer that has no max_tokens, given the length of its prompt.
        """
        if not isinstance(params, SamplingParams):
            raise RequestError("sampling_params", f"expected SamplingParams, got {type(params).__name__}")
        if not self._info.generates:
            raise RequestError("model", "only embeds; use /v1/embeddings or LLM.embed")
        params = params.model_copy()  # the caller may go on to change its own
        plain_guide = functools.cache(lambda: self._guide(params, answer_field, None))
        for given in prompts:
            prompt, own = _unpack(given, params)
            field = "messages" if isinstance(prompt, Conversation) else "prompt"
            text, token_ids, reply = self._read_for_answer(prompt, own, field)
            max_tokens = self._fit(field, len(token_ids), own, longest_default)
            guide = self._guide(own, answer_field, (prompt, reply)) if reply else plain_guide()
            if own.use_beam_search and max_tokens == 0:
                raise RequestError("max_tokens", "cannot be combined with beam search")
            request = NewRequest(
                request_id=secrets.token_hex(12),
                prompt_token_ids=self.reader.token_ids(field, token_ids),
                max_tokens=max_tokens,
                sampling=self._sampling(own),
                stop_token_ids=guide.stop_token_ids,
                priority=self._priority(own),
                cache_salt=own.cache_salt,
                rules=guide.rules,
                adapter=adapter,
                group=group,
            )
            shareable = self._config.cache.prefix_caching and len(token_ids) > self._info.block_size
            first_alone = shareable or own.num_prompt_logprobs is not None
            task = Task(request, own, text, reply, guide.blamed_field, first_alone, guide.stops)
            if own.use_beam_search:
                yield BeamSearch(task, self._tokenizer, self._info.vocab_size)
            else:
                yield Generation(task, self._tokenizer)

    def prepare_embedding(
        self,
        prompt: Prompt,
        wanted: PoolingParams,
        adapter: Adapter | None = None,
        *,
        field: str = "prompt",
        group: str | None = None,
    ) -> Embedding:
        if not isinstance(wanted, PoolingParams):
            raise RequestError("pooling_params", f"expected PoolingParams, got {type(wanted).__name__}")
        info, pooling = self._info, self._info.pooling
        if (wanted.dimensions or 0) > info.width:
            raise RequestError("dimensions", f"this model's embeddings have only {info.width}")
        prompt, params = _unpack(prompt, SamplingParams(**wanted.model_dump(exclude={"dimensions"})))
        if isinstance(prompt, str):
            prompt = pooling.prompt + prompt
            prompt = prompt.lower() if pooling.lowers_case else prompt
        elif isinstance(prompt, Conversation):
            field = "messages"
        keep = self._kept(params, max_tokens=0, side="start")
        read = self.reader.read(prompt, params, field, keep=keep)
        token_ids = self.reader.token_ids(field, read.token_ids)
        if keep and len(token_ids) > keep.num_tokens:
            is_framed = read.text is not None and wanted.add_special_tokens
            token_ids = self._tokenizer.shortened(token_ids, keep.num_tokens, is_framed)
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
            group=group,
        )
        task = Task(request, params, None, read.reply, "model")
        return Embedding(task, self._tokenizer, wanted.dimensions, pooling, info.width)

    def _read_for_answer(
        self, prompt: Any, params: SamplingParams, field: str
    ) -> tuple[str | None, Sequence[int], ReplyFormat | None]:
        """A prompt that is cut has no text."""
        keep = self._kept(params, params.max_completion_tokens or params.max_tokens, side="end")
        read = self.reader.read(prompt, params, field, keep=keep)
        if keep and len(read.token_ids) > keep.num_tokens:
            return None, read.token_ids[-keep.num_tokens :], read.reply
        return read.text, read.token_ids, read.reply

    def _guide(
        self, params: SamplingParams, answer_field: str, turn: tuple[Conversation, ReplyFormat] | None
    ) -> _Guide:
        grammar, grammar_field = grammar_for(params.structured_outputs, answer_field, turn, self._tokenizer)
        if params.use_beam_search and grammar:
            raise RequestError("tools", "cannot be combined with beam search")
        stop_ids = frozenset(self.reader.token_ids("stop_token_ids", params.stop_token_ids or ()))
        return _Guide(
            rules=None if params.use_beam_search else self._rules(params, grammar),
            blamed_field=grammar_field if grammar else "allowed_token_ids" if params.allowed_token_ids else "bad_words",
            stop_token_ids=stop_ids if params.ignore_eos else stop_ids | self._tokenizer.eos_ids,
            stops=StopStrings(params.stop or ()),
        )

    def _priority(self, params: SamplingParams) -> int:
        if params.priority and self._config.scheduler.policy != "priority":
            raise RequestError("priority", "needs an engine with scheduler.policy=priority")
        return params.priority

    def _kept(self, params: SamplingParams, max_tokens: int | None, side: Literal["start", "end"]) -> Keep | None:
        if not (asked := params.truncate_prompt_tokens):
            return None
        room = max(1, self._info.max_model_len - (1 if max_tokens is None else max_tokens))
        return Keep(asked if asked > 0 else room, side)

    def _fit(
        self, field: str, prompt_len: int, params: SamplingParams, longest_default: Callable[[int], int] | None
    ) -> int:
        max_tokens = params.max_completion_tokens or params.max_tokens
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
            if longest_default:
                max_tokens = min(max_tokens, longest_default(prompt_len))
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

    def _rules(self, params: SamplingParams, grammar: Grammar | None) -> LogitsRules | None:
        self.reader.token_ids("logit_bias", params.logit_bias or ())
        # A word is spelt with other tokens at the start of a text than after a space.
        spellings = {form for word in params.bad_words or () for form in (word, word.lstrip(), " " + word.lstrip())}
        banned = [self._tokenizer.encode(text, "bad_words", add_special_tokens=False) for text in sorted(spellings)]
        rules = LogitsRules(
            logit_bias=params.logit_bias or {},
            repetition_penalty=self._setting(params, "repetition_penalty"),
            frequency_penalty=params.frequency_penalty,
            presence_penalty=params.presence_penalty,
            allowed_token_ids=params.allowed_token_ids
            and self.reader.token_ids("allowed_token_ids", params.allowed_token_ids),
            banned_sequences=[self.reader.token_ids("bad_words", tokens) for tokens in banned if tokens],
            min_tokens=params.min_tokens,
            grammar=grammar,
        )
        return None if rules == LogitsRules() else rules


def _unpack(prompt: Prompt, params: SamplingParams) -> tuple[Any, SamplingParams]:
    if not isinstance(prompt, Mapping):
        return prompt, params
    parts = dict(prompt)
    params = params.changed(cache_salt=parts.pop("cache_salt", None))
    for name in parts.keys() & {"prompt_embeds", "multi_modal_data"}:
        raise RequestError(name, "is not supported; a prompt is text or token ids")
    if "messages" in parts:
        return Conversation(**parts), params
    if list(parts) not in (["prompt"], ["prompt_token_ids"]):
        raise RequestError("prompt", f"expected one of prompt, prompt_token_ids or messages, got {list(parts)}")
    return parts.popitem()[1], params
