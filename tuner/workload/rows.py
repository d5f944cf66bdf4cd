"""Streams the rows of a CSV, JSON or JSONL file, however it was saved."""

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

_MAX_ROW_CHARACTERS = 32 << 20
_READ_CHARACTERS = 1 << 16
_MAX_TITLE_LINES = 50  # above a CSV's header
_MAX_HEADER_CHARACTERS = 100_000  # within the csv module's limit on a field
_MAX_FLATTENED_DEPTH = 8
_GZIP_MAGIC = b"\x1f\x8b"
_ZIP_AND_PARQUET_MAGIC = (b"PK\x03\x04", b"PAR1")
_DOS_END_OF_FILE = "\x1a"
_SPREADSHEET_ERROR = re.compile(r"#(N/A|DIV/0!|[A-Z]+[!?])")  # such as #REF!, which is a broken cell and no comment
_END_OF_MARKDOWN_BLOCK = ["```"]  # left by pasting; the block's first line is skipped as a title
# What may stand between JSON objects: white space, commas, the marks of joined files and JSON sequences, comments.
_BETWEEN_ROWS = re.compile(r"(?:[\s,\ufeff\x1a\x1e]|(?:#|//).*\n)*")
_STARTS_AS_JSON = re.compile(_BETWEEN_ROWS.pattern + r"(?:\{|\[\s*[{\]])")


@functools.lru_cache(4096)
def column_key(name: str) -> str:
    """Returns the key of a column's name, in which case, spaces and punctuation make no difference."""
    return re.sub(r"[\W_]", "", name).casefold()


class FileRow(dict[str, Any]):
    """One row of a file: its values by column key. The keys of nested JSON objects are joined."""

    nested: Mapping[str, Any] = {}  # for JSON: the row's own values by column key, with objects as they were written

    @classmethod
    def of_json(cls, value: dict[str, Any]) -> Self:
        row = cls(_flatten(value))
        row.nested = {column_key(name): inner for name, inner in value.items()}
        return row


def read_rows(path: str, is_header: Callable[[Collection[str]], bool], advice: str) -> Iterator[tuple[int, FileRow]]:
    """Yields each row with its line number.

    In a CSV, the header is the first line whose keys `is_header` accepts. If there is none, the error gives `advice`.
    """
    with _open_text(path) as file:
        start = file.read(_READ_CHARACTERS)
        start += file.readline(_MAX_ROW_CHARACTERS)
        if _STARTS_AS_JSON.match(start):
            yield from _json_rows(path, start, file)
        else:
            yield from _csv_rows(path, itertools.chain(io.StringIO(start), _lines(file)), is_header, advice)


def read_lines(path: str, key: str) -> Iterator[tuple[int, FileRow]]:
    """Yields each line of plain text that is not blank, as a row with one column and with its line number."""
    with _open_text(path) as file:
        for number, line in enumerate(_lines(file), 1):
            if line.strip():
                yield number, FileRow({key: line.strip()})


def _lines(file: TextIO) -> Iterator[str]:
    return iter(lambda: file.readline(_MAX_ROW_CHARACTERS), "")


@contextmanager
def _open_text(path: str) -> Iterator[TextIO]:
    """Opens a file that may be gzipped. Bytes that cannot be decoded become surrogates, which only a prompt minds."""
    try:
        with open(path, "rb") as raw:
            data: Any = gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(_GZIP_MAGIC) else raw
            head = data.peek(4)[:4]
            if head.startswith(_ZIP_AND_PARQUET_MAGIC):
                raise ConfigError(f"{path} is a spreadsheet, an archive or Parquet; save it as CSV or JSONL")
            yield io.TextIOWrapper(data, json.detect_encoding(head), "surrogateescape")
    except (OSError, EOFError, zlib.error, UnicodeError) as error:
        raise ConfigError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from error


