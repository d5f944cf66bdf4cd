"""Wires a core to its workers. Neither imports the other, and only a core with its worker inside loads torch."""

import weakref
from collections.abc import Callable
from pathlib import Path

from tune.engine.config.schema import EngineConfig
from tune.engine.core.draft_lengths import DraftLengths, StepTimes
from tune.engine.core.loop import Core
from tune.engine.core.speculation import Proposer, Speculation
from tune.engine.executor.parallel import ParallelExecutor
from tune.engine.launch.local_engine import LocalEngine
from tune.engine.models.loading import hub
from tune.engine.models.spec.sharding import shards_of
from tune.engine.protocol import Connector, Drafter, EngineInfo, Executor
from tune.engine.runtime.children import WORKER
from tune.engine.runtime.messages import Launch, Meet
from tune.engine.runtime.nodes import places
from tune.engine.runtime.placement import Seated
from tune.engine.speculative.draft_model import DraftModelProposer
from tune.engine.speculative.heads import HeadsProposer
from tune.engine.speculative.ngram import NgramProposer
from tune.engine.worker.timing import time_drafting, time_verifying

Report = Callable[[str], None]


def build_core(config: EngineConfig, folder: Path | None, report: Report, seated: Seated | None = None) -> Core:
    """Loads the model from `folder`, as hub.locate gave it, and tells `report` how far it has come."""
    if config.parallel.workers > 1:
        executor = _with_own_workers(config, folder)
        return core_over(config, executor, executor.drafter, executor.connector, report)
    from tune.engine.executor.inline import InlineExecutor
    from tune.engine.worker.startup import Peers, start_worker

    peers = Peers(0, seated.neighbours, seated.notes) if seated else None
    worker = start_worker(config, folder, report, peers=peers)
    inline = InlineExecutor(worker, config.device.async_scheduling)
    return core_over(config, inline, worker.drafter, worker.connector, report)


def core_over(
    config: EngineConfig, executor: Executor, drafter: Drafter | None, connector: Connector | None, report: Report
) -> Core:
    if (settings := config.speculative).method == "none":
        return Core(config, executor, None, connector)
    lengths = DraftLengths(None)
    if settings.adaptive:
        report("Timing steps with drafts")
        lengths = DraftLengths(StepTimes(*time_verifying(executor, config)), StepTimes(*time_drafting(drafter, config)))
    speculation = Speculation(_proposer(config, executor.info, drafter), lengths, settings.most_drafts)
    return Core(config, executor, speculation, connector)


def _with_own_workers(config: EngineConfig, folder: Path | None) -> ParallelExecutor:
    """They end when the executor is collected."""
    shards_of(config, hub.model_spec(config.model, folder))  # refuses before anything is started
    family = LocalEngine(config, folder)

    def start(meet: Meet) -> None:
        for rank, place in enumerate(places(config.slots)[0]):
            family.start(WORKER, Launch(config.model_dump_json(), rank=rank, seat=place.seat)).tell(meet)

    try:
        executor = ParallelExecutor(config, family.wire, "core", start, family.check)
    except BaseException:
        family.stop()
        raise
    weakref.finalize(executor, family.stop)
    return executor


def _proposer(config: EngineConfig, info: EngineInfo, drafter: Drafter | None) -> Proposer:
    settings = config.speculative
    if not drafter:
        return NgramProposer(settings.prompt_lookup_min, settings.prompt_lookup_max)
    return DraftModelProposer(config, info, drafter) if settings.method == "draft" else HeadsProposer(settings, drafter)
