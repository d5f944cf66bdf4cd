"""Builds OpenAI's responses and stream chunks. An unstreamed response is written as one large delta."""

import itertools
import time
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence

from tune.engine.frontend.chat.parsing.reply_parser import ReplyParser, ReplyPiece
from tune.engine.frontend.outputs.choice import Choice, ChoiceDelta
from tune.engine.frontend.outputs.generation import Generation
from tune.engine.protocol import Json, TokenScore
from tune.engine.server.dialect.blocks import new_call_id
from tune.engine.server.dialect.failure import HttpFailure
from tune.engine.server.dialect.interface import StreamBuilder
from tune.engine.server.openai.errors import error_json
from tune.engine.server.openai.options import ChatOptions, GenerationOptions

_LOWEST_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks


class _ChoicesBuilder(StreamBuilder):
    """Builds a response that is a list of choices, as a whole or in chunks."""

    end_of_stream = b"data: [DONE]\n\n"
    id_prefix: str
    whole_object: str
    chunk_object: str
    # vLLM always has these keys in a whole response and in its choices, and its clients index them.
    null_keys: tuple[str, ...] = ("service_tier", "system_fingerprint", "kv_transfer_params")
    null_keys_of_choice: tuple[str, ...] = ("token_ids",)

    def __init__(self, options: GenerationOptions, model_name: str, generations: Sequence[Generation]) -> None:
        self.generations = generations
        self.is_streamed = options.stream
        self._params = generations[0].input.params
        self._options = options
        self._tokenizer = generations[0].tokenizer
        self._first_index = {generation.id: i * self._params.n for i, generation in enumerate(generations)}
        self._prompt_tokens = sum(len(generation.prompt_token_ids) for generation in generations)
        # Of the chunks so far:
        self._streamed_tokens = 0
        self._cached_tokens = 0
        self._cached_by_id: dict[str, int] = {}
        self._common_fields = {
            "id": self.id_prefix + generations[0].id,
            "object": self.chunk_object if self.is_streamed else self.whole_object,
            "created": int(time.time()),
            "model": model_name,
        }

    def whole(self) -> Json:
        nulls = dict.fromkeys(self.null_keys_of_choice)
        choices = (entry | nulls | entry for generation in self.generations for entry in self._entries(generation))
        result = {"choices": choices, "usage": self._final_usage()}
        return self._common_fields | result | dict.fromkeys(self.null_keys) | self._first_chunk_fields()

    def events(self, generation: Generation) -> Iterator[Json]:
        """Yields a chunk for each of the generation's choices that has something new."""
        wanted = self._options.stream_options
        self._cached_tokens += generation.num_cached_tokens - self._cached_by_id.get(generation.id, 0)
        self._cached_by_id[generation.id] = generation.num_cached_tokens
        for entry in self._entries(generation):
            chunk = self._common_fields | {"choices": [entry]}
            if wanted.include_usage:
                so_far = self._usage(self._streamed_tokens, self._cached_tokens)
                chunk["usage"] = so_far if wanted.continuous_usage_stats else None
            yield chunk | self._first_chunk_fields()

    def last_events(self) -> list[Json]:
        wanted = self._options.stream_options.include_usage
        return [self._common_fields | {"choices": [], "usage": self._final_usage()}] if wanted else []

    def failure_events(self, failure: HttpFailure) -> list[Json]:
        return [error_json(failure)]

    @abstractmethod
    def _entry_fields(self, generation: Generation, choice: Choice, delta: ChoiceDelta) -> Json:
        """Returns the fields of an entry of `choices` that differ between completions and chats."""

    def _first_chunk_fields(self) -> Json:
        """Returns the top-level fields that only the first chunk has."""
        return {}

    def _entries(self, generation: Generation) -> Iterator[Json]:
        """Yields an entry of `choices` for each choice that has something new."""
        for choice in generation.choices:
            delta = choice.take_delta()
            if delta is None:
                continue
            self._streamed_tokens += len(delta.token_ids)
            entry = {
                "index": self._first_index[generation.id] + choice.index,
                "logprobs": None,
                "finish_reason": choice.finish_reason,
                **self._entry_fields(generation, choice, delta),
            }
            if choice.finish_reason:
                entry["stop_reason"] = choice.stop_reason
            if self._params.return_token_ids:
                entry["token_ids"] = list(delta.token_ids)
            yield entry

    def _prompt_fields(self, generation: Generation) -> Json:
        fields: Json = {"prompt_token_ids": generation.prompt_token_ids} if self._params.return_token_ids else {}
        if self._params.prompt_logprobs is not None:
            fields["prompt_logprobs"] = None if generation.prompt_scores is None else generation.prompt_logprobs()
        return fields

    def _token(self, token_id: int) -> str:
        as_id = self._options.return_tokens_as_token_ids
        return f"token_id:{token_id}" if as_id else self._tokenizer.token_text(token_id)

    def _final_usage(self) -> Json:
        completion = sum(len(choice.token_ids) for generation in self.generations for choice in generation.choices)
        return self._usage(completion, sum(each.num_cached_tokens for each in self.generations))

    def _usage(self, completion_tokens: int, cached_tokens: int) -> Json:
        return {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": self._prompt_tokens + completion_tokens,
            "prompt_tokens_details": {"cached_tokens": cached_tokens},
        }


