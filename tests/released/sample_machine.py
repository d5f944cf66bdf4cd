"""Runs `tune` as on the machine of the samples. As a script, it takes the command's arguments.

Certificates, studies and calibrations are tied to the hardware and to tune's version. Both are fixed here, when the
samples are made and when they are opened, so that the samples apply on any machine.
"""

import importlib.metadata
import os
import shlex
import signal
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

SAMPLES = Path(__file__).parent / "samples"
_SLOT_SERVER = Path(__file__).parents[1] / "support/slot_server.py"


@contextmanager
def sample_machine():
    from tune.kernels import host

    version = importlib.metadata.version
    with (
        mock.patch.object(host, "processor_name", lambda: "a sample processor"),
        mock.patch.object(host, "usable_cores", lambda: 2),
        mock.patch.object(host, "total_memory_bytes", lambda: 16 << 30),
        mock.patch("importlib.metadata.version", lambda name: "0.1.0" if name == "tune-serve" else version(name)),
    ):
        yield


def write_server_script():
    """Writes the program that external.yaml runs. The script keeps paths out of the recipe, which is fingerprinted."""
    server = shlex.join([sys.executable, str(_SLOT_SERVER)])
    Path("serve.sh").write_text(f'ANSWER_S=${{SLOWED_ANSWER_S:-$3}} exec {server} "$1" "$2"\n')


def run_command(command, interrupt_at=None, env=None, script=__file__):
    """Runs a command in a new process, and presses Ctrl-C once `interrupt_at` holds for its progress so far."""
    arguments = [sys.executable, script, *shlex.split(command)]
    progress = ""
    with tempfile.TemporaryFile("w+") as stdout:
        environment = os.environ | (env or {})
        with subprocess.Popen(arguments, stdout=stdout, stderr=subprocess.PIPE, text=True, env=environment) as process:
            for line in process.stderr:
                progress += line
                if interrupt_at and interrupt_at(progress):
                    process.send_signal(signal.SIGINT)
                    interrupt_at = None
        stdout.seek(0)
        return subprocess.CompletedProcess(arguments, process.returncode, stdout.read(), progress)


if __name__ == "__main__":
    from tune.cli import main
    from tune.tuner.trial.outside_load import OutsideLoad

    # These commands are judged by what they resume and write, so they need not wait for a quiet machine.
    with sample_machine(), mock.patch.object(OutsideLoad, "share", lambda _: 0.0):
        main()