def _json_rows(path: str, text: str, file: TextIO) -> Iterator[tuple[int, FileRow]]:
    """Yields objects that follow each other or stand in an array, without holding the whole file in memory.

    `text` is what has been read of `file`.
    """
    decoder = json.JSONDecoder()
    at = 0  # in `text`
    line = 1  # of `at`, in the file
    is_in_array = False
    while True:
        start = _BETWEEN_ROWS.match(text, at).end()  # type: ignore[union-attr]
        line += text.count("\n", at, start)
        at = start
        if text.startswith("]" if is_in_array else "[", at):
            is_in_array = not is_in_array
            at += 1
            continue
        try:
            value, end = decoder.raw_decode(text, at)
        except (ValueError, RecursionError) as error:
            # The object may only be cut off. Doubling what is held keeps the retries few.
            unparsed = text[at:]
            more = file.read(max(_READ_CHARACTERS, len(unparsed))) if len(unparsed) < _MAX_ROW_CHARACTERS else ""
            if more:
                text = unparsed + more + file.readline(_MAX_ROW_CHARACTERS)
                at = 0
                continue
            if not unparsed and not is_in_array:
                return
            line += text.count("\n", at, getattr(error, "pos", at))
            cause = getattr(error, "msg", error) if unparsed else "the file ends inside its array"
            raise ConfigError(f"{path}:{line}: not valid JSON: {cause}") from None
        if not isinstance(value, dict):
            raise ConfigError(f"{path}:{line}: expected a JSON object, got {value!r:.40}")
        yield line, FileRow.of_json(value)
        line += text.count("\n", at, end)
        at = end


def _flatten(row: dict[str, Any], depth: int = 0) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in row.items():
        if isinstance(value, dict) and depth < _MAX_FLATTENED_DEPTH:
            flat |= {column_key(name) + inner: leaf for inner, leaf in _flatten(value, depth + 1).items()}
        else:
            flat[column_key(name)] = value
    return flat


def _csv_rows(
    path: str, lines: Iterator[str], is_header: Callable[[Collection[str]], bool], advice: str
) -> Iterator[tuple[int, FileRow]]:
    header_line, delimiter, keys = _find_header(path, lines, is_header, advice)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        for raw_cells in reader:
            line = header_line + reader.line_num
            cells = [cell.strip().strip(_DOS_END_OF_FILE) for cell in raw_cells]
            if not any(cells):
                continue
            if any(cells[len(keys) :]):
                raise ConfigError(f"{path}:{line}: {len(cells)} cells, but the header has {len(keys)}")
            # The first test spares most rows of a trace the second.
            repeats_header = not cells[0][:1].isdigit() and list(map(column_key, cells)) == keys
            is_comment = cells[0].startswith("#") and keys[0] != "prompt" and not _SPREADSHEET_ERROR.fullmatch(cells[0])
            if not (repeats_header or is_comment or cells == _END_OF_MARKDOWN_BLOCK):
                yield line, FileRow(itertools.zip_longest(keys, cells))
    except csv.Error as error:
        raise ConfigError(f"{path}:{header_line + reader.line_num}: not valid CSV: {error}") from None


def _find_header(
    path: str, lines: Iterator[str], is_header: Callable[[Collection[str]], bool], advice: str
) -> tuple[int, str, list[str]]:
    """Reads up to and including the header. Returns its line number, its delimiter and its column keys."""
    complaint = ""  # about the first line that is not blank
    for number, line in enumerate(itertools.islice(lines, _MAX_TITLE_LINES), 1):
        if not complaint and line.strip():
            complaint = f"{path}:{number}: no known columns in {line.strip()!r:.120} or below it. {advice}"
        for delimiter in ",;\t|":
            cells = next(csv.reader([line[:_MAX_HEADER_CHARACTERS]], delimiter=delimiter, skipinitialspace=True), [])
            keys = list(map(column_key, cells))
            if not is_header(keys):
                continue
            for cell, key in zip(cells, keys, strict=True):
                if key and keys.count(key) > 1:
                    raise ConfigError(f"{path}:{number}: the column {cell!r} is repeated")
            return number, delimiter, keys
    raise ConfigError(complaint or f"{path} is empty")
