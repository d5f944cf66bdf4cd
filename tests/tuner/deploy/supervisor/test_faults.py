"""Processes die and freeze, with real signals, and the supervisor replaces them."""

import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest

from support.clients import events_of, long_request, send_raw, stream, texts_of
from support.commands import API_SERVER, ENDLESS, ENGINE, eventually, is_gone, metrics, ps, tune, up
from support.deployments import complete, health, leaves_nothing_behind

pytestmark = pytest.mark.slow

LONG = long_request(400)  # a second or more
UNENDING = long_request(190_000)


def num_running(server):
    return metrics(server.url)["vllm:num_requests_running"]


def num_generated(server):
    return metrics(server.url)["vllm:generation_tokens_total"]


def test_requests_of_every_kind_go_on_after_a_kill_with_the_same_answers(tiny):
    plain = {"prompt": "hello", "max_tokens": 900, "ignore_eos": True, "seed": 3, "n": 24}
    bodies = [
        plain | {"logprobs": 2, "echo": True, "n": 4},
        plain | {"frequency_penalty": 0.5, "repetition_penalty": 1.3, "bad_words": ["the"], "min_tokens": 800},
        plain | {"structured_outputs": {"regex": "([a-f]{3}[0-9]){200}"}, "ignore_eos": False, "n": 4},
        plain | {"use_beam_search": True, "n": 2, "max_tokens": 300},
    ]
    with up(tiny, "cache.memory=64MiB", "device.threads=1") as server, ThreadPoolExecutor() as pool:

        def choices(body):
            return complete(server.url, body).json()["choices"]

        expected = list(pool.map(choices, bodies))
        tokens_of_one_round = num_generated(server)
        engine = server.child(ENGINE)

        answers = pool.map(choices, bodies)
        eventually(lambda: num_generated(server) > tokens_of_one_round + 2000)
        engine.suspend()
        assert num_running(server) >= 32
        engine.kill()
        assert list(answers) == expected
        assert num_generated(server) == 2 * tokens_of_one_round


def test_a_frozen_engine_is_replaced_and_a_request_that_loses_two_gets_an_error(temporary):
    with up(*ENDLESS, "lifecycle.freeze_timeout=2s", "device.threads=1") as server:
        expected = complete(server.url, LONG).json()["choices"][0]["text"]
        with stream(server.url, UNENDING) as unending, stream(server.url, LONG) as events:
            frozen = server.child(ENGINE)
            frozen.suspend()
            eventually(lambda: health(server.url) == 503)
            with ThreadPoolExecutor() as pool:
                meanwhile = pool.submit(complete, server.url, long_request(5))
                assert texts_of(events) == [expected]
                assert meanwhile.result().status_code == 200
            assert is_gone(frozen) and health(server.url) == 200 and "was frozen" in server.output

            server.child(ENGINE).kill()
            with pytest.raises(AssertionError, match="lost twice"):
                texts_of(unending)
        assert "up to date" in tune("up").stdout and health(server.url) == 200
        assert complete(server.url, LONG).json()["choices"][0]["text"] == expected
        assert ps()["files"]["restarts"] == 2 and metrics(server.url)["vllm:kv_cache_usage_perc"] == 0

        # Frozen children cannot see their pipes close, and must still end with a killed supervisor.
        with leaves_nothing_behind(server, temporary, exit_code=-signal.SIGKILL) as children:
            for child in children:
                child.suspend()
            server.process.kill()


