"""A supervisor in the background. Run as a module, it is that process.

The desired state reaches it through a pipe, so that the API key is in neither its arguments nor its environment.
"""

import contextlib
import os
import subprocess
import sys
import traceback
from collections.abc import Callable

import msgspec

from tune.engine.errors import ConfigError, EngineError, Failure
from tune.engine.runtime.children import SECRETS
from tune.tuner.deploy.registry import control, log
from tune.tuner.deploy.registry.control import ControlReply, DesiredState, Done, Notice
from tune.tuner.storage import home as state


def start(name: str, desired: DesiredState, on_notice: Callable[[Notice], None]) -> Done:
    """Starts a supervisor, and returns once its deployment is ready. Ctrl-C until then stops it."""
    environment = {key: value for key, value in os.environ.items() if key not in SECRETS}
    process = subprocess.Popen(
        [sys.executable, "-P", "-m", __name__, name],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        env=environment | {"TUNE_HOME": str(state.home())},
        start_new_session=True,
    )
    assert process.stdin and process.stdout
    try:
        with contextlib.suppress(BrokenPipeError), process.stdin:
            process.stdin.write(control.encode_line(desired))
        with process.stdout:
            done = control.read_replies(process.stdout, on_notice)
        if not done:
            raise EngineError(f"{name} was stopped before it was ready; see {log.file_of(name)}")
    except BaseException:
        process.terminate()
        process.wait()
        raise
    process.returncode = 0  # otherwise Popen would warn that it still runs
    return done


def _main(name: str) -> None:
    from tune.tuner.deploy.supervisor.supervisor import supervise

    def reply(message: ControlReply) -> None:
        with contextlib.suppress(OSError):  # the command has returned
            os.write(1, control.encode_line(message))

    try:
        desired = msgspec.json.decode(sys.stdin.buffer.readline(), type=DesiredState)
        supervise(desired, reply, prints_log=False)
    except (ConfigError, EngineError) as error:
        reply(Failure.of(error))
    except Exception:  # a bug: there is no stderr, so the traceback goes to the command and the log
        reply(Failure.of(EngineError(traceback.format_exc())))
        with log.file_of(name).open("a") as file:
            traceback.print_exc(file=file)


if __name__ == "__main__":
    _main(sys.argv[1])
