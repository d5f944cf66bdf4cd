"""The API server's process, which accepts on a socket that its supervisor holds."""

import gc
import os
import socket

import uvicorn

from tune.engine.config import EngineConfig, ServerConfig
from tune.engine.frontend.streams import Frontend
from tune.engine.frontend.tokenizer import Tokenizer
from tune.engine.process import Launch, Parent
from tune.engine.server.app import create_app


def main(launch: Launch, parent: Parent) -> None:
    assert launch.server_json is not None and launch.listener_fd is not None
    config = EngineConfig.model_validate_json(launch.config_json)
    frontend = Frontend(config, Tokenizer(config.model, launch.folder), launch.core_address)
    app = create_app(frontend, ServerConfig.model_validate_json(launch.server_json), os.environ.get("TUNE_API_KEY"))
    settings = uvicorn.Config(
        app,
        loop="uvloop",
        http="httptools",
        ws="none",
        lifespan="off",
        log_level="warning",
        access_log=False,
        timeout_keep_alive=75,  # longer than the common clients keep an idle connection, so that they close first
        timeout_graceful_shutdown=2,
    )
    settings.load()
    gc.freeze()  # a full collection over transformers' objects would stall every stream
    parent.ready(frontend.info)
    uvicorn.Server(settings).run([socket.socket(fileno=launch.listener_fd)])
