"""One contract for the folder, the embedded store, and a real Valkey or Redis."""

import os
import queue
import socket
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from urllib.parse import urlsplit

import msgspec
import psutil
import pytest
import zmq

from support.commands import eventually
from support.stores import real_redis
from tune.engine.config.schema import EngineConfig
from tune.engine.kv_transfer import entries
from tune.engine.kv_transfer.embedded import EmbeddedStore
from tune.engine.kv_transfer.embedded_messages import MAX_FRAME_BYTES, DeleteEntries, GetUsage, StoreAddress
from tune.engine.kv_transfer.store import open_store
from tune.engine.runtime.children import Ended
from tune.engine.runtime.wire import Wire, watch

VALUE = bytes(range(250)) * 4


def opened(**settings):
    offload = "shared_storage" if "path" in settings else "store"
    return open_store(EngineConfig.of("a/b", {"offload": offload, "kv_store": {"max_size": 10_500} | settings}))


class EmbeddedServer:
    """An embedded store whose process the test controls."""

    def __init__(self, store):
        self.store = store
        self.url = store.url

    def spawn(self):
        self.events = queue.SimpleQueue()
        self.child = self.store.spawn(EngineConfig.of("a/b", {}), None, self.events.put)
        self.process = psutil.Process(self.child.processes[0].pid)

    def freeze(self):
        self.process.suspend()
        eventually(lambda: self.process.status() == psutil.STATUS_STOPPED)

    def kill(self):
        self.child.kill()
        while not isinstance(self.events.get(timeout=30), Ended):
            pass


@contextmanager
def embedded(host=None):
    with tempfile.TemporaryDirectory() as folder, closing(EmbeddedStore(Wire(folder, host))) as store:
        server = EmbeddedServer(store)
        server.spawn()
        try:
            opened(url=server.url, timeout="60s").usage()
            yield server
        finally:
            server.kill()


@pytest.fixture(params=["folder", "embedded", "redis"])
def location(request):
    """The settings that say where an empty store is."""
    if request.param == "folder":
        yield {"path": "kv"}
    elif request.param == "embedded":
        with embedded("127.0.0.1") as server:
            yield {"url": server.url}
    else:
        with real_redis() as url:
            yield {"url": url}


def put_each(store, names):
    for name in names:
        store.put({name: VALUE})
        time.sleep(0.011)  # a file's clock is coarse


def test_the_least_recently_used_entries_go_first_unless_a_lease_holds_them(location):
    store = opened(**location)
    names = [f"key{n}" for n in range(14)]
    assert store.hold(names[:2], "first") == [False, False] and store.hold(names[1:2], "second") == [False]
    put_each(store, names[:10])
    assert store.get(["key2", "other"]) == [VALUE, None] and store.usage() == (10_000, 2)
    time.sleep(0.011)
    store.release("first")
    put_each(store, names[10:])
    there = store.hold(names, None)
    assert there[:6] == [False, True, True, False, False, False] and all(there[7:]) and store.usage()[0] <= 10_500
    store.delete(["key1", "other"])
    assert opened(**location).get(["key1", "key13"]) == [None, VALUE]

    store = opened(**location, lease="1s")
    store.release("second")
    names = [f"held{n}" for n in range(10)]
    store.hold(names, "forgotten")
    store.put(dict.fromkeys(names, VALUE))
    with pytest.raises(OSError, match="no room"):
        store.put({"more": VALUE})
    eventually(lambda: store.usage().leases == 0)
    store.put({"more": VALUE})
    with pytest.raises(OSError, match="no room"):
        store.put({"huge": VALUE * 11})
    assert store.get(["more"]) == [VALUE]


def test_writers_side_by_side_keep_a_folder_within_its_size_and_no_reader_sees_a_part():
    def work(seed):
        store = opened(path="kv")
        for n in range(150):
            store.put({f"key{(seed * 7 + n) % 40}": VALUE})
            assert set(store.get([f"key{k}" for k in range(40)])) <= {None, VALUE}

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    sizes = [each.stat().st_size for each in Path("kv/kv-v1/entries").glob("*/*")]
    assert 5000 <= sum(sizes) <= 10_500 and os.stat("kv/kv-v1").st_mode & 0o077 == 0


