"""The main loop of a core's process, around a core that only records what it is told."""

from types import SimpleNamespace

import pytest

from tune.engine.launch.core_driver import CoreDriver
from tune.engine.protocol import Abort, EngineLoad, Grammar, LogitsRules, NewRequest


@pytest.mark.parametrize("ending", [Abort("a"), None], ids=["aborted", "its frontend is gone"])
def test_a_request_that_ends_while_its_grammar_compiles_gives_up_its_lease(ending):
    handled = []
    core = SimpleNamespace(
        load=EngineLoad(), has_work=False, launched=[], step=list, tell_time=lambda _: None, handle=handled.append
    )
    slow_compiler = SimpleNamespace(submit=lambda grammar: SimpleNamespace(ready=lambda: False))
    request = NewRequest("a", [1, 2], 4, rules=LogitsRules(grammar=Grammar("", (0,))), lease="kept")
    deliveries = [(b"frontend", request), (b"frontend", ending)]
    mailbox = SimpleNamespace(take=lambda wait_s: [deliveries.pop(0)], send=lambda peer, message: None)
    driver = CoreDriver(core, slow_compiler, mailbox)
    driver.run_once()
    assert handled == []
    driver.run_once()
    assert handled == [Abort("a", "kept")]
