"""The store of responses is bounded in size and in age."""

import tempfile
import time
from contextlib import closing

import pytest

from tune.engine.runtime.response_store import ResponseStore, ResponseStoreClient
from tune.engine.runtime.wire import Wire

KIB = 1024


@pytest.fixture
def wire():
    with tempfile.TemporaryDirectory() as folder, closing(ResponseStore(Wire(folder))):
        yield Wire(folder)


def kept(client, *ids):
    return [part is not None for part in client.get([(each, "text") for each in ids], 1 << 20)]


def test_the_oldest_make_room_and_one_that_is_too_large_displaces_none(wire):
    client = ResponseStoreClient(wire, max_bytes=25 * KIB, max_age_s=60)
    assert all(client.put(name, {"text": bytes(10 * KIB)}) for name in "abc")
    assert not client.put("d", {"text": bytes(30 * KIB)})
    assert kept(client, *"abcd") == [False, True, True, False]
    assert client.delete("c") and not client.delete("c")
    assert client.put("e", {"text": bytes(10 * KIB)}) and kept(client, *"bce") == [True, False, True]


def test_a_response_expires(wire):
    client = ResponseStoreClient(wire, max_bytes=25 * KIB, max_age_s=0.01)
    assert client.put("a", {"text": b"a"})
    time.sleep(0.02)
    assert kept(client, "a") == [False]
