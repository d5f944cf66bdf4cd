"""Builds Anthropic's message, and the events of its stream."""

import hashlib
from collections.abc import Iterator, Mapping

from pydantic_core import from_json

from tune.engine.frontend.outputs.generation import Generation
from tune.engine.protocol import Json
from tune.engine.server.anthropic.errors import error_json
from tune.engine.server.anthropic.messages import HIDDEN_THINKING
from tune.engine.server.dialect.blocks import Block, BlockBuilder
from tune.engine.server.dialect.failure import HttpFailure
from tune.engine.server.dialect.packed_reasoning import pack_reasoning


class MessageBuilder(BlockBuilder):
    """Builds the response of /v1/messages."""

    call_id_prefix = "toolu_"

    def __init__(
        self,
        generation: Generation,
        *,
        model_name: str,
        is_streamed: bool,
        hides_thinking: bool,
        field_names: Mapping[str, str],
    ) -> None:
        super().__init__(generation, is_streamed)
        self.field_names = field_names
        self._hides_thinking = hides_thinking
        self._common_fields = {
            "id": f"msg_{generation.id}",
            "type": "message",
            "role": "assistant",
            "model": model_name,
        }

    def whole(self) -> Json:
        self._read_the_rest()
        content = list(map(self._whole_block, self._blocks))
        return self._common_fields | {"content": content, **self._stop(), "usage": self._usage()}

    def last_events(self) -> list[Json]:
        return [{"type": "message_delta", "delta": self._stop(), "usage": self._usage()}, {"type": "message_stop"}]

    def failure_events(self, failure: HttpFailure) -> list[Json]:
        return [error_json(failure)]

    def _start_events(self) -> Iterator[Json]:
        usage = self._usage() | {"output_tokens": 0}
        unfinished: Json = {"content": [], "stop_reason": None, "stop_sequence": None, "usage": usage}
        yield {"type": "message_start", "message": self._common_fields | unfinished}

    def _open_events(self, block: Block) -> Iterator[Json]:
        empty = self._whole_block(block) | ({"signature": ""} if block.kind == "reasoning" else {})
        yield {"type": "content_block_start", "index": block.index, "content_block": empty}

    def _delta_events(self, block: Block, text: str) -> Iterator[Json]:
        if block.kind == "content":
            yield _delta(block, type="text_delta", text=text)
        elif block.kind == "call":
            yield _delta(block, type="input_json_delta", partial_json=text)
        elif not self._hides_thinking:
            yield _delta(block, type="thinking_delta", thinking=text)

    def _close_events(self, block: Block) -> Iterator[Json]:
        if block.kind == "reasoning":
            yield _delta(block, type="signature_delta", signature=self._signature(block))
        yield {"type": "content_block_stop", "index": block.index}

    def _whole_block(self, block: Block) -> Json:
        if block.kind == "content":
            return {"type": "text", "text": block.text}
        if block.kind == "call":
            return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": _input_of(block.text)}
        thinking = "" if self._hides_thinking else block.text
        return {"type": "thinking", "thinking": thinking, "signature": self._signature(block)}

    def _signature(self, block: Block) -> str:
        """It is never checked, but clients send back only thinking that has one."""
        if self._hides_thinking:
            return pack_reasoning(HIDDEN_THINKING, block.text)
        return hashlib.sha256(block.text.encode()).hexdigest()[:32]

    def _stop(self) -> Json:
        choice = self._choice
        sequence = choice.stop_reason if isinstance(choice.stop_reason, str) else None
        if choice.finish_reason == "length":
            has_all_it_asked = len(choice.token_ids) == self._generation.input.params.max_tokens
            is_capped = self._generation.input.params.max_tokens is not None and not has_all_it_asked
            reason = "model_context_window_exceeded" if is_capped else "max_tokens"
        elif self._parser.made_whole_calls:
            reason, sequence = "tool_use", None
        else:
            reason = "end_turn" if sequence is None else "stop_sequence"
        return {"stop_reason": reason, "stop_sequence": sequence}

    def _usage(self) -> Json:
        """Anthropic's `input_tokens` are only those that did not come from the cache."""
        cached = self._generation.num_cached_tokens
        return {
            "input_tokens": len(self._generation.prompt_token_ids) - cached,
            "cache_read_input_tokens": cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": len(self._choice.token_ids),
        }


def _delta(block: Block, **fields: str) -> Json:
    return {"type": "content_block_delta", "index": block.index, "delta": fields}


def _input_of(arguments: str) -> Json:
    """Returns a call's arguments as an object. Of a call that was cut short, that has those which were whole."""
    try:
        value = from_json(arguments, allow_inf_nan=False, allow_partial=True)
    except ValueError:
        return {}
    return value if isinstance(value, dict) else {}
