import tempfile
from pathlib import Path

import pytest

from tune.tuner.deploy.registry import records as registry


@pytest.fixture
def temporary(monkeypatch):
    """The TMPDIR under which a command keeps its sockets. The path of pytest's own is too long for a socket."""
    with tempfile.TemporaryDirectory() as folder:
        monkeypatch.setenv("TMPDIR", folder)
        yield Path(folder)


@pytest.fixture(autouse=True)
def _no_deployment_outlives_its_test(_empty_folder_and_home):
    yield
    for record in registry.running(or_starting=True):
        registry.stop(record, at_once=True)
