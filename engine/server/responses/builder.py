"""Builds the response object of the Responses API, and the typed events of its stream."""

import asyncio
import contextlib
import itertools
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from pydantic_core import from_json

from tune.engine.errors import EngineError
from tune.engine.frontend.outputs.generation import Generation
from tune.engine.protocol import Json
from tune.engine.runtime.response_store import ResponseStoreClient
from tune.engine.server.dialect.blocks import Block, BlockBuilder
from tune.engine.server.dialect.failure import HttpFailure
from tune.engine.server.dialect.packed_reasoning import pack_reasoning
from tune.engine.server.responses import stored
from tune.engine.server.responses.items import ENCODED_REASONING, Transcript
from tune.engine.server.responses.tools import CUSTOM_ARGUMENT, ToolName

_ID_PREFIXES = {"reasoning": "rs", "content": "msg", "call": "fc"}
_TEXT_EVENTS = {"reasoning": "response.reasoning_text", "content": "response.output_text"}


@dataclass(frozen=True, kw_only=True)
class ResponseSettings:
    """What a request says about the shape of its response."""

    repeated: Json  # fields that the response repeats
    tool_names: Mapping[str, ToolName]
    is_streamed: bool
    encodes_reasoning: bool
    field_names: Mapping[str, str]


class ResponseObjectBuilder(BlockBuilder):
    """Builds the response of /v1/responses. Given a `store`, it saves the response there with its `transcript`."""

    call_id_prefix = "call_"

    def __init__(
        self,
        generation: Generation,
        settings: ResponseSettings,
        transcript: Transcript,
        store: ResponseStoreClient | None,
    ) -> None:
        super().__init__(generation, settings.is_streamed)
        self.field_names = settings.field_names
        self._settings = settings
        self._transcript = transcript
        self._store = store
        self._id = stored.new_response_id()
        self._created_at = int(time.time())
        self._sequence_numbers = itertools.count()
        self._finished: Json = {}

    async def before_last_write(self) -> None:
        """Saves the response. If that fails, the client still gets it, with `store: false`."""
        self._read_the_rest()
        self._finished = self._finished_response()
        if self._store:
            self._finished["store"] = await asyncio.to_thread(self._save, self._store)

    def whole(self) -> Json:
        return self._finished

    def last_events(self) -> list[Json]:
        return [self._event(f"response.{self._finished['status']}", response=self._finished)]

    def failure_events(self, failure: HttpFailure) -> list[Json]:
        """Some clients look for the one event, and some for the other."""
        code = "server_error" if failure.status >= 500 else "invalid_prompt"
        error = {"code": code, "message": failure.message}
        failed = self._response("failed") | {"error": error, "store": False}
        return [
            self._event("response.failed", response=failed),
            self._event("error", **error, param=failure.field, error=error),
        ]

    def _save(self, store: ResponseStoreClient) -> bool:
        transcript = self._transcript
        transcript.add("output", self._finished["output"])
        with contextlib.suppress(EngineError):
            return stored.save(store, self._finished, stored.History(transcript.messages, transcript.toolbox.joined))
        return False

    def _start_events(self) -> Iterator[Json]:
        for kind in ("response.created", "response.in_progress"):
            yield self._event(kind, response=self._response("in_progress"))

    def _open_events(self, block: Block) -> Iterator[Json]:
        yield self._event("response.output_item.added", output_index=block.index, item=self._empty_item(block))
        if block.kind != "call":
            yield self._item_event("response.content_part.added", block, content_index=0, part=_part(block))

    def _delta_events(self, block: Block, text: str) -> Iterator[Json]:
        if block.kind != "call":
            yield self._text_event("delta", block, delta=text)
        elif not self._tool(block).is_custom:  # whose input is known only once its JSON is
            yield self._item_event("response.function_call_arguments.delta", block, delta=text)

    def _close_events(self, block: Block) -> Iterator[Json]:
        item = self._item(block)
        if block.kind != "call":
            yield self._text_event("done", block, text=block.text)
            yield self._item_event("response.content_part.done", block, content_index=0, part=_part(block))
        elif self._tool(block).is_custom:
            yield self._item_event("response.custom_tool_call_input.delta", block, delta=item["input"])
            yield self._item_event("response.custom_tool_call_input.done", block, input=item["input"])
        else:
            done = {"name": item["name"], "arguments": item["arguments"]}
            yield self._item_event("response.function_call_arguments.done", block, **done)
        yield self._event("response.output_item.done", output_index=block.index, item=item)

    def _event(self, kind: str, /, **fields: object) -> Json:
        return {"type": kind, "sequence_number": next(self._sequence_numbers), **fields}

    def _item_event(self, kind: str, block: Block, **fields: object) -> Json:
        return self._event(kind, item_id=self._item_id(block), output_index=block.index, **fields)

    def _text_event(self, stage: str, block: Block, **fields: object) -> Json:
        if block.kind == "content":
            fields["logprobs"] = []
        return self._item_event(f"{_TEXT_EVENTS[block.kind]}.{stage}", block, content_index=0, **fields)

    def _item_id(self, block: Block) -> str:
        return stored.item_id(self._id, _ID_PREFIXES[block.kind], block.index)

    def _tool(self, block: Block) -> ToolName:
        return self._settings.tool_names[block.name]

    def _empty_item(self, block: Block) -> Json:
        item: Json = {"id": self._item_id(block), "status": "in_progress"}
        if block.kind == "content":
            return item | {"type": "message", "role": "assistant", "content": []}
        if block.kind == "reasoning":
            return item | {"type": "reasoning", "summary": [], "content": []}
        tool = self._tool(block)
        item |= {"call_id": block.call_id, "name": tool.name}
        if tool.namespace:
            item["namespace"] = tool.namespace
        if tool.is_custom:
            return item | {"type": "custom_tool_call", "input": ""}
        return item | {"type": "function_call", "arguments": ""}

    def _item(self, block: Block) -> Json:
        item = self._empty_item(block) | {"status": "incomplete" if block.is_cut_short else "completed"}
        if block.kind == "call":
            return item | ({"input": _custom_input(block.text)} if "input" in item else {"arguments": block.text})
        if block.kind == "reasoning" and self._settings.encodes_reasoning:
            item["encrypted_content"] = pack_reasoning(ENCODED_REASONING, block.text)
        return item | {"content": [_part(block)]}

    def _response(self, status: str) -> Json:
        return self._settings.repeated | {
            "id": self._id,
            "object": "response",
            "created_at": self._created_at,
            "status": status,
            "background": False,
            "store": self._store is not None,
            "error": None,
            "incomplete_details": None,
            "output": [],
            "usage": None,
        }

    def _finished_response(self) -> Json:
        input_tokens = len(self._generation.prompt_token_ids)
        output_tokens = len(self._choice.token_ids)
        usage = {
            "input_tokens": input_tokens,
            "input_tokens_details": {"cached_tokens": self._generation.num_cached_tokens, "cache_write_tokens": 0},
            "output_tokens": output_tokens,
            "output_tokens_details": {"reasoning_tokens": self._num_reasoning_tokens},
            "total_tokens": input_tokens + output_tokens,
        }
        result = {"output": list(map(self._item, self._blocks)), "usage": usage}
        if self._choice.finish_reason == "length":
            return self._response("incomplete") | result | {"incomplete_details": {"reason": "max_output_tokens"}}
        return self._response("completed") | result | {"completed_at": int(time.time())}


def _part(block: Block) -> Json:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": block.text}
    return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": []}


def _custom_input(arguments: str) -> str:
    """Returns the text for a custom tool. Arguments of another shape are passed on as they are."""
    with contextlib.suppress(ValueError, TypeError, KeyError):
        if isinstance(text := from_json(arguments, allow_partial="trailing-strings")[CUSTOM_ARGUMENT], str):
            return text
    return arguments
