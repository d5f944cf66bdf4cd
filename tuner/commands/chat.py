"""`tune chat`: a conversation with a running server, in the terminal."""

import contextlib
import json
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import httpx

from tune.engine.errors import ConfigError, EngineError
from tune.tuner.bench.target import authorization, model_cards, root_of, tls_context
from tune.tuner.deploy.registry import records as registry
from tune.tuner.report.terminal import say, write


def find_server(base_url: str | None) -> str:
    urls = [base_url] if base_url else [deployment.url for deployment in registry.running()]
    if not urls:
        raise ConfigError("no deployment is running. Start one with `tune up`, or give --base-url.")
    if len(urls) > 1:
        raise ConfigError(f"several deployments are running; choose with --base-url: {', '.join(urls)}")
    return urls[0]


class Chat:
    """`settings` are further fields of each request."""

    def __init__(self, base_url: str, system: str | None, settings: Mapping[str, object]) -> None:
        self._root, self._headers = root_of(base_url), authorization(base_url)
        self.model = next(iter(model_cards(self._root, self._headers)), "")
        self._settings = {name: value for name, value in settings.items() if value is not None}
        self._opening = [{"role": "system", "content": system}] if system else []
        self._messages = list(self._opening)

    def converse(self) -> None:
        """Answers each line of the input. In a terminal, Ctrl-C stops an answer and a failure ends only its turn."""
        interactive = sys.stdin.isatty()
        if interactive:
            with contextlib.suppress(ImportError):
                import readline  # noqa: F401 (importing it gives input() editing and history)
            say(f"Chatting with {self.model} at {self._root}. /clear starts over; /exit or Ctrl-D leaves.")
        while True:
            try:
                match input("> " if interactive else "").strip():
                    case "/exit":
                        return
                    case "/clear":
                        self._messages = list(self._opening)
                    case line if line:
                        self.ask(line)
            except EOFError:
                return
            except (KeyboardInterrupt, ConfigError, EngineError) as error:
                if not interactive:
                    raise
                say(f"error: {error}" if str(error) else "\nStopped. /exit or Ctrl-D leaves.", "red")

    def ask(self, question: str) -> None:
        """Prints the answer as it comes, and any reasoning on stderr. Only a whole turn joins the history."""
        turn, answer, reason = [{"role": "user", "content": question}], "", None
        try:
            for choice in self._stream([*self._messages, *turn]):
                delta, reason = choice.get("delta", {}), choice.get("finish_reason") or reason
                write(delta.get("reasoning") or delta.get("reasoning_content") or "", sys.stderr)
                write(content := delta.get("content") or "", sys.stdout)
                answer += content
        finally:
            write("\n" if answer else "", sys.stdout)
        if reason == "length":
            say("The answer was cut off at its token limit.", "yellow")
        self._messages += [*turn, {"role": "assistant", "content": answer}]

    def _stream(self, messages: list[dict[str, str]]) -> Iterator[dict[str, Any]]:
        body = json.dumps({"model": self.model, "messages": messages, "stream": True, **self._settings})
        url, headers = f"{self._root}/v1/chat/completions", self._headers | {"Content-Type": "application/json"}
        client = httpx.Client(timeout=httpx.Timeout(10, read=None), trust_env=False, verify=tls_context())
        try:
            with client, client.stream("POST", url, content=body, headers=headers) as response:
                if response.is_error:
                    response.read()
                    raise (ConfigError if response.is_client_error else EngineError)(_message_of(response.text))
                for line in _lines(response):
                    if line.startswith(b"data:") and (payload := line[5:].strip()) != b"[DONE]":
                        if "error" in (event := json.loads(payload)):
                            raise EngineError(_message_of(payload.decode()))
                        yield from event.get("choices", ())
        except (httpx.HTTPError, json.JSONDecodeError) as error:
            raise EngineError(f"the answer from {self._root} broke off: {error}") from error


def _lines(response: httpx.Response) -> Iterator[bytes]:
    """httpx's own would also split at U+2028 and its like, which a model may write."""
    unread = b""
    for piece in response.iter_bytes():
        *lines, unread = (unread + piece).split(b"\n")
        yield from lines


def _message_of(text: str) -> str:
    try:
        return str(json.loads(text)["error"]["message"])
    except (ValueError, KeyError, TypeError):
        return text[:500]