def test_a_lost_api_server_is_replaced_but_an_engine_in_a_long_step_is_not():
    settings = ["lifecycle.freeze_timeout=2s", "scheduler.max_num_batched_tokens=65536", "device.threads=1"]
    settings += ["model.config.num_hidden_layers=2", "cache.memory=1GiB"]  # a prompt skips the last layer's attention
    with up(*ENDLESS, *settings) as server:
        engine = server.child(ENGINE)
        for num_restarts, number in enumerate([signal.SIGKILL, signal.SIGSTOP], start=1):
            with send_raw(server.url, UNENDING):
                eventually(lambda: num_running(server) == 1)
                server.child(API_SERVER).send_signal(number)
                eventually(lambda count=num_restarts: server.output.count("Restarting") == count)
                assert complete(server.url, long_request(5)).status_code == 200  # it waited in the socket's backlog
                eventually(lambda: metrics(server.url)["vllm:kv_cache_usage_perc"] == 0)  # the first was aborted
            assert server.child(ENGINE) == engine

        # One step computes for twice the freeze timeout.
        tokens_before = num_generated(server)
        with send_raw(server.url, long_request(1, prompt=[7] * 65536)):
            start_s = engine.cpu_times().user
            eventually(lambda: is_gone(engine) or engine.cpu_times().user > start_s + 4)
            assert not is_gone(engine) and num_generated(server) == tokens_before


def test_a_crash_loop_ends_the_deployment_loudly_and_waiting_requests_get_an_error(tiny):
    shutil.copytree(tiny, "model")
    with up("./model", "cache.memory=16MiB", "lifecycle.max_restarts=2") as server:
        Path("model/model.safetensors").write_bytes(b"nonsense")
        server.child(ENGINE).kill()
        response = complete(server.url, long_request(5))
        assert response.status_code == 503 and "shutting down" in response.text
        assert server.end() == 1
    assert "Restarting in 0 s" in server.output and "Restarting in 1 s" in server.output
    assert "gave up after 2 restarts" in server.output.partition("error: ")[2]
    assert ps()["model"]["state"] == "failed" and "have changed" in tune("ps").stderr
    assert tune("down", "model").returncode == 0 and ps() == {}


@pytest.mark.parametrize("changed", ["model/tokenizer.json", "chat.jinja"])
def test_an_api_server_does_not_restart_with_another_tokenizer_or_template(tiny, changed):
    shutil.copytree(tiny, "model")
    Path("chat.jinja").write_text("{{ messages }}")
    with up("./model", "cache.memory=16MiB", "model.chat_template=chat.jinja", "lifecycle.max_restarts=1") as server:
        Path(changed).write_text(Path(changed).read_text() + " ")
        server.child(API_SERVER).kill()
        assert server.end() == 1 and "have changed; `tune up` loads them" in server.output


def test_responses_and_messages_go_on_after_a_kill_with_the_same_answers(tiny):
    sampling = {"seed": 3, "ignore_eos": True, "stream": True}
    bodies = {
        "/v1/responses": sampling | {"input": "hello", "max_output_tokens": 900},
        "/v1/messages": sampling | {"messages": [{"role": "user", "content": "hello"}], "max_tokens": 900},
    }
    with up(tiny, "cache.memory=64MiB", "device.threads=1") as server:

        def text(path, kills):
            with httpx.stream("POST", server.url + path, json=bodies[path], timeout=120) as response:
                if kills:
                    engine = server.child(ENGINE)
                    engine.suspend()
                    assert num_running(server) == 1
                    engine.kill()
                deltas = [event["delta"] for event in events_of(response) if "delta" in event]
            return "".join(delta if isinstance(delta, str) else delta.get("text", "") for delta in deltas)

        for path in bodies:
            assert text(path, kills=True) == text(path, kills=False) != ""


def test_a_stored_response_is_shared_and_outlives_api_servers_and_an_update(tiny):
    settings = [tiny, "cache.memory=16MiB", "device.threads=1", "server.api_servers=2", "server.port=0"]
    with up(*settings) as server:
        stored = httpx.post(f"{server.url}/v1/responses", json={"input": "a", "max_output_tokens": 3}).json()

        def is_there():
            answers = (
                httpx.get(f"{server.url}/v1/responses/{stored['id']}", timeout=60, verify=False) for _ in range(20)
            )
            return all(answer.json() == stored for answer in answers)

        assert is_there()
        for child in server.children(API_SERVER):
            child.kill()
        eventually(lambda: server.output.count("Restarting") == 2)
        assert is_there()
        eventually(lambda: ps()["tiny"]["state"] == "ready", 60)
        assert "was updated in" in tune("up", *settings, "cache.block_size=32").stdout and is_there()
