"""The released manual's commands that take minutes in all. pytest runs this file only when it is given its name."""

import pytest
from released.manual_sessions import LONG_SESSIONS, link_model, run_session, write_inputs

from support.families import save_family


@pytest.mark.parametrize("name", LONG_SESSIONS)
def test_a_session_of_the_manual_runs(name, repository, monkeypatch, tmp_path):
    write_inputs(repository, monkeypatch)
    save_family(tmp_path / "bert", "bert")
    link_model("sentence-transformers/all-MiniLM-L6-v2", "bert")
    run_session(LONG_SESSIONS[name])
