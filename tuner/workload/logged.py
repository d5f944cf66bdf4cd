"""The fields of a logged request other than its prompt: which are sent again, and which are not."""

import contextlib
import json
import re
from typing import Any

from tune.engine.frontend.params.sampling_params import SamplingParams
from tune.tuner.workload.rows import FileRow, column_key

_NUMBERS = (
    *("temperature", "top_p", "top_k", "min_p", "seed", "truncate_prompt_tokens"),
    *("frequency_penalty", "presence_penalty", "repetition_penalty"),
)
# These are sent again as they stand, and `model` only if the server lists it.
_REPLAYED = (
    *("model", "tools", "tool_choice", "parallel_tool_calls", "response_format", "structured_outputs"),
    *("guided_json", "guided_regex", "guided_choice", "guided_grammar"),
    *("chat_template_kwargs", "reasoning_effort", "add_generation_prompt", "continue_final_message"),
    *("logprobs", "top_logprobs", "logit_bias", "bad_words", "allowed_token_ids", *_NUMBERS),
)
# These are not sent again, since a run measures one answer of a known length to each request. Beside each stand its
# neutral values, which are not worth reporting as left out.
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
# What is sent again of a request to embed, rerank or classify.
_REPLAYED_WITH_TEXTS = ("model", "dimensions", "encoding_format", "top_n", "return_documents")
ENVELOPES = ("request", "body")  # under which gateways, and OpenAI's batch files, keep a request
_FAILED_STATUS = re.compile(r"[45][0-9][0-9](\.0+)?|error|fail(ed|ure)?", re.IGNORECASE)


def request_in(row: FileRow) -> FileRow:
    """Returns the request in a row of a log: the object in its envelope, or else the row itself."""
    for inner in map(row.nested.get, ENVELOPES):
        if isinstance(inner, dict) and not row.keys() & {"prompt", "messages"}:
            return FileRow.of_json(inner)
    return row


def has_failed(row: FileRow) -> bool:
    """Says whether a log records an error for this request."""
    statuses = (str(row.get(key)) for key in ("status", "statuscode", "responsestatuscode"))
    has_error = bool(row.nested.get("error"))
    return has_error or any(map(_FAILED_STATUS.fullmatch, statuses))


def replayed_fields(request: FileRow) -> dict[str, Any]:
    """Returns the fields to send again.

    Raises ValueError for a faulty number. The server would refuse it, and that would count against the server.
    """
    fields = {name: value for name in _REPLAYED if (value := _field(request, name)) is not None}
    if numbers := {name: fields[name] for name in _NUMBERS if name in fields}:
        checked = SamplingParams(**numbers)
        fields |= {name: getattr(checked, name) for name in numbers}
    return fields


def replayed_fields_of_texts(request: FileRow) -> dict[str, Any]:
    return {name: value for name in _REPLAYED_WITH_TEXTS if (value := _field(request, name)) is not None}


def fields_left_out(request: FileRow) -> list[str]:
    """Returns the names of the fields that the request sets and that are not sent again."""
    return [name for name, neutral in _NOT_REPLAYED.items() if _field(request, name) not in (None, *neutral)]


def _field(request: FileRow, name: str) -> Any:
    """Returns a field's value, or None. In a CSV file, a cell holds JSON or plain text."""
    if request.nested:
        return request.nested.get(column_key(name))
    cell = request.get(column_key(name))
    if cell and name != "model":  # a model's name stays text, even if it looks like a number
        with contextlib.suppress(ValueError):
            return json.loads(cell)
    return cell or None
