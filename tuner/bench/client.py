"""Sends one request and notes when its chunks arrive. A reply that is not streamed counts as one chunk.

The client often shares its cores with the server, and its own delays would be charged to the server.
So it is a bare protocol over httptools, with a connection for each request and no pool to queue in.
"""

import asyncio
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

import httptools
import msgspec

from tune.tuner.bench.target import Api, Target, tls_context
from tune.tuner.workload.sample import Sample


@dataclass
class Result:
    """The times and token counts of one request. Times are on time.perf_counter's clock."""

    due: float  # its scheduled arrival, from which latencies count
    sent: float = 0.0
    _: KW_ONLY
    chunks: list[float] = field(default_factory=list)  # when each chunk with tokens arrived
    ended: float = 0.0
    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0
    error: str | None = None
    was_shed: bool = False  # the error is a 503, by which a server says that it has too much to do
    sample: Sample | None = None
    held: bool = False  # it waited for a slot under the limit on concurrency
    texts: list[str] = field(default_factory=list)  # of each chunk
    token_ids: list[int] = field(default_factory=list)  # of the answer, if the request asked for them
    conversation: int = 0  # its number in the run
    turn: int = 0


def event_payloads(lines: Iterable[bytes]) -> Iterator[bytes]:
    """Yields the data among the lines of a stream of server-sent events, without the closing [DONE]."""
    for line in lines:
        if line.startswith(b"data:"):
            payload = line.removeprefix(b"data:").strip()
            if payload != b"[DONE]":
                yield payload


class _ReplyReader(asyncio.Protocol, ABC):
    """Parses one HTTP response into its result. httptools calls `on_body` and `on_message_complete`."""

    def __init__(self, result: Result) -> None:
        self.outcome: asyncio.Future[str | None] = asyncio.get_running_loop().create_future()  # the error, if any
        self._result = result
        self._parser = httptools.HttpResponseParser(self)
        self._unread = bytearray()

    def data_received(self, data: bytes) -> None:
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserError:  # also stands for whatever a callback raised
            self._end("malformed response")

    def connection_lost(self, exc: Exception | None) -> None:
        self.on_message_complete()

    def on_body(self, body: bytes) -> None:
        self._unread += body

    def on_message_complete(self) -> None:
        if self.outcome.done():
            return
        status = self._parser.get_status_code()
        if status in (0, 200):
            self._end(self._finish())
        else:
            self._result.was_shed = status == 503
            self._end(f"HTTP {status}: {self._unread[:200].decode(errors='replace')}")

    @abstractmethod
    def _finish(self) -> str | None:
        """Completes the result once the response has ended. Returns what is wrong with it, if anything."""

    def _end(self, error: str | None) -> None:
        if not self.outcome.done():
            self.outcome.set_result(error)


class _Usage(msgspec.Struct):
    """The token counts of a reply about texts. Rerankers often give only the total."""

    prompt_tokens: int | None = None
    total_tokens: int | None = None


class _TextsReply(msgspec.Struct):
    """A reply with vectors, labels or scores. They are left unparsed, which would take the client long."""

    data: list[msgspec.Raw] = []
    results: list[msgspec.Raw] = []
    usage: _Usage | None = None


class _TextsReader(_ReplyReader):
    """Reads the reply to a request that embeds, reranks or classifies."""

    def _finish(self) -> str | None:
        now = time.perf_counter()
        try:
            reply = msgspec.json.decode(self._unread, type=_TextsReply)
        except msgspec.DecodeError:
            return "the reply was cut short, or is malformed"
        if not (reply.data or reply.results):
            return "the reply has no results"
        usage = reply.usage or _Usage()
        self._result.input_tokens = usage.prompt_tokens or usage.total_tokens or 0
        self._result.chunks.append(now)
        self._result.ended = now
        return None if self._result.input_tokens else "the reply reported no usage"


