"""Starts one of the API servers that share a listening socket."""

import os
import socket
from dataclasses import replace

from tune.engine.config.schema import ServerConfig
from tune.engine.runtime.children import API_SERVER, Child, Listener, Surroundings
from tune.engine.runtime.messages import Launch, Serving
from tune.engine.runtime.nodes import Origin
from tune.engine.runtime.wire import Wire

SHARED_METRICS_VARIABLE = "PROMETHEUS_MULTIPROC_DIR"  # prometheus_client reads it on import


def shared_folder(wire: Wire, roster_name: str) -> str:
    return f"{wire.folder}/{roster_name}-servers"


def start_api_server(
    origin: Origin,
    wire: Wire,
    roster_name: str,
    server: ServerConfig,
    listening: socket.socket,
    serving: Serving,
    rank: int,
    listener: Listener,
) -> Child:
    """Where `origin` has surroundings, a supervisor replaces lost replicas."""
    os.makedirs(folder := shared_folder(wire, roster_name), exist_ok=True)
    given = origin.surroundings or Surroundings(os.environ, is_heard=False)
    environment = {name: value for name, value in given.environment.items() if name != SHARED_METRICS_VARIABLE}
    environment |= {SHARED_METRICS_VARIABLE: folder} if server.api_servers > 1 else {}
    launch = Launch(
        serving.config_json,
        roster_name,
        rank,
        wire=wire,
        model_folder=origin.model_folder,
        server_json=server.model_dump_json(),
        listener_fd=listening.fileno(),
        serving=serving,
        resumes=origin.surroundings is not None,
    )
    return Child(API_SERVER, launch, listener, replace(given, environment=environment))
