"""Recognises a workload file by its columns, and turns its records into samples."""

import contextlib
import json
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from tune.engine.errors import ConfigError
from tune.tuner.recipe.schema import Columns, Workload
from tune.tuner.workload import logged
from tune.tuner.workload.cells import TimeColumn, token_count
from tune.tuner.workload.records import Record, column_key, read_records
from tune.tuner.workload.sample import Sample

_MOONCAKE_BLOCK_TOKENS = 512
_NO_VALUE = ("", "none", "null", "nan", "n/a", "-")  # as logs and their exports write it
_UNLIMITED = "-1"  # as a max_tokens, to llama.cpp
_TRACES = {
    "an Azure trace": Columns(time="TIMESTAMP", input_tokens="ContextTokens", output_tokens="GeneratedTokens"),
    "a BurstGPT trace": Columns(
        time="Timestamp", input_tokens="Request tokens", output_tokens="Response tokens", time_unit="s"
    ),
    "a Mooncake trace": Columns(
        time="timestamp", input_tokens="input_length", output_tokens="output_length", prefix="hash_ids", time_unit="ms"
    ),
}
_ADVICE = (
    "Expected ShareGPT, rows with `prompt` or `messages`, or an Azure, BurstGPT or Mooncake trace. For any other, name "
    "its columns: workload.columns='{time: NAME, input_tokens: NAME, output_tokens: NAME}'"
)


@dataclass
class Contents:
    description: str = ""
    samples: list[Sample] = field(default_factory=list)  # in order of time, if they have one
    num_empty: int = 0  # rows without a prompt or without an answer, such as failed requests and embeddings
    fields_left_out: Counter[str] = field(default_factory=Counter)  # with the number of requests that had each


class _Format(Protocol):
    description: str

    def fits(self, keys: Collection[str]) -> bool: ...

    def read(self, record: Record) -> Sample | None:
        """Returns None for an empty row, and raises ValueError for a broken one."""

    def finish(self, samples: list[Sample]) -> None: ...


@contextlib.contextmanager
def _in_column(name: str | None) -> Iterator[None]:
    try:
        yield
    except KeyError:
        raise ValueError(f"{name} is missing") from None
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from None


class _Trace:
    def __init__(self, description: str, columns: Columns, workload: Workload) -> None:
        columns = columns.model_copy(update=workload.columns.model_dump(exclude_none=True))
        self.description, self._columns, self._workload = description, columns, workload
        names = (columns.time, columns.input_tokens, columns.output_tokens, columns.prefix)
        self._key = {name: column_key(name) for name in names if name}
        self._times = TimeColumn(columns.time or "", columns.time_unit, columns.date_order)
        self._optional = None if workload.columns.prefix else columns.prefix

    def fits(self, keys: Collection[str]) -> bool:
        return all(key in keys or name == self._optional for name, key in self._key.items())

    def read(self, record: Record) -> Sample | None:
        columns, scale = self._columns, self._workload.length_scale
        counts = [self._count(record, name) for name in (columns.input_tokens, columns.output_tokens)]
        if 0 in counts:  # a request that failed, or an embedding
            return None
        if columns.time:
            with _in_column(columns.time):
                self._times.add(record[self._key[columns.time]])
        sample = Sample(max(1, round(counts[0] * scale)), max(1, round(counts[1] * scale)))
        with _in_column(columns.prefix):
            prefix = record.get(self._key[columns.prefix]) if columns.prefix else None
            prefix = json.loads(prefix) if isinstance(prefix, str) and prefix.startswith("[") else prefix
        if isinstance(prefix, list):
            sample.prefix_ids, sample.block_len = tuple(map(str, prefix)), _MOONCAKE_BLOCK_TOKENS * scale
        elif prefix not in (None, ""):
            sample.prefix_ids, sample.block_len = (str(prefix),), self._workload.prefix_len or sample.input_len
        return sample

    def finish(self, samples: list[Sample]) -> None:
        if self._columns.time:
            for sample, time_s in zip(samples, self._times.seconds(), strict=True):
                sample.time_s = time_s
            samples.sort(key=lambda sample: sample.time_s or 0)

    def _count(self, record: Record, name: str | None) -> int:
        with _in_column(name):
            value = record.get(self._key[name or ""])
            if value is None and not record.nested:
                raise ValueError("the row ends before this column")
            return _count_if_any(value) or 0


