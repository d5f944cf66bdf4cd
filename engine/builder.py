"""Wires a core to its workers. Neither imports the other."""

from collections.abc import Callable
from pathlib import Path

from tune.engine.config import EngineConfig
from tune.engine.core.loop import Core
from tune.engine.core.pacing import Pacer, Times
from tune.engine.core.speculation import Proposer, Speculation
from tune.engine.executor.inline import InlineExecutor
from tune.engine.speculative.draft_model import DraftModelProposer
from tune.engine.speculative.heads import HeadsProposer
from tune.engine.speculative.ngram import NgramProposer
from tune.engine.worker.assembly import Worker
from tune.engine.worker.rehearsal import time_drafting, time_verifying
from tune.engine.worker.startup import start_worker


def build_core(config: EngineConfig, folder: Path | None, report: Callable[[str], None]) -> Core:
    """Loads the model from `folder`, as hub.locate gave it, and tells `report` how far it has come."""
    worker, settings = start_worker(config, folder, report), config.speculative
    executor = InlineExecutor(worker.runner, config.device.async_scheduling)
    if settings.method == "none":
        return Core(config, executor)
    pacer = Pacer(None)
    if settings.adaptive:
        report("Timing steps with drafts")
        pacer = Pacer(Times(*time_verifying(worker, config)), Times(*time_drafting(worker, config)))
    return Core(config, executor, Speculation(_proposer(config, worker), pacer, settings.most_drafts))


def _proposer(config: EngineConfig, worker: Worker) -> Proposer:
    settings = config.speculative
    if not worker.drafter:
        return NgramProposer(settings.prompt_lookup_min, settings.prompt_lookup_max)
    if settings.method == "draft":
        return DraftModelProposer(config, worker.runner.info, worker.drafter, worker.draft_context_len)
    return HeadsProposer(settings, worker.drafter)
