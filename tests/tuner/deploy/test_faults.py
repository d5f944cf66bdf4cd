"""Processes die, freeze and are told to stop, with real signals."""

import math
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest
from safetensors.torch import load_file, save_file

from support.clients import long_request, send_raw, stream, texts_of
from support.commands import API_SERVER, ENDLESS, ENGINE, eventually, is_gone, metrics, ps, tune, up

SLOW = long_request(800)  # a second or more


def health(server):
    return httpx.get(f"{server.url}/health").status_code


def running(server):
    return metrics(server.url)["vllm:num_requests_running"]


def whole(server, body):
    return httpx.post(f"{server.url}/v1/completions", json=body, timeout=120)


def test_requests_of_every_kind_go_on_after_a_kill_with_the_same_answers(tiny):
    plain = {"prompt": "hello", "max_tokens": 900, "ignore_eos": True, "seed": 3, "n": 24}
    bodies = [
        plain | {"logprobs": 2, "echo": True, "n": 4},
        plain | {"frequency_penalty": 0.5, "repetition_penalty": 1.3, "bad_words": ["the"], "min_tokens": 800},
        plain | {"structured_outputs": {"regex": "([a-f]{3}[0-9]){200}"}, "ignore_eos": False, "n": 4},
        plain | {"use_beam_search": True, "n": 2, "max_tokens": 300},
    ]
    with up(tiny, "cache.memory=64MiB") as server, ThreadPoolExecutor() as pool:
        expected = [each.json()["choices"] for each in pool.map(lambda body: whole(server, body), bodies)]
        before, engine = metrics(server.url)["vllm:generation_tokens_total"], server.child(ENGINE)
        answers = pool.map(lambda body: whole(server, body), bodies)
        eventually(lambda: metrics(server.url)["vllm:generation_tokens_total"] > before + 2000)
        engine.suspend()
        assert running(server) >= 32
        engine.kill()
        assert [each.json()["choices"] for each in answers] == expected
        assert metrics(server.url)["vllm:generation_tokens_total"] == 2 * before


def test_a_frozen_engine_is_replaced_and_a_request_that_loses_two_gets_an_error():
    with up(*ENDLESS, "lifecycle.freeze_timeout=2s") as server:
        expected = whole(server, SLOW).json()["choices"][0]["text"]
        with stream(server.url, long_request(190_000)) as endless, stream(server.url, SLOW) as events:
            (frozen := server.child(ENGINE)).suspend()
            eventually(lambda: health(server) == 503)
            with ThreadPoolExecutor() as pool:
                meanwhile = pool.submit(whole, server, long_request(5))
                assert texts_of(events) == [expected] and meanwhile.result().status_code == 200
            assert is_gone(frozen) and health(server) == 200 and "was frozen" in server.output
            server.child(ENGINE).kill()
            with pytest.raises(AssertionError, match="lost twice"):
                texts_of(endless)
        assert "up to date" in tune("up").stdout and health(server) == 200
        assert whole(server, SLOW).json()["choices"][0]["text"] == expected
        assert ps()["files"]["restarts"] == 2 and metrics(server.url)["vllm:kv_cache_usage_perc"] == 0


def test_a_step_that_computes_for_longer_than_the_timeout_is_no_freeze():
    settings = ["lifecycle.freeze_timeout=2s", "scheduler.max_num_batched_tokens=65536", "device.threads=1"]
    with up(*ENDLESS, *settings) as server, send_raw(server.url, long_request(1, prompt=[7] * 65536)):
        engine = server.child(ENGINE)
        start = engine.cpu_times().user
        eventually(lambda: is_gone(engine) or engine.cpu_times().user > start + 4)
        assert not is_gone(engine) and metrics(server.url)["vllm:generation_tokens_total"] == 0


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP], ids=lambda number: number.name)
def test_a_lost_api_server_is_replaced_and_its_requests_are_aborted(number):
    with up(*ENDLESS, "lifecycle.freeze_timeout=2s") as server, send_raw(server.url, long_request(190_000)):
        eventually(lambda: running(server) == 1)
        engine = server.child(ENGINE)
        server.child(API_SERVER).send_signal(number)
        eventually(lambda: "Restarting" in server.output)
        assert whole(server, long_request(5)).status_code == 200  # it waited in the socket's backlog
        eventually(lambda: metrics(server.url)["vllm:kv_cache_usage_perc"] == 0)
        assert server.child(ENGINE) == engine


