"""The API server's process, which accepts on a socket that its supervisor holds."""

import asyncio
import ipaddress
import math
import os
import socket
import sys
import threading
import time

import uvicorn

from tune.engine.config.knobs import parse_duration_s
from tune.engine.config.schema import EngineConfig, ServerConfig
from tune.engine.errors import ConfigError
from tune.engine.frontend.streams import Frontend
from tune.engine.frontend.text.tokenizer import Tokenizer
from tune.engine.runtime.child_main import Parent, calm_the_collector, import_quickly
from tune.engine.runtime.messages import Drain, Instruction, Launch, Ready, Serving
from tune.engine.server.app import Routes, create_app
from tune.engine.server.http.acceptor import Acceptor
from tune.engine.server.http.connections import BoundedProtocol, ConnectionWatch
from tune.engine.server.launch import shared_folder
from tune.engine.server.limits.shared_counters import SharedCounters
from tune.engine.server.trace import Trace, Tracing

_TICKS_IN_A_SWEEP = 4  # uvicorn ticks ten times a second
_LAST_WORDS_S = 1.0  # for errors to reach their clients once the grace period is over
_HANDSHAKE_S = 2.0
_THREAD_TURN_S = 0.0002  # while a thread prepares a request, the event loop waits so long after each system call
_PROBES = ("/health", "/ping", "/metrics")


class Server(uvicorn.Server):
    """Follows its parent's instructions, and reports to it."""

    def __init__(
        self,
        frontend: Frontend,
        config: ServerConfig,
        serving: Serving,
        board: SharedCounters,
        parent: Parent,
        is_on_loopback: bool,
    ) -> None:
        self._frontend, self._parent, self._routes = frontend, parent, Routes(frontend, config, serving, board)
        self._tracing = Tracing(create_app(self._routes, config, is_on_loopback), self._note)
        self._watch, self._client_timeout_s = ConnectionWatch(), parse_duration_s(config.client_timeout)
        self._linger_s, self._deadline = self._client_timeout_s, math.inf
        self._settled_at = math.inf  # by when all that was accepted shows among the connections
        settings = uvicorn.Config(
            self._tracing,
            loop="uvloop",
            http="httptools",
            ws="none",
            lifespan="off",
            log_level="warning",
            access_log=False,
            timeout_keep_alive=math.ceil(self._client_timeout_s),
            timeout_graceful_shutdown=1,
            ssl_certfile=config.ssl_certfile and os.path.expanduser(config.ssl_certfile),
            ssl_keyfile=config.ssl_keyfile and os.path.expanduser(config.ssl_keyfile),
        )
        try:
            settings.load()
        except OSError as error:
            raise ConfigError(f"cannot use server.ssl_certfile and server.ssl_keyfile: {error}") from error
        super().__init__(settings)

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        self._frontend.cores.attach()
        await super().startup(sockets=[])
        self._acceptors = [Acceptor(each, self._make_protocol, self.config.ssl) for each in sockets or ()]
        threading.Thread(target=self._pass_on, args=(asyncio.get_running_loop(),), daemon=True).start()
        calm_the_collector()
        self._parent.ready(Ready())

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._stop_accepting()
        await super().shutdown()

    async def on_tick(self, counter: int) -> bool:
        self._parent.turned()
        now, connections = time.monotonic(), self.server_state.connections
        if now > self._settled_at and (not connections or now > self._deadline + _LAST_WORDS_S):
            return True
        if now > self._deadline:
            self._frontend.close("the server is shutting down")
        if self._tracing.is_closing or counter % _TICKS_IN_A_SWEEP == 0:
            self._watch.sweep(connections, now, self._linger_s, self._client_timeout_s)
            self._parent.activity = self._routes.metrics.activity()
        return await super().on_tick(counter)

    def _make_protocol(self) -> asyncio.Protocol:
        return BoundedProtocol(self.config, self.server_state, self.lifespan.state)

    def _stop_accepting(self) -> None:
        for acceptor in self._acceptors:
            acceptor.close()

    def _pass_on(self, loop: asyncio.AbstractEventLoop) -> None:
        while True:
            loop.call_soon_threadsafe(self._follow, self._parent.instructions.get())

    def _follow(self, instruction: Instruction) -> None:
        match instruction:
            case Serving():
                self._routes.configure(instruction)
            case Drain(grace_s, linger_s):
                self._stop_accepting()
                self._linger_s = min(self._linger_s, linger_s)
                self._deadline = min(self._deadline, time.monotonic() + grace_s)
                self._tracing.is_closing = True
                self._settled_at = min(self._settled_at, time.monotonic() + (_HANDSHAKE_S if self.config.ssl else 0.1))

    def _note(self, trace: Trace) -> None:
        if trace.generates:
            self._routes.metrics.count_response(trace)
        if self._routes.serving.log_requests and not (trace.path in _PROBES and trace.status == 200):
            self._parent.log_request(trace.log_entry())


def _import_transformers_without_torch() -> None:
    """It only reads a tokenizer here. If it finds torch, it takes seconds longer to do so."""
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    sys.modules["torch"] = None  # type: ignore[assignment]
    import_quickly("transformers")
    import_quickly("transformers.models.auto.tokenization_auto")
    del sys.modules["torch"]


def main(launch: Launch, parent: Parent) -> None:
    assert launch.server_json and launch.serving and launch.listener_fd is not None
    config = EngineConfig.model_validate_json(launch.config_json)
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # or small texts would wait for large ones in its pool of threads
    if launch.folder:
        _import_transformers_without_torch()
    tokenizer = Tokenizer(config.model, launch.folder)
    with parent.waiting():  # for a core, which is watched on its own
        frontend = Frontend(config, tokenizer, launch.wire, launch.name, launch.resumes)
    settings = ServerConfig.model_validate_json(launch.server_json)
    board = SharedCounters(f"{shared_folder(launch.wire, launch.name)}/board", launch.rank, settings.api_servers)
    listener = socket.socket(fileno=launch.listener_fd)
    is_on_loopback = ipaddress.ip_address(listener.getsockname()[0]).is_loopback
    sys.setswitchinterval(_THREAD_TURN_S)
    Server(frontend, settings, launch.serving, board, parent, is_on_loopback).run([listener])
    parent.beat()  # with the last requests' log entries
