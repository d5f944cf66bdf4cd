"""A watchdog process that runs an external server, and stops it when its own stdin closes.

So the server ends when tune does, however that is. This file is run as a script, and imports nothing of tune.
"""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import threading
import time

# The orders on its stdin, a byte each.
TERMINATE = b"t"  # send SIGTERM
STOP = b"s"  # send SIGTERM, and SIGKILL after the timeout; the end of stdin does the same
STOP_TIMEOUT_S = 5.0


def main(socket_folder: str, command: list[str]) -> int:
    """Returns the command's exit code as a shell would. If tune has died, it removes tune's `socket_folder`."""
    try:
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, process_group=0)
    except OSError as error:
        print(f"cannot run {command[0]}: {error.strerror}", file=sys.stderr)
        return 127

    def signal_group(number: int) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, number)

    def handle_orders() -> None:
        while (order := os.read(0, 1)) == TERMINATE:
            signal_group(signal.SIGTERM)
        is_orphaned = not order
        if is_orphaned and socket_folder:
            shutil.rmtree(socket_folder, ignore_errors=True)
        signal_group(signal.SIGTERM)
        time.sleep(STOP_TIMEOUT_S)
        signal_group(signal.SIGKILL)

    threading.Thread(target=handle_orders, daemon=True).start()
    code = process.wait()
    signal_group(signal.SIGKILL)  # any workers that it has left
    return code if code >= 0 else 128 - code


if __name__ == "__main__":
    sys.exit(main(sys.argv[1], sys.argv[2:]))
