"""A forked command, which most tests run, behaves as the installed program does."""

import socket
import subprocess
from pathlib import Path

import pytest

from support.commands import tune, tune_executable


@pytest.mark.parametrize(
    ("arguments", "exit_code"), [(["--help"], 0), (["ps", "--json"], 0), (["validate"], 0), (["plan", "no.key=1"], 2)]
)
def test_a_fork_answers_as_the_executable_does(arguments, exit_code):
    Path("recipe.yaml").write_text("model:\n  name: owner/model\n  revision: ${CHOSEN}\n")
    env = {"CHOSEN": "chosen", "COLUMNS": "70"}
    forked = tune(*arguments, env=env)
    real = tune_executable(*arguments, env=env)
    assert forked.args[0] == "tune", "it was not forked"
    assert (forked.returncode, forked.stdout, forked.stderr) == (exit_code, real.stdout, real.stderr)
    assert real.returncode == exit_code


def test_a_variable_that_is_read_at_the_start_gets_a_new_interpreter():
    assert "import time:" in tune("--version", env={"PYTHONPROFILEIMPORTTIME": "1"}).stderr


def test_a_command_that_hangs_is_ended():
    with socket.create_server(("127.0.0.1", 0)) as silent, pytest.raises(subprocess.TimeoutExpired):
        tune("bench", "serve", "--base-url", f"http://127.0.0.1:{silent.getsockname()[1]}", timeout=0.5)
