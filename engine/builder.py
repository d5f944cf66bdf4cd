"""Wires a core to its workers. Neither imports the other."""

from collections.abc import Callable
from pathlib import Path

from tune.engine.config import EngineConfig
from tune.engine.core.loop import Core
from tune.engine.executor.inline import InlineExecutor
from tune.engine.worker.startup import start_runner


def build_core(config: EngineConfig, folder: Path | None, report: Callable[[str], None]) -> Core:
    """Loads the model from `folder`, as hub.locate gave it, and tells `report` how far it has come."""
    return Core(config, InlineExecutor(start_runner(config, folder, report), config.device.async_scheduling))
