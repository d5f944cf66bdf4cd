"""A replica's own logic, with stand-ins for its processes."""

import queue
import shutil
from contextlib import closing, contextmanager

import pytest

from support.commands import eventually
from tune.engine import ConfigError, EngineError
from tune.engine.protocol import EngineInfo, EngineLoad, LocalRank
from tune.engine.runtime.children import ENGINE, Ended, Printed, make_socket_folder
from tune.engine.runtime.coordinator import Coordinator
from tune.engine.runtime.messages import Drain, LoadReport, ProcessFault, Ready, Rendezvous
from tune.engine.runtime.nodes import LaunchContext
from tune.engine.runtime.replica import Replica
from tune.engine.runtime.wire import Wire
from tune.tuner.recipe import files

INFO = EngineInfo(
    backend="none", dtype="none", vocab_size=1, max_model_len=1, num_blocks=1, block_size=1, cache_bytes=1
)


class FakeProcess:
    """A process that records what it is told, and reports what a test says."""

    def __init__(self, role, on_event):
        self.role = role
        self.report = on_event
        self.told = []
        self.has_ended = False

    def tell(self, message):
        self.told.append(message)

    def end(self, error, fault=None):
        if not self.has_ended:
            self.has_ended = True
            self.report(Ended(error, fault))

    def kill(self):
        self.end(EngineError("killed"))


class FakeMachine:
    """A launcher and its only node. It runs a replica with a core and two workers."""

    def __init__(self, wire, coordinator):
        self.wire = wire
        self.coordinator = coordinator
        self.processes = []
        self.events = queue.SimpleQueue()
        config = files.load(["a/b", "parallel.tensor=2"]).recipe.engine
        self.replica = Replica(LaunchContext(config, None), 0, "decode", self, coordinator, self.events.put)
        eventually(lambda: len(self.processes) == 3)
        self.core, *self.workers = self.processes
        assert self.core.role == ENGINE

    @contextmanager
    def place(self, *_):
        yield [(self, LocalRank(rank, 2)) for rank in range(2)]

    def start(self, role, _launch, _context, on_event):
        self.processes.append(FakeProcess(role, on_event))
        return self.processes[-1]

    def next_event(self, timeout_s=10):
        return self.events.get(timeout=timeout_s)


@pytest.fixture
def machine():
    wire = Wire(make_socket_folder())
    with closing(Coordinator(wire, "replicas")) as coordinator:
        machine = FakeMachine(wire, coordinator)
        yield machine
        machine.replica.kill()
    shutil.rmtree(wire.folder)


def test_workers_learn_their_cores_address_and_the_ready_replica_is_published(machine):
    machine.core.report(Rendezvous("for workers"))
    machine.core.report(Ready(INFO, ("for frontends",)))
    assert machine.next_event() == Ready(INFO, ("for frontends",))
    assert [each.told for each in machine.processes] == [[], [Rendezvous("for workers")], [Rendezvous("for workers")]]
    assert [member.address for member in machine.coordinator.members] == ["for frontends"]


def test_a_workers_output_and_fault_say_which_worker_and_all_processes_end(machine):
    machine.core.report(Ready(INFO, ("address",)))
    machine.next_event()
    machine.workers[0].report(Printed("hello"))
    assert machine.next_event() == Printed("worker 0: hello")

    machine.workers[1].end(EngineError("worded in any way"), ProcessFault("exited with code 3"))
    assert str(machine.next_event().error) == "worker 1 exited with code 3"
    assert all(each.has_ended for each in machine.processes)
    assert machine.coordinator.members == []


def test_an_error_that_is_no_fault_of_the_process_is_passed_on_as_it_is(machine):
    error = ConfigError("the worker count is wrong")
    machine.workers[1].end(error)
    assert machine.next_event().error is error


def test_a_draining_replica_ends_only_once_it_is_idle(machine):
    machine.core.report(Ready(INFO, ("address",)))
    machine.next_event()
    machine.core.report(LoadReport(EngineLoad(running=1), 1))
    machine.replica.tell(Drain(grace_s=60))
    with pytest.raises(queue.Empty):
        machine.next_event(timeout_s=0.8)  # an idle one would have ended by now
    assert [member.is_draining for member in machine.coordinator.members] == [True]

    machine.core.report(LoadReport(EngineLoad(running=0), 1))
    assert "drained" in str(machine.next_event().error)
