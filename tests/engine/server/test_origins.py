"""A web page cannot use the server through its visitor's browser."""

import httpx
import pytest

from support.commands import ENDLESS, up
from tune.engine import ConfigError
from tune.tuner.recipe import files

PAGE = "https://chat.example.com"


def serve(tmp_path_factory, *settings):
    return up(*ENDLESS, *settings, env={"TUNE_HOME": str(tmp_path_factory.mktemp("home"))})


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    with serve(tmp_path_factory) as server:
        yield server


@pytest.fixture(scope="module")
def proxied(tmp_path_factory):
    with serve(tmp_path_factory, "server.allowed_hosts=LLM.example.com", f"server.allowed_origins={PAGE}") as server:
        yield server


def post(server, path="/v1/completions", **headers):
    headers = {"content-type": "text/plain"} | headers
    return httpx.post(server.url + path, content='{"prompt": [1]}', headers=headers, verify=False)


@pytest.mark.parametrize("path", ["/v1/completions", "/reset_prefix_cache"])
@pytest.mark.parametrize("origin", [PAGE, "null", "http://localhost:3000"])
def test_a_foreign_origin_is_refused(plain, path, origin):
    response = post(plain, path, origin=origin)
    assert response.status_code == 403 and "server.allowed_origins" in response.json()["error"]["message"]


@pytest.mark.parametrize("host", ["rebound.example:8000", "localhost.example.com", "127.0.0.1.example.com", "10.0.0.1"])
def test_a_foreign_host_is_refused_on_loopback_without_a_key(plain, host):
    for response in (post(plain, host=host), post(plain, host=host, origin=f"http://{host}")):
        assert response.status_code == 403 and "server.allowed_hosts" in response.json()["error"]["message"]


@pytest.mark.parametrize("host", ["localhost", "LOCALHOST:1", "localhost.", "127.0.0.2:80", "[::1]:8000", "0.0.0.0:1"])
def test_every_name_of_loopback_is_served(plain, host):
    assert post(plain, host=host).status_code == 200


def test_listed_hosts_and_origins_are_served_and_no_others(proxied):
    assert post(proxied, host="llm.example.com:443").status_code == 200
    assert post(proxied, host="llm.example.com", origin="https://llm.example.com").status_code == 200
    assert post(proxied, origin=PAGE).headers["access-control-allow-origin"] == PAGE
    assert post(proxied, host="other.example.com").status_code == 403
    assert post(proxied, origin=f"{PAGE}.evil.example").status_code == 403


@pytest.mark.parametrize("host", ["https://llm.example.com", "llm.example.com:443"])
def test_a_host_that_could_never_match_is_refused(host):
    with pytest.raises(ConfigError, match="without a scheme, a port or a path"):
        files.load([f"server.allowed_hosts={host}"])