class _StreamReader(_ReplyReader):
    """Reads server-sent events as they arrive."""

    _finished = False  # an event has said that the answer is complete

    def on_body(self, body: bytes) -> None:
        self._unread += body
        if self._parser.get_status_code() == 200:
            now = time.perf_counter()
            *lines, rest = bytes(self._unread).split(b"\n")
            self._unread[:] = rest
            for payload in event_payloads(lines):
                self._on_event(msgspec.json.decode(payload), now)

    def _finish(self) -> str | None:
        if not self._finished:
            return "the stream was cut short"
        return None if self._result.output_tokens else "the stream reported no usage"

    @abstractmethod
    def _on_event(self, event: dict[str, Any], now: float) -> None: ...


class _ResponsesReader(_StreamReader):
    """Reads the typed events of /v1/responses."""

    def _on_event(self, event: dict[str, Any], now: float) -> None:
        result = self._result
        kind = event.get("type", "error")
        if kind.endswith(".delta"):
            result.chunks.append(now)
            result.texts.append(str(event.get("delta") or ""))
        elif kind in ("error", "response.failed"):
            self._end(f"error in the stream: {event.get('response', event).get('error', event)!s:.200}")
        elif kind in ("response.completed", "response.incomplete"):
            usage = event["response"].get("usage") or {}
            result.input_tokens = usage.get("input_tokens", 0)
            result.output_tokens = usage.get("output_tokens", 0)
            result.cached_tokens = (usage.get("input_tokens_details") or {}).get("cached_tokens") or 0
            result.chunks = result.chunks or [now]  # no token had any text
            self._finished = True
        result.ended = now


class _ChoicesReader(_StreamReader):
    """Reads the chunks of a completion or a chat."""

    def _on_event(self, event: dict[str, Any], now: float) -> None:
        if "error" in event:
            self._end(f"error in the stream: {event['error']!s:.200}")
        for choice in event.get("choices") or ():
            self._on_choice(choice, now)
        if usage := event.get("usage"):
            self._result.input_tokens = usage["prompt_tokens"]
            self._result.output_tokens = usage["completion_tokens"]
            self._result.cached_tokens = (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0

    def _on_choice(self, choice: dict[str, Any], now: float) -> None:
        is_last = bool(choice.get("finish_reason"))
        delta = choice.get("delta") or {}
        text = choice.get("text") or delta.get("content") or delta.get("reasoning") or delta.get("reasoning_content")
        has_begun = bool(self._result.chunks)
        # A token may have no text. But some servers open a chat with an empty chunk, or close with one.
        if text or delta.get("tool_calls"):
            has_tokens = True
        elif is_last:
            has_tokens = not has_begun
        else:
            has_tokens = has_begun or "delta" not in choice
        if has_tokens:
            self._result.chunks.append(now)
            self._result.texts.append(str(text or ""))
        self._result.token_ids += choice.get("token_ids") or ()
        self._result.ended = now
        self._finished |= is_last


_READERS: dict[Api, type[_ReplyReader]] = {
    "completions": _ChoicesReader,
    "chat": _ChoicesReader,
    "responses": _ResponsesReader,
    "texts": _TextsReader,
    "rerank": _TextsReader,
}


async def send(target: Target, body: bytes, result: Result) -> None:
    """Sends one request and fills in its `result`. Cancelling it closes the connection."""
    url = target.url
    secure = url.scheme == "https"
    headers = {"Host": url.netloc.decode(), "Content-Type": "application/json", "Content-Length": len(body)}
    lines = [f"{name}: {value}" for name, value in (headers | target.headers | {"Connection": "close"}).items()]
    head = "\r\n".join([f"POST {url.raw_path.decode()} HTTP/1.1", *lines, "", ""]).encode()
    result.sent = time.perf_counter()
    try:
        transport, reader = await asyncio.get_running_loop().create_connection(
            lambda: _READERS[target.api](result),
            url.host,
            url.port or (443 if secure else 80),
            ssl=tls_context() if secure else None,
        )
    except OSError as error:
        result.error = f"cannot connect: {error.strerror or error}"
    else:
        try:
            transport.write(head + body)
            result.error = await reader.outcome
        finally:
            transport.close()
    if result.error:
        result.ended = time.perf_counter()
