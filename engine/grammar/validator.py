"""Compiles each new grammar in a throwaway process first, where a crash does no harm.

llguidance overflows the stack on a long chain of rules or references, and takes minutes over some
small grammars. So a helper process holds the vocabulary and forks once for each grammar. The fork has
a time limit and an eighth of the usual stack; what it survives is safe to compile beside the core.
"""

import contextlib
import os
import resource
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import weakref

import msgspec
from llguidance import LLTokenizer

from tune.engine.errors import RequestError
from tune.engine.grammar.matcher import build
from tune.engine.grammar.vocabulary import GrammarVocabulary

MAX_COMPILE_CPU_S = 3
_STACK_BYTES = 1 << 20


class GrammarValidator:
    """A client of the helper process that tries grammars. Threads may share it.

    The helper exits when its connection closes, so it never outlives this process.
    """

    def __init__(self, vocabulary: GrammarVocabulary) -> None:
        self._connection, theirs = socket.socketpair()
        with theirs, tempfile.TemporaryFile() as file:
            file.write(msgspec.msgpack.encode(vocabulary))
            file.seek(0)
            command = [sys.executable, "-P", "-m", __name__, str(file.fileno())]
            self._helper = subprocess.Popen(
                command,
                pass_fds=[file.fileno()],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
        weakref.finalize(self, _stop, self._connection, self._helper)

    @property
    def alive(self) -> bool:
        return self._helper.poll() is None

    def validate(self, source: str) -> None:
        """Raises RequestError unless the grammar compiles."""
        mine, theirs = socket.socketpair()
        verdict = b""
        with mine, contextlib.suppress(OSError):
            with theirs:
                socket.send_fds(self._connection, [b"?"], [theirs.fileno()])
            mine.sendall(source.encode())
            mine.shutdown(socket.SHUT_WR)
            verdict = _read_all(mine)
        if not verdict:
            raise RequestError(
                None, f"is too complex: it nests too deeply, or takes over {MAX_COMPILE_CPU_S} s to compile"
            )
        problem = msgspec.json.decode(verdict)
        if problem:
            raise RequestError(None, problem)


def _stop(connection: socket.socket, helper: subprocess.Popen[bytes]) -> None:
    connection.close()
    helper.kill()
    helper.wait()


def _read_all(connection: socket.socket) -> bytes:
    return b"".join(iter(lambda: connection.recv(1 << 16), b""))


def _try_grammar(tokenizer: LLTokenizer, connection: socket.socket) -> None:
    """Reads a grammar, and answers with null if it compiles or else with the reason. A crash answers nothing."""
    problem = None
    try:
        build(tokenizer, _read_all(connection).decode())
    except RequestError as error:
        problem = str(error)
    connection.sendall(msgspec.json.encode(problem))


def _serve(tokenizer: LLTokenizer, client: socket.socket) -> None:
    """Runs the helper. For each grammar the client sends a socket, which a fork then serves."""
    os.nice(5)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # forks need no reaping
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    threading.stack_size(_STACK_BYTES)
    while True:
        _, descriptors, _, _ = socket.recv_fds(client, 1, 1)
        if not descriptors:
            return
        with socket.socket(fileno=descriptors[0]) as connection:
            if os.fork() == 0:
                resource.setrlimit(resource.RLIMIT_CPU, (MAX_COMPILE_CPU_S, MAX_COMPILE_CPU_S))
                trial = threading.Thread(target=_try_grammar, args=(tokenizer, connection))
                trial.start()
                trial.join()
                os._exit(0)


if __name__ == "__main__":
    with open(int(sys.argv[1]), "rb") as given:
        loaded = msgspec.msgpack.decode(given.read(), type=GrammarVocabulary).load().tokenizer
    _serve(loaded, socket.socket(fileno=0))
