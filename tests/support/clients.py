"""Clients that stream, hang on, or keep up a load."""

import itertools
import json
import socket
import threading
from contextlib import contextmanager

import httpx

from support.commands import eventually


def long_request(tokens, **fields):
    return {"prompt": [1, 2, 3], "max_tokens": tokens, "ignore_eos": True, "seed": 1, "temperature": 1} | fields


def send_raw(url, body, receive_buffer=None):
    """Sends a completion request, and returns its connection with nothing read from it."""
    connection = socket.socket()
    text = json.dumps(body)
    if receive_buffer:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, receive_buffer)
    connection.connect(("127.0.0.1", httpx.URL(url).port))
    connection.sendall(
        f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(text)}\r\n\r\n{text}".encode()
    )
    return connection


def events_of(response):
    """Yields the JSON of each server-sent event."""
    response.raise_for_status()
    unread = b""
    for piece in response.iter_bytes():
        *lines, unread = (unread + piece).split(b"\n")
        yield from (json.loads(line[6:]) for line in lines if line.startswith(b"data: {"))


@contextmanager
def stream(url, body):
    """Yields the events, once the first has been sent."""
    with httpx.stream("POST", f"{url}/v1/completions", json=body | {"stream": True}, timeout=120) as response:
        yield events_of(response)


def texts_of(events):
    """Returns each choice's text, or raises the stream's error."""
    texts = {}
    for event in events:
        assert "error" not in event, event["error"]["message"]
        for choice in event["choices"]:
            texts[choice["index"]] = texts.get(choice["index"], "") + choice["text"]
    return [text for _, text in sorted(texts.items())]


def answer(client, body):
    """Returns each choice's text, whether the body asks for a stream or not."""
    if not body.get("stream"):
        return texts_of([client.post("/v1/completions", json=body).json()])
    with client.stream("POST", "/v1/completions", json=body) as response:
        return texts_of(events_of(response))


@contextmanager
def steady_load(url, bodies, clients=4):
    """Yields a growing list of each body's index with its texts or its failure. Connections are kept alive."""
    outcomes = []
    stopping = threading.Event()
    numbers = itertools.count()

    def run():
        with httpx.Client(base_url=url, timeout=120) as client:
            while not stopping.is_set():
                index = next(numbers) % len(bodies)
                try:
                    outcomes.append((index, answer(client, bodies[index])))
                except Exception as error:
                    outcomes.append((index, error))

    threads = [threading.Thread(target=run, daemon=True) for _ in range(clients)]
    for thread in threads:
        thread.start()
    try:
        yield outcomes
    finally:
        stopping.set()
        for thread in threads:
            thread.join()


@contextmanager
def checked_load(url, clients=6):
    """Keeps up seeded requests, none of which may fail or change. Yields a function that waits for some more."""
    bodies = [
        {"prompt": f"hello {i}", "max_tokens": 40 * i + 1, "ignore_eos": True, "seed": i, "stream": i % 3 > 0}
        for i in range(10)
    ]
    with httpx.Client(base_url=url, timeout=120) as client:
        expected = [answer(client, body) for body in bodies]
    with steady_load(url, bodies, clients) as outcomes:

        def goes_on():
            count = len(outcomes)
            eventually(lambda: len(outcomes) > count + len(bodies), 120)

        goes_on()
        yield goes_on
        goes_on()
    assert [(index, texts) for index, texts in outcomes if texts != expected[index]] == []
