"""Makes conversations of a file's rows: joins the rows that share an id, and splits a whole chat into its turns."""

import itertools
import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from msgspec.structs import replace

from tune.tuner.workload.prompts import as_messages
from tune.tuner.workload.sample import Sample


def into_conversations(rows: Sequence[Sample]) -> list[Sample]:
    """Returns the first turn of each conversation, with its later ones, in the order in which they begin."""
    by_id: dict[object, list[Sample]] = {}
    for index, row in enumerate(rows):
        by_id.setdefault(index if row.conversation_id is None else row.conversation_id, []).append(row)
    conversations = []
    for requests in by_id.values():
        if len(requests) == 1:
            requests = list(_requests_behind(requests[0]))
        first = requests[0]
        later_turns = tuple(itertools.starmap(_as_later_turn, itertools.pairwise(requests)))
        if isinstance(first.content, str) and any(isinstance(turn.content, list) for turn in later_turns):
            first = replace(first, content=as_messages(first.content))
        conversations.append(replace(first, later_turns=later_turns))
    return conversations


def first_requests(conversations: Iterable[Sample], count: int) -> list[Sample]:
    """Returns the leading conversations that make `count` requests together. The last one may be cut short."""
    chosen = []
    for first in conversations:
        chosen.append(replace(first, later_turns=first.later_turns[: count - 1]) if first.later_turns else first)
        count -= len(first.turns)
        if count <= 0:
            break
    return chosen


def thinking_at_most(conversation: Sample, think_s: float) -> Sample:
    """Returns the conversation with shorter pauses between its turns."""
    later_turns = tuple(replace(turn, think_s=min(turn.think_s, think_s)) for turn in conversation.later_turns)
    return replace(conversation, later_turns=later_turns)


def _requests_behind(row: Sample) -> Iterator[Sample]:
    """Yields the request before each answer in a row's messages, and the row's own if they end with a question."""
    messages = row.content
    if not isinstance(messages, list):
        yield row
        return
    is_asked = False  # since the last answer
    has_answers = False
    for index, message in enumerate(messages):
        if is_asked and _is_answer(message):
            answer = message.get("content") or message.get("tool_calls") or ""
            text = answer if isinstance(answer, str) else json.dumps(answer)
            yield replace(row, content=messages[:index], answer=text, output_len=0)
            is_asked = False
            has_answers = True
        elif message["role"] in ("user", "tool"):
            is_asked = True
    if is_asked or not has_answers:
        yield row


def _as_later_turn(previous: Sample, request: Sample) -> Sample:
    """Keeps only what a request adds after the previous answer, whose place the server's own answer will take.

    A request that is not the previous one with an answer and more is sent as it stands. So is one that follows a tool
    call, since its results name that call.
    """
    before, content = previous.content, request.content
    if before is None or content is None:  # a trace, whose lengths include the history
        return request
    if isinstance(before, str) and isinstance(content, str) and content.startswith(before):
        return replace(request, has_own_history=True)
    before, content = as_messages(before), as_messages(content)
    if not any(map(_is_answer, content)):  # a log that keeps only each turn's new message
        return replace(request, content=[each for each in content if each["role"] != "system"] or content)
    answer, *added = content[len(before) :] or [{}]
    if content[: len(before)] == before and _is_answer(answer) and added and not answer.get("tool_calls"):
        return replace(request, content=added)
    return replace(request, has_own_history=True)


def _is_answer(message: dict[str, Any]) -> bool:
    return message.get("role") == "assistant"
