"""Groups texts into requests to embed, classify or rerank."""

import json
from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from tune.tuner.recipe.schema import Workload
from tune.tuner.workload.sample import Sample


def as_text(row: Sample) -> Sample:
    """Returns a file's row without what only a request for an answer has. A chat becomes the text of its messages."""
    content = row.content
    if isinstance(content, list):
        parts = (message.get("content") or "" for message in content)
        content = "\n".join(part if isinstance(part, str) else json.dumps(part) for part in parts)
    return Sample(input_len=0, output_len=0, content=content, texts=row.texts, query=row.query)


def query_len(workload: Workload) -> int:
    """Returns the length of a random query, or 0 if the task has none."""
    return max(1, round(workload.query_len * workload.length_scale)) if workload.task == "rerank" else 0


def in_requests(rows: Iterator[Sample], workload: Workload) -> Iterator[Sample]:
    """Yields requests from endless rows, of which each is a single text or a whole request.

    Single texts to rerank take one of their own number as the query, unless they are random.
    """
    is_ranked = workload.task == "rerank"
    waiting: list[Sample] = []
    for row in rows:
        if row.texts:
            yield _request(row, row.texts, row.query)
            continue
        if is_ranked and not waiting and row.content is None:
            waiting.append(Sample(input_len=query_len(workload), output_len=0))
        waiting.append(row)
        query, texts = (waiting[0], waiting[1:]) if is_ranked else (None, waiting)
        if len(texts) == workload.texts_per_request:
            yield _request(replace(row, repeat=waiting[0].repeat), texts, query)
            waiting = []


def summary(rows: Sequence[Sample], workload: Workload) -> str:
    """Says how a file's rows make requests."""
    requests = [row for row in rows if row.texts]
    parts = []
    if requests:
        num_texts = sum(len(row.texts) for row in requests)
        parts.append(f"{len(requests):,} requests with {num_texts:,} texts")
    if num_single := len(rows) - len(requests):
        after = " after one as the query" if workload.task == "rerank" else ""
        parts.append(f"{num_single:,} texts, sent {workload.texts_per_request} to a request{after}")
    return " and ".join(parts)


def _request(row: Sample, texts: Sequence[Sample], query: Sample | None) -> Sample:
    """The model reads the query once with each text."""
    input_len = sum(text.input_len for text in texts) + len(texts) * (query.input_len if query else 0)
    return Sample(
        input_len=input_len, output_len=0, texts=tuple(texts), query=query, repeat=row.repeat, fields=row.fields
    )