class _Prompts:
    description = "prompts"

    def __init__(self, workload: Workload) -> None:
        self._workload = workload

    def fits(self, keys: Collection[str]) -> bool:
        return any(envelope + key in keys for envelope in ("", *logged.ENVELOPES) for key in ("prompt", "messages"))

    def read(self, record: Record) -> Sample | None:
        if logged.has_failed(record):
            return None
        request = logged.request_in(record)
        content = request.get("messages") or request.get("prompt")
        if isinstance(content, list) and len(content) == 1 and isinstance(content[0], str):
            (content,) = content
        is_an_object = any(isinstance(request.nested.get(key), dict) for key in ("prompt", "messages"))
        if is_an_object or not (content is None or isinstance(content, str) or _is_chat(content)):
            raise ValueError("expected `prompt` as text, or `messages` with a role each")
        if not content or not (wanted := self._output_len(record, request)):
            return None
        fields = _checked(logged.replayed_fields(request))
        return Sample(0, max(1, round(wanted * self._workload.length_scale)), _checked(content), fields=fields or None)

    def _output_len(self, record: Record, request: Record) -> int:
        """What an answer came to says more than what it was allowed."""
        for row, name in (
            (record, "output_tokens"),
            (record, "usage.completion_tokens"),
            (record, "response.usage.completion_tokens"),
            (request, "max_completion_tokens"),
            (request, "max_tokens"),
        ):
            with _in_column(name):
                value = row.get(column_key(name))
                if str(value) != _UNLIMITED and (count := _count_if_any(value)) is not None:
                    return count
        return self._workload.output_len

    def finish(self, samples: list[Sample]) -> None:
        pass


class _ShareGpt(_Prompts):
    """The first question of each conversation, with an answer as long as the one it got."""

    description = "ShareGPT conversations"

    def fits(self, keys: Collection[str]) -> bool:
        return "conversations" in keys

    def read(self, record: Record) -> Sample | None:
        turns = record.get("conversations")
        if not isinstance(turns, list) or not all(isinstance(turn, dict) for turn in turns):
            raise ValueError("expected `conversations`, a list of turns with `from` and `value`")
        turns = [{column_key(name): value for name, value in turn.items()} for turn in turns]
        first = next(
            (i for i, turn in enumerate(turns) if str(turn.get("from")).lower() in ("human", "user")), len(turns)
        )
        texts = [turn.get("value") for turn in turns[first : first + 2]]
        usable = len(texts) == 2 and all(text and isinstance(text, str) for text in texts)
        return Sample(0, 0, _checked(texts[0]), _checked(texts[1])) if usable else None


def _count_if_any(value: object) -> int | None:
    return None if str(value).strip().lower() in _NO_VALUE else token_count(value)


def _is_chat(content: object) -> bool:
    return isinstance(content, list) and all(isinstance(message, dict) and "role" in message for message in content)


def _checked(content: Any) -> Any:
    try:
        (content if isinstance(content, str) else json.dumps(content, ensure_ascii=False)).encode()
    except UnicodeEncodeError:
        raise ValueError("the text is not UTF-8; save the file as UTF-8") from None
    return content


def read_file(workload: Workload) -> Contents:
    path, columns, advice = str(Path(workload.dataset).expanduser()), workload.columns, _ADVICE
    formats: list[_Format] = [_Trace(name, known, workload) for name, known in _TRACES.items()]
    formats += [_ShareGpt(workload), _Prompts(workload)]
    if columns.input_tokens and columns.output_tokens:
        named = [name for name in (columns.time, columns.input_tokens, columns.output_tokens, columns.prefix) if name]
        formats, advice = [_Trace("a trace", columns, workload)], f"workload.columns asks for {', '.join(named)}."

    contents, chosen, unknown = Contents(), None, None
    for line, record in read_records(path, lambda keys: any(each.fits(keys) for each in formats), advice):
        # A log may begin with a row that lacks some columns, such as that of a failed request.
        if (chosen := chosen or next((each for each in formats if each.fits(record)), None)) is None:
            unknown = unknown or f"{path}:{line}: no known columns among {', '.join(record):.200}. {advice}"
        try:
            sample = chosen.read(record) if chosen else None
        except (ValueError, RecursionError) as error:
            raise ConfigError(f"{path}:{line}: {error}") from None
        if sample is None:
            contents.num_empty += 1
            continue
        contents.samples.append(sample)
        if sample.content is not None:
            contents.fields_left_out.update(logged.fields_left_out(logged.request_in(record)))
    if chosen is None and unknown:
        raise ConfigError(unknown)
    if chosen is None or not contents.samples:
        raise ConfigError(f"{path} holds no request with both a prompt and an answer")
    try:
        chosen.finish(contents.samples)
    except ValueError as error:
        raise ConfigError(f"{path}: {error}") from None
    contents.description = chosen.description
    return contents
