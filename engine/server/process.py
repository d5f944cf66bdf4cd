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

from tune.engine.config.knobs import memory_bytes, parse_duration_s
from tune.engine.config.schema import EngineConfig
from tune.engine.config.server import ServerConfig
from tune.engine.errors import ConfigError
from tune.engine.frontend.async_frontend import AsyncFrontend
from tune.engine.frontend.text.tokenizer import Tokenizer, import_transformers_without_torch
from tune.engine.runtime.child_main import ParentConnection, reduce_gc_pauses
from tune.engine.runtime.messages import ApiServerSettings, Drain, Instruction, LaunchArgs, Ready
from tune.engine.runtime.response_store import ResponseStoreClient
from tune.engine.server.app import create_app
from tune.engine.server.http.acceptor import Acceptor
from tune.engine.server.http.connections import BoundedProtocol, ConnectionWatch
from tune.engine.server.launch import shared_folder
from tune.engine.server.limits.shared_counters import SharedCounters
from tune.engine.server.routes import Routes
from tune.engine.server.trace import RequestTrace, TracingMiddleware

_TICKS_IN_A_SWEEP = 4  # uvicorn ticks ten times a second
_ERROR_FLUSH_S = 1.0  # for errors to reach their clients once the grace period is over
# An accepted connection shows among uvicorn's only after this time, so a draining server waits for so long.
_CONNECT_S = 0.1
_HANDSHAKE_S = 2.0  # with TLS
# While a thread prepares a request, the event loop waits so long for the GIL after each system call.
_SWITCH_INTERVAL_S = 0.0002
_PROBES = ("/health", "/ping", "/metrics")


class ApiServer(uvicorn.Server):
    """uvicorn's server, which also takes new settings and the order to drain from its parent, and reports to it."""

    def __init__(
        self,
        frontend: AsyncFrontend,
        config: ServerConfig,
        serving: ApiServerSettings,
        counters: SharedCounters,
        store: ResponseStoreClient,
        parent: ParentConnection,
        is_on_loopback: bool,
    ) -> None:
        self._frontend = frontend
        self._parent = parent
        self._routes = Routes(frontend, config, serving, counters, store)
        self._tracing = TracingMiddleware(create_app(self._routes, config, is_on_loopback), self._on_request_done)
        self._watch = ConnectionWatch()
        self._client_timeout_s = parse_duration_s(config.client_timeout)
        # A drain lowers these:
        self._linger_s = self._client_timeout_s  # for which an idle connection is kept
        self._deadline = math.inf  # when unfinished requests get an error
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
        threading.Thread(target=self._forward_instructions, args=(asyncio.get_running_loop(),), daemon=True).start()
        reduce_gc_pauses()
        self._parent.ready(Ready())

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._stop_accepting()
        await super().shutdown()

    async def on_tick(self, counter: int) -> bool:
        """Returns whether to exit."""
        self._parent.mark_alive()
        now = time.monotonic()
        connections = self.server_state.connections
        if now > self._settled_at and (not connections or now > self._deadline + _ERROR_FLUSH_S):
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

    def _forward_instructions(self, loop: asyncio.AbstractEventLoop) -> None:
        while True:
            instruction = self._parent.instructions.get()
            loop.call_soon_threadsafe(self._handle, instruction)

    def _handle(self, instruction: Instruction) -> None:
        match instruction:
            case ApiServerSettings():
                self._routes.configure(instruction)
            case Drain(grace_s, linger_s):
                self._stop_accepting()
                self._linger_s = min(self._linger_s, linger_s)
                self._deadline = min(self._deadline, time.monotonic() + grace_s)
                self._tracing.is_closing = True
                settling_s = _HANDSHAKE_S if self.config.ssl else _CONNECT_S
                self._settled_at = min(self._settled_at, time.monotonic() + settling_s)

    def _on_request_done(self, trace: RequestTrace) -> None:
        if trace.generates:
            self._routes.metrics.count_response(trace)
        if self._routes.serving.log_requests and not (trace.path in _PROBES and trace.status == 200):
            self._parent.log_request(trace.log_entry())


def main(launch: LaunchArgs, parent: ParentConnection) -> None:
    assert launch.server_json and launch.settings and launch.listener_fd is not None
    config = EngineConfig.model_validate_json(launch.config_json)
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # or small texts would wait for large ones in its pool of threads
    if launch.folder:
        import_transformers_without_torch()
    tokenizer = Tokenizer(config.model, launch.folder)
    with parent.waiting():  # for a core, which is watched on its own
        frontend = AsyncFrontend(
            config, tokenizer, launch.wire, launch.name, waits_for_replacement=launch.replaces_lost_replicas
        )
    settings = ServerConfig.model_validate_json(launch.server_json)
    counters_path = f"{shared_folder(launch.wire, launch.name)}/counters"
    counters = SharedCounters(counters_path, row=launch.rank, rows=settings.api_servers)
    store = ResponseStoreClient(
        launch.wire, memory_bytes(settings.response_store_size, 0), parse_duration_s(settings.response_store_age)
    )
    listener = socket.socket(fileno=launch.listener_fd)
    is_on_loopback = ipaddress.ip_address(listener.getsockname()[0]).is_loopback
    sys.setswitchinterval(_SWITCH_INTERVAL_S)
    ApiServer(frontend, settings, launch.settings, counters, store, parent, is_on_loopback).run([listener])
    parent.send_heartbeat()  # with the last requests' log entries
