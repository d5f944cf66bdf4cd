import shlex
import shutil

import pytest
from released.sample_machine import SAMPLES, sample_machine

from tune import cli


@pytest.fixture(autouse=True)
def _among_the_samples(_empty_folder_and_home, tmp_path):
    """Each test has its own copy of the samples as its working directory."""
    shutil.copytree(SAMPLES, tmp_path, dirs_exist_ok=True)


@pytest.fixture
def tune(capsys):
    """Runs a command in this process, as on the samples' machine. It has to succeed. Returns its `out` and `err`."""

    def run(command):
        capsys.readouterr()
        with sample_machine():
            exit_code = cli.app(shlex.split(command), prog_name="tune", standalone_mode=False)
        printed = capsys.readouterr()
        assert not exit_code, printed.err
        return printed

    return run