class CompletionResponseBuilder(_ChoicesBuilder):
    """Builds the responses of /v1/completions."""

    id_prefix = "cmpl-"
    whole_object = "text_completion"
    chunk_object = "text_completion"
    null_keys_of_choice = ("token_ids", "prompt_logprobs", "prompt_token_ids")

    def __init__(self, options: GenerationOptions, model_name: str, generations: Sequence[Generation]) -> None:
        super().__init__(options, model_name, generations)
        # A long prompt takes a while to detokenize. Do it here, since with `echo` this runs on a thread.
        self._echoes = {each.id: each.echo for each in generations if self._params.echo}

    def _entry_fields(self, generation: Generation, choice: Choice, delta: ChoiceDelta) -> Json:
        echo, echo_offsets = self._echoes.get(generation.id, ("", ()))
        echoes = delta.first and self._params.echo
        written: Json = {"text": echo + delta.text if echoes else delta.text}
        if delta.first:
            written |= self._prompt_fields(generation)
        if self._params.logprobs is None:
            return written

        def token_ids() -> Iterable[int]:
            return itertools.chain(generation.prompt_token_ids if echoes else (), delta.token_ids)

        def scores() -> Iterable[TokenScore | None]:
            return itertools.chain([None], generation.prompt_scores or (), delta.scores) if echoes else delta.scores

        offsets = (len(echo) + offset for offset in delta.offsets)
        written["logprobs"] = {
            "tokens": map(self._token, token_ids()),
            "token_logprobs": (score and max(score.logprob, _LOWEST_LOGPROB) for score in scores()),
            "top_logprobs": map(self._top, token_ids(), scores()),
            "text_offset": itertools.chain(echo_offsets if echoes else (), offsets),
        }
        return written

    def _top(self, token_id: int, score: TokenScore | None) -> dict[str, float] | None:
        """Returns the likeliest tokens at a position, and the token that stands there, likely or not."""
        if score is None:
            return None
        likeliest = list(zip(score.top_token_ids, score.top_logprobs, strict=True))[: self._params.num_logprobs]
        top: dict[str, float] = {}
        for token, logprob in (*likeliest, (token_id, score.logprob)):
            top.setdefault(self._token(token), max(logprob, _LOWEST_LOGPROB))
        return top


class ChatResponseBuilder(_ChoicesBuilder):
    """Builds the responses of /v1/chat/completions, with each reply split into reasoning, content and tool calls."""

    id_prefix = "chatcmpl-"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"
    null_keys = (*_ChoicesBuilder.null_keys, "prompt_logprobs", "prompt_token_ids")

    def __init__(self, options: ChatOptions, model_name: str, generations: Sequence[Generation], echo: str) -> None:
        """`echo` goes before each choice's content."""
        super().__init__(options, model_name, generations)
        reply = generations[0].input.reply
        assert reply is not None
        self._reply = reply
        self._echo = echo
        self._shows_reasoning = options.include_reasoning
        self._parsers = [ReplyParser(reply) for _ in generations[0].choices]
        self._num_calls = [0] * len(self._parsers)  # that have been sent
        self._begun = False

    def _first_chunk_fields(self) -> Json:
        if self._begun:
            return {}
        self._begun = True
        return self._prompt_fields(self.generations[0])

    def _entry_fields(self, generation: Generation, choice: Choice, delta: ChoiceDelta) -> Json:
        parser = self._parsers[choice.index]
        pieces = parser.feed(delta.text, is_last=choice.finish_reason is not None)
        content = "".join(piece.text for piece in pieces if piece.kind == "content")
        reasoning = "".join(piece.text for piece in pieces if piece.kind == "reasoning")
        calls = self._calls(choice.index, pieces)
        message: Json = {"role": "assistant"} if delta.first else {}
        message["content"] = (self._echo + content if delta.first else content) or (None if calls else "")
        if not self.is_streamed:
            message |= dict.fromkeys(("refusal", "annotations", "audio", "function_call", "reasoning"))
        if reasoning and self._shows_reasoning:  # vLLM's name, and DeepSeek's
            message["reasoning"] = message["reasoning_content"] = reasoning
        if calls:
            message["tool_calls"] = calls
        written: Json = {"delta" if self.is_streamed else "message": message}
        if choice.finish_reason == "stop" and parser.made_whole_calls:
            written["finish_reason"] = "tool_calls"
        if self._params.logprobs is not None:
            written["logprobs"] = {
                "content": map(self._logprob_with_top, delta.token_ids, delta.scores),
                "refusal": None,
            }
        return written

    def _calls(self, choice_index: int, pieces: Sequence[ReplyPiece]) -> list[Json]:
        """Returns an entry of `tool_calls` for each call that begins or goes on."""
        calls: list[Json] = []
        for kind, text in pieces:
            if kind == "call":
                self._num_calls[choice_index] += 1
            place = {"index": self._num_calls[choice_index] - 1} if self.is_streamed else {}
            if kind == "call":
                function = {"name": text, "arguments": ""}
                calls.append(
                    {"id": new_call_id(self._reply, "call_"), "type": "function", "function": function} | place
                )
            elif kind == "arguments" and calls:
                calls[-1]["function"]["arguments"] += text
            elif kind == "arguments":
                calls.append({"function": {"arguments": text}} | place)
        return calls

    def _logprob_with_top(self, token_id: int, score: TokenScore) -> Json:
        likeliest = list(map(self._logprob, score.top_token_ids, score.top_logprobs))
        if self._params.logprob_token_ids and token_id not in score.top_token_ids:  # as in vLLM
            likeliest.insert(0, self._logprob(token_id, score.logprob))
        return self._logprob(token_id, score.logprob) | {"top_logprobs": likeliest}

    def _logprob(self, token_id: int, logprob: float) -> Json:
        raw = list(self._tokenizer.token_bytes(token_id))
        return {"token": self._token(token_id), "logprob": max(logprob, _LOWEST_LOGPROB), "bytes": raw}
