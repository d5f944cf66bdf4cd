"""What becomes of unfinished requests when a deployment is told to stop."""

import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.clients import long_request, stream, texts_of
from support.commands import ENDLESS, ENGINE, eventually, tune, up
from support.deployments import complete, leaves_nothing_behind, refuses_connections

pytestmark = pytest.mark.slow


def test_sigterm_lets_requests_finish_and_takes_no_new_ones(temporary):
    body = long_request(400)
    with up(*ENDLESS, "device.threads=1") as server:
        expected = complete(server.url, body).json()["choices"][0]["text"]
        with leaves_nothing_behind(server, temporary), stream(server.url, body) as events:
            engine = server.child(ENGINE)
            engine.suspend()
            server.process.terminate()
            eventually(lambda: refuses_connections(server.url))
            engine.resume()
            assert texts_of(events) == [expected]


@pytest.mark.parametrize(
    ("grace_period", "then"), [("1s", "nothing"), ("1h", "ctrl-c"), ("1h", "down --now")], ids=["grace", "twice", "now"]
)
def test_what_outlasts_the_grace_period_gets_an_error(grace_period, then):
    with (
        up(*ENDLESS, f"lifecycle.grace_period={grace_period}", "device.threads=1") as server,
        stream(server.url, long_request(190_000)) as events,
        ThreadPoolExecutor() as pool,
    ):
        server.process.send_signal(signal.SIGINT)
        eventually(lambda: "Stopping" in server.output)
        if then == "ctrl-c":
            server.process.send_signal(signal.SIGINT)
        elif then == "down --now":
            pool.submit(tune, "down", "--now")
        with pytest.raises(AssertionError, match="shutting down"):
            texts_of(events)
        assert server.end() == 0
