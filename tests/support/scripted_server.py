"""An OpenAI-compatible server on loopback whose behaviour a test dictates."""

import json
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Exchange(BaseHTTPRequestHandler):
    """One request to the server. A test's script is called with it, and answers through its methods."""

    def log_message(self, *_):
        pass

    def do_GET(self):
        self.reply(
            self.server.models_status, {"data": [{"id": "scripted", **self.server.card}, *self.server.other_cards]}
        )

    do_HEAD = do_GET

    def do_POST(self):
        self.body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        self.server.bodies.append(self.body)
        self.streaming = False
        with suppress(ConnectionError):
            self.server.script(self)

    def reply(self, status, content):
        """Answers with JSON, and not with a stream."""
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(content).encode())

    def event(self, content):
        if not self.streaming:
            self.streaming = True
            self.send_response(200)
            self.end_headers()
        self.wfile.write(f"data: {json.dumps(content)}\r\n\r\n".encode())

    def chunk(self, finish_reason=None):
        """Streams one token."""
        self.event({"choices": [{"text": "x", "finish_reason": finish_reason}]})

    def complete(self):
        """Streams a last token and a usage of `max_tokens`, and ends the stream."""
        self.chunk("length")
        prompt = self.body.get("prompt") or self.body["messages"][-1]["content"]
        length = len(prompt.split() if isinstance(prompt, str) else prompt)
        usage = {"prompt_tokens": length, "completion_tokens": self.body["max_tokens"]}
        self.event({"choices": [], "usage": usage})
        self.wfile.write(b"data: [DONE]\r\n\r\n")


class _Server(ThreadingHTTPServer):
    """Answers each request on a thread. `other_cards` are further entries of /v1/models."""

    request_queue_size = 1024
    other_cards = ()


@contextmanager
def scripted_server(script=Exchange.complete, models_status=200, card=None):
    """Yields a running server, with its `url` and the `bodies` that it has received. `card` adds to its model's."""
    with _Server(("127.0.0.1", 0), Exchange) as server:
        server.script = script
        server.models_status = models_status
        server.bodies = []
        server.card = {"vocab_size": 1000} if card is None else card
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
