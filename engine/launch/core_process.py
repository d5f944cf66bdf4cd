"""The core's own process."""

import threading

import zmq

from tune.engine.config.schema import EngineConfig
from tune.engine.core.loop import Core
from tune.engine.executor.lockstep import Lockstep, WaveCoordinator
from tune.engine.executor.parallel import ParallelExecutor
from tune.engine.grammar.compiler import Compiler
from tune.engine.launch.builder import build_core, core_over
from tune.engine.launch.core_driver import CoreDriver
from tune.engine.models.loading import tokenizer_files
from tune.engine.runtime.child_main import LONGEST_STEP_S, Parent, calm_the_collector, import_quickly
from tune.engine.runtime.messages import Launch, Meet, Ready
from tune.engine.runtime.placement import take_seat


def _join_lockstep(replicas: int, launch: Launch, parent: Parent) -> Lockstep:
    if not launch.replica:
        parent.send(Meet(WaveCoordinator(launch.wire, launch.name, replicas).address, is_for_cores=True))
    with parent.waiting():
        meet = parent.instructions.get()
    assert isinstance(meet, Meet)
    return Lockstep(launch.wire, meet.address, launch.replica, parent.turned)


def _start(config: EngineConfig, launch: Launch, parent: Parent) -> tuple[Core, ParallelExecutor | None]:
    if (parallel := config.parallel).has_worker_processes:
        lockstep = _join_lockstep(parallel.in_lockstep, launch, parent) if parallel.in_lockstep > 1 else None
        executor = ParallelExecutor(config, launch.wire, launch.name, parent.send, parent.turned, lockstep)
        return core_over(config, executor, executor.drafter, executor.connector, parent.progress), executor
    seated = take_seat(config, launch.seat)
    # torch's idle threads would spin beside the kernels' own. The reference backend sets more.
    import_quickly("tune.engine.worker.startup").torch.set_num_threads(1)
    return build_core(seated.config, launch.folder, parent.progress, seated), None


def main(launch: Launch, parent: Parent) -> None:
    config = EngineConfig.model_validate_json(launch.config_json)
    tokenizer = tokenizer_files.definition(launch.folder, config.model.trust_remote_code)  # its files may change later
    core, executor = _start(config, launch, parent)
    calm_the_collector()
    address = launch.wire.listen(socket := launch.wire.socket(zmq.ROUTER), launch.name)
    driver = CoreDriver(core, Compiler(tokenizer, core.info.vocab_size), socket, executor)
    parent.ready(Ready(core.info, (address,)), LONGEST_STEP_S)
    threading.Thread(target=driver.pass_on_load, args=(parent.send,), name="load", daemon=True).start()
    while True:
        driver.turn()
        parent.turned()