def test_the_embedded_store_serves_only_those_with_its_password_and_survives_malformed_messages(capfd):
    with embedded("127.0.0.1") as server:
        store = opened(url=server.url)
        store.put({"key": VALUE})
        address = StoreAddress.from_url(server.url)
        port = urlsplit(server.url).port
        for wrong in (server.url.replace(address.password, "guess"), f"tune://127.0.0.1:{port}"):
            with pytest.raises(OSError, match=r"password|closed") as refusal:
                opened(url=wrong).delete(["key"])
            assert address.password not in str(refusal.value)

        with Wire("").socket(zmq.DEALER) as without_login:
            hang_ups = watch(without_login, zmq.EVENT_DISCONNECTED)
            without_login.connect(address.endpoint)
            without_login.send(msgspec.msgpack.encode(DeleteEntries(["key"])))
            assert hang_ups.poll(10_000)
            without_login.disable_monitor()
            hang_ups.close()

        with socket.create_connection(("127.0.0.1", port), 30) as raw, suppress(ConnectionResetError):
            raw.sendall(b"\xff" * 2000)
            while raw.recv(100):  # until it hangs up
                pass

        with Wire("").socket(zmq.DEALER) as insider:
            insider.plain_username = b"tune"
            insider.plain_password = address.password.encode()
            insider.connect(address.endpoint)
            for frames in ([b""], [b"\xc1"], [b"a", b"b"], [msgspec.msgpack.encode({"type": "GetEntries", "keys": 1})]):
                insider.send_multipart(frames)
            insider.send(msgspec.msgpack.encode(GetUsage()))
            assert insider.poll(10_000) and msgspec.msgpack.decode(insider.recv()) == [len(VALUE), 0]
        assert store.get(["key"]) == [VALUE] and "Dropped malformed message 4" in capfd.readouterr().err


@pytest.mark.parametrize("host", [None, "127.0.0.1"], ids=["unix", "tcp"])
def test_a_client_outlasts_a_frozen_or_killed_embedded_store_and_never_waits_for_a_dead_one(host):
    with embedded(host) as server, ThreadPoolExecutor() as pool:
        patient = opened(url=server.url, timeout="60s", max_size="64MiB")
        hasty = opened(url=server.url, timeout="500ms")
        large = os.urandom(2 * MAX_FRAME_BYTES + 1)
        patient.put({"a": b"A", "b": b"B", "large": large})
        assert patient.get(["large"]) == [large] and hasty.get(["a"]) == [b"A"]

        server.freeze()
        with pytest.raises(TimeoutError):
            hasty.get(["a"])
        server.process.resume()
        patient.usage()
        assert hasty.get(["b"]) == [b"B"]  # and not the late answer

        server.freeze()
        in_flight = pool.submit(patient.get, ["a"])
        assert not wait([in_flight], 0.2).done
        server.kill()
        assert "was closed" in str(in_flight.exception(10))

        while_down = pool.submit(patient.put, {"c": b"C"})
        assert not wait([while_down], 0.1).done
        server.spawn()
        while_down.result(60)
        assert hasty.get(["b", "c"]) == [None, b"C"]  # its idle connection was to the process that has gone
    with pytest.raises(OSError, match=r"nothing listens|was closed"):  # its idle connection may not know yet
        patient.usage()
    with pytest.raises(OSError, match="nothing listens"):
        opened(url=server.url, timeout="60s").usage()


def test_an_entry_of_format_1_reads_as_it_was_written_and_only_under_its_own_key():
    key = entries.key_of(entries.namespace_of("model"), b"block", 2)
    assert key == "731366a0d2cc3d4f7a9bc2323ab5c22069687d5aa0dd5ba73e1297ff450539c2"
    entry = bytes.fromhex("74756e654b56303107000000b4385e0b736f6d65206b76")
    assert entries.pack(key, memoryview(b"some kv")) == entry and entries.unpack(key, entry, 7) == b"some kv"
    flipped = [entry[:at] + bytes([entry[at] ^ 1]) + entry[at + 1 :] for at in range(len(entry))]
    cut = [entry[:at] for at in range(len(entry))]
    assert not any(entries.unpack(key, each, 7) for each in [*flipped, *cut, entry + b"!"])
    assert entries.unpack("another", entry, 7) is None
