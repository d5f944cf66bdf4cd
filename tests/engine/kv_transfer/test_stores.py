"""One contract for the folder, the embedded service over TCP, and a real Valkey or Redis."""

import os
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from support.commands import eventually
from support.stores import real_redis
from tune.engine.config.schema import EngineConfig
from tune.engine.kv_transfer import entries
from tune.engine.kv_transfer.embedded import EmbeddedStore
from tune.engine.kv_transfer.store import open_store
from tune.engine.runtime.wire import Wire

VALUE = bytes(range(250)) * 4


def opened(**settings):
    offload = "shared_storage" if "path" in settings else "store"
    return open_store(EngineConfig.of("a/b", {"offload": offload, "kv_store": {"max_size": 10_500} | settings}))


@contextmanager
def embedded(folder):
    with closing(store := EmbeddedStore(Wire(str(folder), "127.0.0.1"))):
        child = store.spawn(EngineConfig.of("a/b", {}), None, lambda _: None)
        try:
            opened(url=store.url, timeout="60s").usage()
            yield store.url
        finally:
            child.kill()


@pytest.fixture(params=["folder", "embedded", "redis"])
def place(request, tmp_path):
    if request.param == "folder":
        yield {"path": "kv"}
    else:
        with embedded(tmp_path) if request.param == "embedded" else real_redis() as url:
            yield {"url": url}


def put_each(store, names):
    for name in names:
        store.put({name: VALUE})
        time.sleep(0.011)  # a file's clock is coarse


def test_the_least_recently_used_entries_go_first_unless_a_lease_holds_them(place):
    store, names = opened(**place), [f"key{n}" for n in range(14)]
    assert store.hold(names[:2], "first") == [False, False] and store.hold(names[1:2], "second") == [False]
    put_each(store, names[:10])
    assert store.get(["key2", "other"]) == [VALUE, None] and store.usage() == (10_000, 2)
    time.sleep(0.011)
    store.release("first")
    put_each(store, names[10:])
    there = store.hold(names, None)
    assert there[:6] == [False, True, True, False, False, False] and all(there[7:]) and store.usage()[0] <= 10_500
    store.delete(["key1", "other"])
    assert opened(**place).get(["key1", "key13"]) == [None, VALUE]

    store = opened(**place, lease="1s")
    store.release("second")
    store.hold(names := [f"held{n}" for n in range(10)], "forgotten")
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


def test_the_embedded_service_serves_no_stranger_and_survives_nonsense(tmp_path):
    with embedded(tmp_path) as url:
        (store := opened(url=url)).put({"key": VALUE})
        parts = urlsplit(url)
        for wrong in (url.replace(parts.password, "guess"), f"redis://127.0.0.1:{parts.port}"):
            with pytest.raises(OSError, match=r"password|closed"):
                opened(url=wrong).get(["key"])
        greeting = b"*2\r\n$4\r\nAUTH\r\n$32\r\n%b\r\n" % parts.password.encode()
        for is_known, nonsense in (
            (False, b"\xff" * 2000),
            (True, b"\xff\r\n"),
            (True, b"*4\r\n+EVALSHA\r\n:1\r\n+0\r\n+x\r\n"),
        ):
            with socket.create_connection(("127.0.0.1", parts.port), 30) as connection:
                if is_known:
                    connection.sendall(greeting)
                    assert connection.recv(100) == b"+OK\r\n"
                connection.sendall(nonsense)
                assert connection.recv(100)[:1] in (b"", b"-")
        assert store.get(["key"]) == [VALUE]


def test_an_entry_of_format_1_reads_as_it_was_written_and_only_under_its_own_key():
    key = entries.key_of(entries.space_of("model"), b"block", 2)
    assert key == "731366a0d2cc3d4f7a9bc2323ab5c22069687d5aa0dd5ba73e1297ff450539c2"
    entry = bytes.fromhex("74756e654b56303107000000b4385e0b736f6d65206b76")
    assert entries.pack(key, memoryview(b"some kv")) == entry and entries.unpack(key, entry, 7) == b"some kv"
    flipped = [entry[:at] + bytes([entry[at] ^ 1]) + entry[at + 1 :] for at in range(len(entry))]
    cut = [entry[:at] for at in range(len(entry))]
    assert not any(entries.unpack(key, each, 7) for each in [*flipped, *cut, entry + b"!"])
    assert entries.unpack("another", entry, 7) is None
