"""Groups texts into requests to embed, rerank or classify."""

import json
from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from tune.engine.errors import ConfigError
from tune.tuner.recipe.schema import Workload
from tune.tuner.workload.formats import WorkloadFile
from tune.tuner.workload.sample import Sample


def as_text(row: Sample) -> Sample:
    """Returns a file's row without what only a request for an answer has. A chat becomes the text of its messages."""
    content = row.content
    if isinstance(content, list):
        parts = (message.get("content") or "" for message in content)
        content = "\n".join(part if isinstance(part, str) else json.dumps(part) for part in parts)
    return replace(row, content=content, output_len=0, answer=None)


def query_len(workload: Workload) -> int:
    """Returns the length of a random query, or 0 if the task has none."""
    return workload.scaled(workload.query_len) if workload.task == "rerank" else 0


def in_requests(rows: Iterator[Sample], workload: Workload) -> Iterator[Sample]:
    """Yields requests from rows, of which each is a single text or a whole request. The last may have fewer texts.

    Real texts are reranked by the one before them, and random ones by a random query.
    """
    query = None
    texts: list[Sample] = []
    has_yielded = False
    for row in rows:
        if row.texts:
            has_yielded = True
            yield _request(row, row.texts, row.query)
            continue
        if workload.task == "rerank" and query is None:
            if row.content is not None:
                query = row
                continue
            query = Sample(input_len=query_len(workload), output_len=0)
        texts.append(row)
        if len(texts) == workload.texts_per_request:
            has_yielded = True
            yield _request(row, texts, query)
            query = None
            texts = []
    if texts:
        yield _request(texts[-1], texts, query)
    elif not has_yielded:
        raise ConfigError(f"{workload.dataset} has one text, and reranking takes a query and a document")


def summary(file: WorkloadFile, workload: Workload) -> str:
    """Says how a file's rows make requests."""
    requests = [row for row in file.samples if row.texts]
    parts = []
    if requests:
        num_texts = sum(len(row.texts) for row in requests)
        parts.append(f"{len(requests):,} requests with {num_texts:,} texts")
    if num_single := len(file.samples) - len(requests):
        after = " after a query" if workload.task == "rerank" else ""
        parts.append(f"{num_single:,} texts, sent {workload.texts_per_request} to a request{after}")
    if file.num_empty:
        parts.append(f"left out {file.num_empty:,} rows without a text to {workload.task}")
    return "; ".join(parts)


def _request(last_row: Sample, texts: Sequence[Sample], query: Sample | None) -> Sample:
    """The request has the time and the fields of its last row. A reranker reads the query once with each text."""
    return Sample(
        input_len=sum(text.input_len for text in texts) + (len(texts) * query.input_len if query else 0),
        output_len=0,
        texts=tuple(texts),
        query=query,
        time_s=last_row.time_s,
        repeat=last_row.repeat,
        fields=last_row.fields,
    )
