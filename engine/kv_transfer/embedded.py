"""Starts the embedded KV service, on a socket that outlives its process."""

import secrets
import socket
from urllib.parse import quote

from tune.engine.config.schema import EngineConfig
from tune.engine.runtime.children import KV_STORE, Child, Listener, Surroundings
from tune.engine.runtime.messages import Launch
from tune.engine.runtime.wire import Wire


class EmbeddedStore:
    """On one machine the wire's folder guards it, and between machines a password that only the engines are told."""

    def __init__(self, wire: Wire) -> None:
        self._wire, self._name = wire, f"store-{secrets.token_hex(2)}"
        if wire.host:
            self._listener = socket.create_server((wire.host, 0))
            self.url = f"redis://:{secrets.token_hex(16)}@{wire.host}:{self._listener.getsockname()[1]}"
        else:
            self._listener, self.url = socket.socket(socket.AF_UNIX), f"unix://{quote(wire.folder)}/{self._name}"
            self._listener.bind(f"{wire.folder}/{self._name}")
            self._listener.listen()

    def spawn(self, config: EngineConfig, surroundings: Surroundings | None, listener: Listener) -> Child:
        config_json = config.with_store_at(self.url).model_dump_json()
        launch = Launch(config_json, wire=self._wire, listener_fd=self._listener.fileno())
        return Child(KV_STORE, launch, listener, surroundings)

    def close(self) -> None:
        self._listener.close()
        self._wire.remove(self._name)
