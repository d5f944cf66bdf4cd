"""A supervisor in the background. Run as a module, it is that process.

What is wanted goes to it through a pipe, so that the API key is in neither its arguments nor its environment.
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
from tune.tuner.deploy.registry.control import Done, Reply, Said, Wanted
from tune.tuner.storage import home as state


def start(name: str, wanted: Wanted, hear: Callable[[Said], None]) -> Done:
    """Returns once it is ready. Ctrl-C until then stops it."""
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
            process.stdin.write(control.line_of(wanted))
        with process.stdout:
            if not (done := control.follow(process.stdout, hear)):
                raise EngineError(f"{name} was stopped before it was ready; see {log.file_of(name)}")
    except BaseException:
        process.terminate()
        process.wait()
        raise
    process.returncode = 0  # or Popen would warn that it still runs
    return done


def _main(name: str) -> None:
    from tune.tuner.deploy.supervisor.supervisor import supervise

    def tell(reply: Reply) -> None:
        with contextlib.suppress(OSError):  # the command has returned
            os.write(1, control.line_of(reply))

    try:
        supervise(msgspec.json.decode(sys.stdin.buffer.readline(), type=Wanted), tell, prints_log=False)
    except (ConfigError, EngineError) as error:
        tell(Failure.of(error))
    except Exception:
        tell(Failure.of(EngineError(traceback.format_exc())))
        with log.file_of(name).open("a") as file:
            traceback.print_exc(file=file)


if __name__ == "__main__":
    _main(sys.argv[1])
