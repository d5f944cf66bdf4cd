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


def shared_folder(wire: Wire, coordinator_name: str) -> str:
    """Returns the folder of the files through which a port's API servers share their counts."""
    return f"{wire.folder}/{coordinator_name}-servers"


def start_api_server(
    origin: Origin,
    wire: Wire,
    coordinator_name: str,
    server: ServerConfig,
    listening: socket.socket,
    serving: Serving,
    rank: int,
    listener: Listener,
) -> Child:
    """Starts API server number `rank`, which accepts on `listening` and learns of replicas from a coordinator.

    If `origin` has surroundings, there is a supervisor that replaces lost replicas, so requests wait for that.
    """
    folder = shared_folder(wire, coordinator_name)
    os.makedirs(folder, exist_ok=True)
    given = origin.surroundings or Surroundings(os.environ, is_heard=False)
    environment = {name: value for name, value in given.environment.items() if name != SHARED_METRICS_VARIABLE}
    if server.api_servers > 1:
        environment[SHARED_METRICS_VARIABLE] = folder
    launch = Launch(
        config_json=serving.config_json,
        name=coordinator_name,
        rank=rank,
        wire=wire,
        model_folder=origin.model_folder,
        server_json=server.model_dump_json(),
        listener_fd=listening.fileno(),
        serving=serving,
        resumes=origin.surroundings is not None,
    )
    return Child(API_SERVER, launch, listener, replace(given, environment=environment))
