"""The shapes of OpenAI's responses, stream chunks and errors. An unstreamed answer is one large delta."""

import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence

from tune.engine.frontend.choice import Choice, Delta
from tune.engine.frontend.generation import Generation
from tune.engine.protocol import Json, TokenScore
from tune.engine.server.bodies import Body
from tune.engine.server.reply import CallPiece, ReplyParser

_LOWEST_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks


def error_json(status: int, message: str, param: str | None = None, code: str | None = None) -> Json:
    kind = "server_error" if status >= 500 else "invalid_request_error"
    return {"error": {"message": message, "type": kind, "param": param, "code": code}}


class Answer(ABC):
    """Writes the generations of one request, as a whole or in chunks."""

    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, body: Body, model_name: str, generations: Sequence[Generation]) -> None:
        self.generations, self.streamed = generations, body.options.stream
        self._params, self._options = body.params, body.options
        self._tokenizer = generations[0].tokenizer
        self._first_index = {generation.id: i * body.params.n for i, generation in enumerate(generations)}
        self._head = {
            "id": self.id_prefix + generations[0].id,
            "object": self.chunk_object if self.streamed else self.whole_object,
            "created": int(time.time()),
            "model": model_name,
        }

    @property
    def is_slow_to_write(self) -> bool:
        return self._params.echo or self._params.logprobs is not None or self._params.prompt_logprobs is not None

    def whole(self) -> Json:
        choices = [choice for generation in self.generations for choice in self._choices(generation)]
        return self._head | {"choices": choices, "usage": self._usage()} | self._once()

    def chunks(self, generation: Generation) -> list[Json]:
        wanted = self._options.stream_options
        usage = {"usage": self._usage() if wanted.continuous_usage_stats else None} if wanted.include_usage else {}
        return [{**self._head, "choices": [choice], **usage, **self._once()} for choice in self._choices(generation)]

    def last_chunks(self) -> list[Json]:
        wanted = self._options.stream_options.include_usage
        return [self._head | {"choices": [], "usage": self._usage()}] if wanted else []

    @abstractmethod
    def _write(self, generation: Generation, choice: Choice, delta: Delta) -> Json: ...

    def _once(self) -> Json:
        """Returns the top-level fields that only the first chunk has."""
        return {}

    def _choices(self, generation: Generation) -> list[Json]:
        written = []
        for choice in generation.choices:
            if delta := choice.take_delta():
                entry = {
                    "index": self._first_index[generation.id] + choice.index,
                    "logprobs": None,
                    "finish_reason": choice.finish_reason,
                    **self._write(generation, choice, delta),
                }
                if choice.finish_reason:
                    entry["stop_reason"] = choice.stop_reason
                if self._params.return_token_ids:
                    entry["token_ids"] = delta.token_ids
                written.append(entry)
        return written

    def _about_prompt(self, generation: Generation) -> Json:
        fields: Json = {"prompt_token_ids": generation.prompt_token_ids} if self._params.return_token_ids else {}
        if self._params.prompt_logprobs is not None:
            fields["prompt_logprobs"] = generation.prompt_logprobs()
        return fields

    def _token(self, token_id: int) -> str:
        as_id = self._options.return_tokens_as_token_ids
        return f"token_id:{token_id}" if as_id else self._tokenizer.token_text(token_id)

    def _usage(self) -> Json:
        prompt = sum(len(generation.prompt_token_ids) for generation in self.generations)
        completion = sum(len(choice.token_ids) for generation in self.generations for choice in generation.choices)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": sum(each.num_cached_tokens for each in self.generations)},
        }


class CompletionAnswer(Answer):
    id_prefix, whole_object, chunk_object = "cmpl-", "text_completion", "text_completion"

    def _write(self, generation: Generation, choice: Choice, delta: Delta) -> Json:
        echo, echo_offsets = generation.echo if self._params.echo else ("", [])
        text, token_ids, offsets = delta.text, delta.token_ids, [len(echo) + offset for offset in delta.offsets]
        scores: Sequence[TokenScore | None] = delta.scores
        if delta.first and self._params.echo:
            text, token_ids, offsets = echo + text, generation.prompt_token_ids + token_ids, echo_offsets + offsets
            scores = [None, *(generation.prompt_scores or ()), *scores]
        written = {"text": text} | (self._about_prompt(generation) if delta.first else {})
        if self._params.logprobs is not None:
            written["logprobs"] = {
                "tokens": list(map(self._token, token_ids)),
                "token_logprobs": [score and max(score.logprob, _LOWEST_LOGPROB) for score in scores],
                "top_logprobs": list(map(self._top, token_ids, scores)),
                "text_offset": offsets,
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
            written["logprobs"] = {"content": list(map(self._scored, delta.token_ids, delta.scores)), "refusal": None}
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
