"""The shapes of OpenAI's responses, stream chunks and errors."""

import time
from abc import ABC, abstractmethod
from typing import Any

from tune.engine.frontend.generation import CompletionOutput, Generation
from tune.engine.server.bodies import Body

Json = dict[str, Any]


def error_json(status: int, message: str, param: str | None = None, code: str | None = None) -> Json:
    kind = "server_error" if status >= 500 else "invalid_request_error"
    return {"error": {"message": message, "type": kind, "param": param, "code": code}}


class Answer(ABC):
    """Writes one generation as a whole or in chunks."""

    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, body: Body, model_name: str, generation: Generation) -> None:
        self.generation = generation
        self.streamed = bool(body.stream)
        self._wants_usage = bool(body.stream_options and body.stream_options.include_usage)
        self._wants_token_ids = bool(body.return_token_ids)
        self._head = {
            "id": self.id_prefix + generation.request.request_id,
            "created": int(time.time()),
            "model": model_name,
        }
        self._first = True

    def whole(self) -> Json:
        choice = self._choice(self.generation.output("").outputs[0])
        return {**self._head, "object": self.whole_object, "choices": [choice], "usage": self._usage()}

    def chunks(self, delta: CompletionOutput) -> list[Json]:
        head = {**self._head, "object": self.chunk_object}
        chunks: list[Json] = [{**head, "choices": [self._choice(delta)]}]
        self._first = False
        if delta.finish_reason and self._wants_usage:
            chunks.append({**head, "choices": [], "usage": self._usage()})
        return chunks

    @abstractmethod
    def _content(self, text: str) -> Json: ...

    def _choice(self, output: CompletionOutput) -> Json:
        choice = {"index": output.index, **self._content(output.text), "logprobs": None}
        choice["finish_reason"] = output.finish_reason
        if output.finish_reason:
            choice["stop_reason"] = output.stop_reason
        if self._wants_token_ids:
            choice["token_ids"] = output.token_ids
        return choice

    def _usage(self) -> Json:
        prompt, completion = len(self.generation.request.prompt_token_ids), len(self.generation.token_ids)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": self.generation.num_cached_tokens},
        }


class CompletionAnswer(Answer):
    id_prefix, whole_object, chunk_object = "cmpl-", "text_completion", "text_completion"

    def _content(self, text: str) -> Json:
        return {"text": text}


class ChatAnswer(Answer):
    id_prefix, whole_object, chunk_object = "chatcmpl-", "chat.completion", "chat.completion.chunk"

    def _content(self, text: str) -> Json:
        message = {"role": "assistant", "content": text} if self._first else {"content": text}
        return {"delta" if self.streamed else "message": message}
