"""What a logged request asks for beside its prompt."""

import contextlib
import json
import re
from typing import Any

from tune.engine.frontend.params.sampling_params import SamplingParams
from tune.tuner.workload.records import Record, column_key

_NUMBERS = (
    *("temperature", "top_p", "top_k", "min_p", "seed", "truncate_prompt_tokens"),
    *("frequency_penalty", "presence_penalty", "repetition_penalty"),
)
# They are sent again as they stand. The `model` is, if the server lists it.
_REPLAYED = (
    *("model", "tools", "tool_choice", "parallel_tool_calls", "response_format", "structured_outputs"),
    *("guided_json", "guided_regex", "guided_choice", "guided_grammar"),
    *("chat_template_kwargs", "reasoning_effort", "add_generation_prompt", "continue_final_message"),
    *("logprobs", "top_logprobs", "logit_bias", "bad_words", "allowed_token_ids", *_NUMBERS),
)
# A run measures one answer of a known length to each request. With the values that ask for nothing:
_NOT_REPLAYED: dict[str, tuple[object, ...]] = {
    "n": (1,),
    "best_of": (1,),
    "use_beam_search": (False,),
    "echo": (False,),
    "prompt_logprobs": (),
    "stop": ([],),
    "stop_token_ids": ([],),
    "priority": (0,),
}
ENVELOPES = ("request", "body")  # under which gateways, and OpenAI's batch files, keep a request
_FAILED_STATUS = re.compile(r"[45][0-9][0-9](\.0+)?|error|fail(ed|ure)?", re.IGNORECASE)


def request_in(record: Record) -> Record:
    for inner in map(record.nested.get, ENVELOPES):
        if isinstance(inner, dict) and not record.keys() & {"prompt", "messages"}:
            return Record.of_json(inner)
    return record


def has_failed(record: Record) -> bool:
    statuses = (str(record.get(key)) for key in ("status", "statuscode", "responsestatuscode"))
    has_error = bool(record.nested.get("error"))
    return has_error or any(map(_FAILED_STATUS.fullmatch, statuses))


def replayed_fields(request: Record) -> dict[str, Any]:
    """Raises ValueError for a faulty number. The server would refuse it, and that would count against the server."""
    fields = {name: value for name in _REPLAYED if (value := _field(request, name)) is not None}
    if numbers := {name: fields[name] for name in _NUMBERS if name in fields}:
        checked = SamplingParams(**numbers)
        fields |= {name: getattr(checked, name) for name in numbers}
    return fields


def fields_left_out(request: Record) -> list[str]:
    return [name for name, neutral in _NOT_REPLAYED.items() if _field(request, name) not in (None, *neutral)]


def _field(request: Record, name: str) -> Any:
    """In a CSV file, a cell holds JSON or plain text."""
    if request.nested:
        return request.nested.get(column_key(name))
    if (cell := request.get(column_key(name))) and name != "model":
        with contextlib.suppress(ValueError):
            return json.loads(cell)
    return cell or None
