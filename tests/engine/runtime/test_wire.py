"""A core between machines serves only peers that have the secret, and survives malformed messages."""

import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import msgspec
import pytest
import zmq

from tune.engine import LLM
from tune.engine.grammar.compiler import Compiler
from tune.engine.launch.core_driver import CoreDriver
from tune.engine.launch.mailbox import Mailbox
from tune.engine.protocol import CoreOutputs, NewRequest
from tune.engine.runtime.wire import SharedSocket, Wire, _key_pair, key_of, watch

WIRE = Wire("", "127.0.0.1", key_of("the right one"))


@pytest.fixture
def address(tiny):
    core = LLM(tiny, cache_memory="1MiB").core
    stopping = threading.Event()
    listening = WIRE.socket(zmq.ROUTER)
    address = WIRE.listen(listening, "core")
    mailbox = Mailbox()
    mailbox.open(listening)
    driver = CoreDriver(core, Compiler(None, core.info.vocab_size), mailbox)

    def run():
        while not stopping.is_set():
            driver.run_once()

    thread = threading.Thread(target=run)
    thread.start()
    yield address
    stopping.set()
    thread.join()


def ask(peer, max_tokens=1, timeout_ms=10_000):
    peer.send(msgspec.msgpack.encode(NewRequest("a", [5, 6], max_tokens)))
    while peer.poll(timeout_ms):
        if tokens := msgspec.msgpack.decode(peer.recv(), type=CoreOutputs).tokens:
            return tokens[0]
    return None


def is_served(peer):
    peer.sndtimeo = 500
    try:
        return ask(peer, timeout_ms=500) is not None
    except zmq.Again:  # it has been disconnected
        return False


def test_only_a_peer_with_the_secret_is_served(address):
    wrong = Wire("", "127.0.0.1", key_of("another"))
    with wrong.socket(zmq.DEALER) as other, wrong.socket(zmq.DEALER) as plain, wrong.socket(zmq.DEALER) as insider:
        wrong.connect(other, address)
        plain.connect(address)
        # The server's public key alone is not enough.
        insider.curve_publickey, insider.curve_secretkey = zmq.curve_keypair()
        insider.curve_serverkey = _key_pair(WIRE.key, b"server")[0]
        insider.connect(address)
        with ThreadPoolExecutor() as pool:
            assert list(pool.map(is_served, (other, plain, insider))) == [False] * 3
    with WIRE.connect(WIRE.socket(zmq.DEALER), address) as peer:
        assert len(ask(peer).token_ids) == 1


def test_malformed_frames_are_dropped_and_service_goes_on(address, capfd):
    with socket.create_connection(("127.0.0.1", int(address.rpartition(":")[2]))) as raw:
        raw.sendall(b"GET / HTTP/1.1\r\n\r\n" * 50)
    with WIRE.connect(WIRE.socket(zmq.DEALER), address) as peer:
        for frames in (
            [b""],
            [b"\xc1"],
            [b"a", b"b"],
            [msgspec.msgpack.encode({"type": "NewRequest", "request_id": 1})],
        ):
            peer.send_multipart(frames)
        assert "would wait forever" in ask(peer, max_tokens=10**6).request_error
        assert len(ask(peer).token_ids) == 1
    assert "Dropped malformed message 4" in capfd.readouterr().err


def test_closing_a_watched_socket_in_its_handshake_does_not_stop_the_others(tmp_path):
    wire = Wire(str(tmp_path), "127.0.0.1", key_of("a secret for this test alone"))
    with wire.socket(zmq.ROUTER) as server:
        address = wire.listen(server, "server")
        for attempt in range(600):
            client = wire.socket(zmq.DEALER)
            with watch(client, zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED):
                shared = SharedSocket(wire.connect(client, address), lambda _: None)
                time.sleep(attempt % 20 * 1e-4)
                shared.close()
        with wire.connect(wire.socket(zmq.DEALER), address) as client:
            client.send(b"still here")
            assert server.poll(10_000)
