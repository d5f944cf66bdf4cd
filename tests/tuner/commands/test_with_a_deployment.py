"""The commands that find a running deployment by themselves. They share one."""

import json
import subprocess

import pytest

from support.commands import TUNE, tune, up
from tune.engine import SamplingParams
from tune.tuner.report.terminal import escaped

ALL_AT_ONCE = ["--qps", "inf", "--num-prompts", 20, "--json"]


@pytest.fixture(scope="module")
def deployment_and_home(tiny, tmp_path_factory):
    home = str(tmp_path_factory.mktemp("home"))
    with up(tiny, "cache.memory=16MiB", "workload.output_len=5", env={"TUNE_HOME": home}) as deployment:
        yield deployment, home


@pytest.fixture
def deployment(deployment_and_home, monkeypatch):
    deployment, home = deployment_and_home
    monkeypatch.setenv("TUNE_HOME", home)
    return deployment


def test_bench_measures_it_with_its_own_recipe(deployment):
    result = tune("bench", "serve", *ALL_AT_ONCE)
    assert f"Server: {deployment.url}" in result.stderr
    assert json.loads(result.stdout)["total_output_tokens"] == 100


@pytest.mark.slow
def test_bench_starts_another_server_for_other_settings(deployment):
    result = tune("bench", "serve", *ALL_AT_ONCE, "scheduler.max_num_seqs=2")
    assert "one started for this run, since no running deployment has these settings" in result.stderr
    assert json.loads(result.stdout)["total_output_tokens"] == 100


def test_ps_logs_and_plan_describe_it(deployment):
    header, row = map(str.split, tune("ps").stdout.splitlines()[:2])
    shown = dict(zip(header, row, strict=True))
    assert (shown["NAME"], shown["URL"], shown["REPLICAS"]) == ("tiny", deployment.url, "1/1")
    assert len(tune("logs", "--tail", 1).stdout.splitlines()) == 1
    assert "tiny is running and up to date" in tune("plan").stdout


def test_a_chat_keeps_its_history_until_it_is_cleared(deployment, make_llm):
    llm = make_llm()

    def answer(*turns):
        messages = [{"role": "system", "content": "Be brief."}]
        messages += [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(turns)]
        return llm.chat(messages, SamplingParams(temperature=0, max_tokens=9))[0].outputs[0].text

    first = answer("hello")
    expected = "".join(f"{text}\n" for text in (first, answer("hello", first, "again"), answer("again")))
    command = [*TUNE, "chat", "--system", "Be brief.", "--temperature", "0", "--max-tokens", "9"]
    chat = subprocess.run(command, input="hello\nagain\n/clear\nagain\n/exit\nunread\n", capture_output=True, text=True)
    assert (chat.returncode, escaped(chat.stdout)) == (0, escaped(expected))


def test_a_chat_shows_why_the_server_refused(deployment):
    refused = tune("chat", "hello", "--max-tokens", 5000)
    assert refused.returncode == 2 and "more than the context" in refused.stderr


def test_without_a_deployment_chat_says_how_to_start_one():
    result = tune("chat", "hello")
    assert result.returncode == 2 and "tune up" in result.stderr


def test_down_stops_no_deployment_of_another_name(deployment):
    result = tune("down", "other")
    assert result.returncode == 2 and "other" in result.stderr
    assert deployment.process.poll() is None
