"""Runs a command for as long as its own input stays open, so that the command ends when tune does, however that is."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import threading

# On its input: send SIGTERM; or do so, and after a while SIGKILL, as the end of the input does.
TERMINATE, STOP = b"t", b"s"
STOP_TIMEOUT_S = 5.0


def main(socket_folder: str, command: list[str]) -> int:
    """Returns the exit code as a shell would."""
    try:
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, process_group=0)
    except OSError as error:
        print(f"cannot run {command[0]}: {error.strerror}", file=sys.stderr)
        return 127

    def signal_group(number: int) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, number)

    def stop_with_parent() -> None:
        while (order := os.read(0, 1)) == TERMINATE:
            signal_group(signal.SIGTERM)
        if socket_folder and not order:
            shutil.rmtree(socket_folder, ignore_errors=True)
        signal_group(signal.SIGTERM)
        threading.Event().wait(STOP_TIMEOUT_S)
        signal_group(signal.SIGKILL)

    threading.Thread(target=stop_with_parent, daemon=True).start()
    code = process.wait()
    signal_group(signal.SIGKILL)  # its workers
    return code if code >= 0 else 128 - code


if __name__ == "__main__":
    sys.exit(main(sys.argv[1], sys.argv[2:]))
