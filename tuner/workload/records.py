"""Streams the records of a CSV, JSON or JSONL file, however it was saved. Each comes with its line."""

import codecs
import csv
import functools
import gzip
import io
import itertools
import json
import re
import zlib
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Self, TextIO

from tune.engine.errors import ConfigError

_MAX_RECORD_CHARACTERS = 32 << 20
_MAX_TITLE_LINES = 50
_BETWEEN_RECORDS = re.compile(r"(?:[\s,\ufeff\x1a\x1e]|(?:#|//).*\n)*")
_STARTS_AS_JSON = re.compile(_BETWEEN_RECORDS.pattern + r"(?:\{|\[\s*[{\]])")


@functools.lru_cache(4096)
def column_key(name: str) -> str:
    """Header case, spaces and punctuation make no difference."""
    return re.sub(r"[\W_]", "", name).casefold()


class Record(dict[str, Any]):
    """A row's values by column key. The keys of nested JSON objects are joined."""

    nested: Mapping[str, Any] = {}  # for JSON: the row's own values by column key, with objects as they were written

    @classmethod
    def of_json(cls, row: dict[str, Any]) -> Self:
        record = cls(_flatten(row))
        record.nested = {column_key(name): value for name, value in row.items()}
        return record


def read_records(path: str, is_header: Callable[[Collection[str]], bool], advice: str) -> Iterator[tuple[int, Record]]:
    """`advice` is given if no line passes for a CSV's header."""
    try:
        with _open_text(path) as file:
            start = file.read(1 << 16)
            start += file.readline(_MAX_RECORD_CHARACTERS)
            if _STARTS_AS_JSON.match(start):
                yield from _json_records(path, start, file)
            else:
                rest = iter(lambda: file.readline(_MAX_RECORD_CHARACTERS), "")
                yield from _csv_records(path, itertools.chain(io.StringIO(start), rest), is_header, advice)
    except (OSError, EOFError, zlib.error, UnicodeError) as error:
        raise ConfigError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from error


@contextmanager
def _open_text(path: str) -> Iterator[TextIO]:
    """Bytes that are not UTF-8 are kept as surrogates: they matter only in a prompt."""
    with open(path, "rb") as raw:
        data: Any = gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
        head = data.peek(4)[:4]
        if head.startswith((b"PK\x03\x04", b"PAR1")):
            raise ConfigError(f"{path} is a spreadsheet, an archive or Parquet; save it as CSV or JSONL")
        encoding = "utf-8-sig" if head.startswith(codecs.BOM_UTF8) else json.detect_encoding(head)
        yield io.TextIOWrapper(data, encoding, "surrogateescape")


def _json_records(path: str, text: str, file: TextIO) -> Iterator[tuple[int, Record]]:
    """Objects may follow each other, or stand in one array."""
    decode, at, line, depth = json.JSONDecoder().raw_decode, 0, 1, 0
    while True:
        start = _BETWEEN_RECORDS.match(text, at).end()  # type: ignore[union-attr]
        line, at = line + text.count("\n", at, start), start
        if (bracket := text[at : at + 1]) == "[]"[depth]:
            depth, at = 1 - depth, at + 1
            continue
        try:
            value, end = decode(text, at)
        except (ValueError, RecursionError) as error:
            unread = len(text) - at
            if unread < _MAX_RECORD_CHARACTERS and (more := file.read(max(1 << 16, unread))):
                text, at = text[at:] + more + file.readline(_MAX_RECORD_CHARACTERS), 0
                continue
            if not bracket and depth == 0:
                return
            line += text.count("\n", at, getattr(error, "pos", at))
            cause = getattr(error, "msg", error) if bracket else "the file ends inside its array"
            raise ConfigError(f"{path}:{line}: not valid JSON: {cause}") from None
        if not isinstance(value, dict):
            raise ConfigError(f"{path}:{line}: expected a JSON object, got {value!r:.40}")
        yield line, Record.of_json(value)
        line, at = line + text.count("\n", at, end), end


def _flatten(record: dict[str, Any], depth: int = 0) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in record.items():
        if isinstance(value, dict) and depth < 8:
            flat |= {column_key(name) + inner: leaf for inner, leaf in _flatten(value, depth + 1).items()}
        else:
            flat[column_key(name)] = value
    return flat


def _csv_records(
    path: str, lines: Iterator[str], is_header: Callable[[Collection[str]], bool], advice: str
) -> Iterator[tuple[int, Record]]:
    header_line, delimiter, keys = _find_header(path, lines, is_header, advice)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        for cells in reader:
            line, cells = header_line + reader.line_num, [cell.strip().strip("\x1a") for cell in cells]
            if any(cells[len(keys) :]):
                raise ConfigError(f"{path}:{line}: {len(cells)} cells, but the header has {len(keys)}")
            repeats_header = cells[:1] and not cells[0][:1].isdigit() and list(map(column_key, cells)) == keys
            if any(cells) and not repeats_header and not (cells[0].startswith("#") and keys[0] != "prompt"):
                yield line, Record(itertools.zip_longest(keys, cells))
    except csv.Error as error:
        raise ConfigError(f"{path}:{header_line + reader.line_num}: not valid CSV: {error}") from None


def _find_header(
    path: str, lines: Iterator[str], is_header: Callable[[Collection[str]], bool], advice: str
) -> tuple[int, str, list[str]]:
    first = ""
    for number, line in enumerate(itertools.islice(lines, _MAX_TITLE_LINES), 1):
        first = first or (line.strip() and f"{number}: no known columns in {line.strip()!r:.120} or below it")
        for delimiter in ",;\t|":
            cells = next(csv.reader([line[:100_000]], delimiter=delimiter, skipinitialspace=True), [])
            if is_header(keys := list(map(column_key, cells))):
                if repeated := [cell for cell, key in zip(cells, keys, strict=True) if key and keys.count(key) > 1]:
                    raise ConfigError(f"{path}:{number}: the column {repeated[0]!r} is repeated")
                return number, delimiter, keys
    raise ConfigError(f"{path}:{first}. {advice}" if first else f"{path} is empty")
