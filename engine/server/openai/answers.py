"""The shapes of OpenAI's responses, stream chunks and errors. An unstreamed answer is one large delta."""

import itertools
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence

from tune.engine.frontend.chat.reply_parser import CallPiece, ReplyParser
from tune.engine.frontend.outputs.choice import Choice, Delta
from tune.engine.frontend.outputs.generation import Generation
from tune.engine.protocol import Json, TokenScore
from tune.engine.server.openai.bodies import Body

_LOWEST_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks


def error_json(status: int, message: str, param: str | None = None, code: str | None = None) -> Json:
    kind = "server_error" if status >= 500 else "invalid_request_error"
    return {"error": {"message": message, "type": kind, "param": param, "code": code}}


class Answer(ABC):
    """Writes the generations of one request, as a whole or in chunks. What may be long is left as an iterator."""

    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, body: Body, model_name: str, generations: Sequence[Generation]) -> None:
        self.generations, self.streamed = generations, body.options.stream
        self._params, self._options = body.params, body.options
        self._tokenizer = generations[0].tokenizer
        self._first_index = {generation.id: i * body.params.n for i, generation in enumerate(generations)}
        self._prompt_tokens = sum(len(generation.prompt_token_ids) for generation in generations)
        # Of the chunks so far:
        self._streamed_tokens = 0
        self._cached_tokens = 0
        self._cached_by_id: dict[str, int] = {}
        self._head = {
            "id": self.id_prefix + generations[0].id,
            "object": self.chunk_object if self.streamed else self.whole_object,
            "created": int(time.time()),
            "model": model_name,
        }

    def whole(self) -> Json:
        choices = (entry for generation in self.generations for entry in self._entries(generation))
        return self._head | {"choices": choices, "usage": self._final_usage()} | self._once()

    def chunks(self, generation: Generation) -> Iterator[Json]:
        wanted = self._options.stream_options
        self._cached_tokens += generation.num_cached_tokens - self._cached_by_id.get(generation.id, 0)
        self._cached_by_id[generation.id] = generation.num_cached_tokens
        for entry in self._entries(generation):
            chunk = self._head | {"choices": [entry]}
            if wanted.include_usage:
                so_far = self._usage(self._streamed_tokens, self._cached_tokens)
                chunk["usage"] = so_far if wanted.continuous_usage_stats else None
            yield chunk | self._once()

    def last_chunks(self) -> list[Json]:
        wanted = self._options.stream_options.include_usage
        return [self._head | {"choices": [], "usage": self._final_usage()}] if wanted else []

    @abstractmethod
    def _write(self, generation: Generation, choice: Choice, delta: Delta) -> Json: ...

    def _once(self) -> Json:
        """Returns the top-level fields that only the first chunk has."""
        return {}

    def _entries(self, generation: Generation) -> Iterator[Json]:
        """Takes what each choice has added."""
        for choice in generation.choices:
            if not (delta := choice.take_delta()):
                continue
            self._streamed_tokens += len(delta.token_ids)
            entry = {
                "index": self._first_index[generation.id] + choice.index,
                "logprobs": None,
                "finish_reason": choice.finish_reason,
                **self._write(generation, choice, delta),
            }
            if choice.finish_reason:
                entry["stop_reason"] = choice.stop_reason
            if self._params.return_token_ids:
                entry["token_ids"] = list(delta.token_ids)
            yield entry

    def _about_prompt(self, generation: Generation) -> Json:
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


class CompletionAnswer(Answer):
    id_prefix, whole_object, chunk_object = "cmpl-", "text_completion", "text_completion"

    def __init__(self, body: Body, model_name: str, generations: Sequence[Generation]) -> None:
        super().__init__(body, model_name, generations)
        # Now, since a long prompt takes a while, and this does not run on the event loop.
        self._echoes = {each.id: each.echo for each in generations if body.params.echo}

    def _write(self, generation: Generation, choice: Choice, delta: Delta) -> Json:
        echo, echo_offsets = self._echoes.get(generation.id, ("", ()))
        echoes = delta.first and self._params.echo
        written: Json = {"text": echo + delta.text if echoes else delta.text}
        if delta.first:
            written |= self._about_prompt(generation)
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
        """Holds the token itself too, likely or not."""
        if score is None:
            return None
        likeliest = list(zip(score.top_token_ids, score.top_logprobs, strict=True))[: self._params.num_logprobs]
        top: dict[str, float] = {}
        for token, logprob in (*likeliest, (token_id, score.logprob)):
            top.setdefault(self._token(token), max(logprob, _LOWEST_LOGPROB))
        return top


class ChatAnswer(Answer):
    id_prefix, whole_object, chunk_object = "chatcmpl-", "chat.completion", "chat.completion.chunk"

    def __init__(self, body: Body, model_name: str, generations: Sequence[Generation]) -> None:
        super().__init__(body, model_name, generations)
        reply = generations[0].task.reply
        assert reply is not None
        self._parsers = [ReplyParser(reply) for _ in generations[0].choices]
        self._begun = False

    def _once(self) -> Json:
        begun, self._begun = self._begun, True
        return {} if begun else self._about_prompt(self.generations[0])

    def _write(self, generation: Generation, choice: Choice, delta: Delta) -> Json:
        parser = self._parsers[choice.index]
        piece = parser.feed(delta.text, last=choice.finish_reason is not None)
        message: Json = {"role": "assistant"} if delta.first else {}
        message["content"] = piece.content or (None if piece.calls else "")
        if piece.reasoning:  # vLLM's name, and DeepSeek's
            message["reasoning"] = message["reasoning_content"] = piece.reasoning
        if piece.calls:
            message["tool_calls"] = list(map(self._call, piece.calls))
        written: Json = {"delta" if self.streamed else "message": message}
        if choice.finish_reason == "stop" and parser.made_whole_calls:
            written["finish_reason"] = "tool_calls"
        if self._params.logprobs is not None:
            written["logprobs"] = {"content": map(self._scored, delta.token_ids, delta.scores), "refusal": None}
        return written

    def _call(self, piece: CallPiece) -> Json:
        call: Json = {"function": {"arguments": piece.arguments}}
        if piece.name is not None:
            call |= {"id": f"call_{secrets.token_hex(12)}", "type": "function"}
            call["function"]["name"] = piece.name
        return call | {"index": piece.index} if self.streamed else call

    def _scored(self, token_id: int, score: TokenScore) -> Json:
        likeliest = list(map(self._logprob, score.top_token_ids, score.top_logprobs))
        return self._logprob(token_id, score.logprob) | {"top_logprobs": likeliest}

    def _logprob(self, token_id: int, logprob: float) -> Json:
        raw = list(self._tokenizer.token_bytes(token_id))
        return {"token": self._token(token_id), "logprob": max(logprob, _LOWEST_LOGPROB), "bytes": raw}
