"""Starts the embedded KV store, on a listening socket that outlives the store's process."""

import secrets
import socket

from tune.engine.config.schema import EngineConfig
from tune.engine.kv_transfer.embedded_messages import StoreAddress
from tune.engine.runtime.children import KV_STORE, ChildProcess, EventHandler, ProcessEnvironment
from tune.engine.runtime.messages import LaunchArgs
from tune.engine.runtime.wire import Wire


class EmbeddedStore:
    """The parent's handle on an embedded KV store: it owns the listening socket, and spawns processes to serve it.

    So `url` is valid at once and stays so through restarts. While no process runs, connections wait.
    On one machine the wire's private folder guards the socket. Between machines a random password does, which only
    the engines are told. That traffic is not encrypted: CURVE takes several times the CPU of the transfer itself.
    """

    def __init__(self, wire: Wire) -> None:
        self._wire = wire
        self._name = f"store-{secrets.token_hex(2)}"
        if wire.host:
            self._socket = socket.create_server((wire.host, 0))
            _, port = self._socket.getsockname()
            address = StoreAddress(f"tcp://{wire.host}:{port}", password=secrets.token_hex(16))
        else:
            self._socket = socket.socket(socket.AF_UNIX)
            self._socket.bind(f"{wire.folder}/{self._name}")
            self._socket.listen()
            address = StoreAddress(wire.local_address(self._name))
        self._socket.setblocking(False)  # as ZMQ expects of a socket that it is given
        self.url = address.url

    def spawn(
        self, config: EngineConfig, surroundings: ProcessEnvironment | None, listener: EventHandler
    ) -> ChildProcess:
        config_json = config.with_store_at(self.url).model_dump_json()
        launch = LaunchArgs(config_json=config_json, wire=self._wire, listener_fd=self._socket.fileno())
        return ChildProcess(KV_STORE, launch, listener, surroundings)

    def close(self) -> None:
        self._socket.close()
        self._wire.remove(self._name)