def test_a_crash_loop_ends_the_deployment_loudly_and_waiting_requests_get_an_error(tiny):
    shutil.copytree(tiny, "model")
    with up("./model", "cache.memory=16MiB", "lifecycle.max_restarts=2") as server:
        Path("model/model.safetensors").write_bytes(b"nonsense")
        server.child(ENGINE).kill()
        response = whole(server, long_request(5))
        assert response.status_code == 503 and "shutting down" in response.text
        assert server.end() == 1
    assert "Restarting in 0 s" in server.output and "Restarting in 1 s" in server.output
    assert "gave up after 2 restarts" in server.output.partition("error: ")[2]
    assert ps()["model"]["state"] == "failed" and "have changed" in tune("ps").stderr
    assert tune("down", "model").returncode == 0 and ps() == {}


def test_sigterm_lets_requests_finish_and_takes_no_new_ones():
    with up(*ENDLESS) as server:
        expected = whole(server, SLOW).json()["choices"][0]["text"]
        with stream(server.url, SLOW) as events:
            (engine := server.child(ENGINE)).suspend()
            server.process.terminate()

            def is_refused():
                try:
                    return not health(server)
                except httpx.TransportError as error:
                    return isinstance(error, httpx.ConnectError)

            eventually(is_refused)
            engine.resume()
            assert texts_of(events) == [expected]
        assert server.end() == 0


@pytest.mark.parametrize("way", ["grace", "twice", "now"])
def test_what_outlasts_the_grace_period_gets_an_error(way):
    grace = "1s" if way == "grace" else "1h"
    with up(*ENDLESS, f"lifecycle.grace_period={grace}") as server, stream(server.url, long_request(190_000)) as events:
        server.process.send_signal(signal.SIGINT)
        eventually(lambda: "Stopping" in server.output)
        with ThreadPoolExecutor() as pool:
            if way == "twice":
                server.process.send_signal(signal.SIGINT)
            elif way == "now":
                pool.submit(tune, "down", "--now")
            with pytest.raises(AssertionError, match="shutting down"):
                texts_of(events)
            assert server.end() == 0


def test_a_stopped_engine_ends_with_a_killed_supervisor(temporary):
    with up(*ENDLESS) as server:
        children = [server.child(ENGINE), server.child(API_SERVER)]
        for child in children:
            child.suspend()
        server.process.kill()
        eventually(lambda: all(map(is_gone, children)) and not list(temporary.glob("tune-*")))


@pytest.mark.parametrize("changed", ["model/tokenizer.json", "chat.jinja"])
def test_an_api_server_does_not_restart_with_another_tokenizer_or_template(tiny, changed):
    shutil.copytree(tiny, "model")
    Path("chat.jinja").write_text("{{ messages }}")
    with up("./model", "cache.memory=16MiB", "model.chat_template=chat.jinja", "lifecycle.max_restarts=1") as server:
        Path(changed).write_text(Path(changed).read_text() + " ")
        server.child(API_SERVER).kill()
        assert server.end() == 1 and "have changed; `tune up` loads them" in server.output


def test_an_update_to_weights_with_one_nan_fails_and_the_old_engine_goes_on(tiny):
    file = shutil.copytree(tiny, Path("broken")) / "model.safetensors"
    tensors = load_file(file)
    tensors["model.embed_tokens.weight"][200, 3] = math.nan
    save_file(tensors, file)
    settings = ["name=chat", "cache.memory=16MiB"]
    with up(tiny, *settings) as server:
        result = tune("up", "./broken", *settings, "server.port=0")
        assert result.returncode and "NaN" in result.stderr and "The old engine keeps serving" in result.stderr
        assert whole(server, long_request(5)).status_code == 200
