"""Conversations: read from files or drawn at random, sent turn by turn, and simulated."""

import itertools
import json
import math
import time
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from support.commands import tune, up
from support.costs import calibration, scenario
from support.scripted_server import scripted_server
from tune.engine import ConfigError
from tune.tuner.bench.load import Schedule, run_load
from tune.tuner.bench.serve import LoadSpec, ServingBenchmark
from tune.tuner.bench.summary import SummaryOptions
from tune.tuner.bench.target import CHAT, COMPLETIONS, connect
from tune.tuner.certify.attempt import run_attempt
from tune.tuner.recipe import files
from tune.tuner.simulate.simulator import simulate
from tune.tuner.trial.probe import run_probe
from tune.tuner.trial.server_under_test import ServerUnderTest
from tune.tuner.workload.dataset import Dataset
from tune.tuner.workload.traffic import MISSING_IN_A_TEST, LeadIn, SampledTraffic, split_traffic

MULTI_TURN = "workload.multi_turn=true"


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


SYSTEM = {"role": "system", "content": "be brief"}
WHOLE_CHAT = [SYSTEM, user("one"), assistant("logged 1"), user("two"), assistant("logged 2"), user("three")]
SPEAKERS = {"system": "system", "user": "human", "assistant": "gpt"}
LOST_TURNS = [{"from": "gpt", "value": ""}, {"from": "human"}, {"from": "gpt", "value": 5}]
FILES = {
    "messages": [{"messages": WHOLE_CHAT}],
    "ShareGPT": [{"conversations": [{"from": SPEAKERS[m["role"]], "value": m["content"]} for m in WHOLE_CHAT]}],
    "a log": [{"conversation_id": 7, "request": {"messages": WHOLE_CHAT[:end]}} for end in (2, 4, 6)],
    "a log with the newest first": [
        {"chat_id": 7, "timestamp": f"2026-03-01T10:00:0{end}Z", "messages": WHOLE_CHAT[:end]} for end in (6, 4, 2)
    ],
    "ShareGPT with a lost answer": [
        {"conversations": [*({"from": SPEAKERS[m["role"]], "value": m["content"]} for m in WHOLE_CHAT), *LOST_TURNS]}
    ],
    "a log of new messages": [
        {"Session ID": "a", "messages": [SYSTEM, user(text)]} for text in ("one", "two", "three")
    ],
}


def recipe_of(rows, *overrides):
    Path("data").write_text(rows if isinstance(rows, str) else "".join(json.dumps(row) + "\n" for row in rows))
    return files.load(["model.name=./none", "workload.dataset=data", MULTI_TURN, *overrides]).recipe


def numbered_answer(exchange):
    """Answers with its number, and with ten times that as each token's id."""
    number = len(exchange.server.bodies)
    ids = [10 * number] * exchange.body["max_tokens"]
    exchange.event({"choices": [{"text": f"answer {number}", "token_ids": ids, "finish_reason": "length"}]})
    exchange.event({"choices": [], "usage": {"prompt_tokens": 1, "completion_tokens": len(ids)}})


def send_first(recipe, script=numbered_answer, card=None):
    """Sends the workload's first conversation, and returns the bodies and the results."""
    dataset = Dataset(recipe.workload, recipe.model)
    with scripted_server(script, card=card or {"owned_by": "tune", "vocab_size": 1000}) as server:
        target = connect(server.url, recipe, CHAT if dataset.has_messages else COMPLETIONS, "scripted")
        first = next(dataset.draw(0, None))
        return server.bodies, run_load(target, Schedule([first], [0.0], 10, finishes_conversations=True))


@pytest.mark.parametrize("name", FILES)
def test_each_turn_carries_the_servers_own_answers_after_the_time_to_think(name):
    bodies, results = send_first(recipe_of(FILES[name], "workload.think_time=50ms"))
    expected = [SYSTEM, user("one"), assistant("answer 1"), user("two"), assistant("answer 2"), user("three")]
    assert [body["messages"] for body in bodies] == [expected[:2], expected[:4], expected]
    assert len({body["cache_salt"] for body in bodies}) == 1
    for earlier, later in itertools.pairwise(results):
        assert later.due == pytest.approx(earlier.ended + 0.05, abs=1e-6) and later.sent >= later.due


@pytest.mark.parametrize(
    ("messages", "lengths"),
    [
        ([user("one"), SYSTEM, assistant("1"), user("two")], [2, 4]),
        ([user("one"), SYSTEM, assistant("1"), user("two"), SYSTEM, assistant("2")], [2, 5]),
        ([assistant("hello"), user("one"), assistant("1"), assistant("and more"), user("two")], [2, 5]),
    ],
)
def test_other_messages_may_stand_between_a_question_and_its_answer(messages, lengths):
    bodies, _ = send_first(recipe_of([{"messages": messages}]))
    assert [len(body["messages"]) for body in bodies] == lengths


def test_a_turn_after_a_tool_call_or_a_rewritten_history_is_sent_as_logged():
    call = {"role": "assistant", "content": None, "tool_calls": [{"id": "c", "function": {"name": "f"}}]}
    logged = [[user("one")], [user("one"), call, {"role": "tool", "content": "4"}], [assistant("summary"), user("two")]]
    bodies, _ = send_first(
        recipe_of([{"thread": 1, "messages": each} for each in logged], "workload.columns.conversation=thread")
    )
    assert [body["messages"] for body in bodies] == logged


TRACE = "Timestamp,Session ID,Request tokens,Response tokens\n0,a,10,3\n1,b,7,2\n5,a,20,4\n9,a,30,1\n"


def test_a_traces_turns_have_its_lengths_and_begin_with_the_history():
    bodies, _ = send_first(recipe_of(TRACE))
    first, second, third = (body["prompt"] for body in bodies)
    assert [(len(body["prompt"]), body["max_tokens"]) for body in bodies] == [(10, 3), (20, 4), (30, 1)]
    assert second[:13] == first + [10] * 3 and third[:24] == second + [20] * 4


def test_a_server_that_takes_only_text_gets_its_answer_back_as_text():
    first, second, _ = (body["prompt"] for body in send_first(recipe_of(TRACE), card={"owned_by": "other"})[0])
    assert second.startswith(f"{first}answer 1 ") and len(second.split()) - len(first.split()) == 1 + 20 - 13


def test_a_conversation_goes_on_after_a_refusal():
    def script(exchange):
        return exchange.reply(503, "busy") if len(exchange.server.bodies) == 1 else numbered_answer(exchange)

    bodies, results = send_first(recipe_of(TRACE), script)
    assert [bool(result.error) for result in results] == [True, False, False]
    assert [len(body["prompt"]) for body in bodies] == [10, 20, 30]


def test_a_conversation_ends_before_the_turn_that_exceeds_the_context():
    recipe = recipe_of(TRACE)
    dataset = Dataset(recipe.workload, recipe.model)
    assert [len(each.turns) for each in dataset.replay(25)] == [2, 1] and dataset.num_too_long == 1
    assert split_traffic(dataset, 1, None).peak_qps == 3  # three requests begin in the second before the last start


@pytest.mark.parametrize(
    ("rows", "overrides", "message"),
    [
        ([{"prompt": "a"}, {"prompt": "b"}], [], "no two share a conversation_id"),
        (TRACE, ["workload.columns.conversation=chat"], "no row has a chat"),
        (FILES["messages"], ["workload.columns.conversation=chat"], "no row has a chat"),
        (FILES["a log"], ["workload.columns.time=when"], "data:1: when is missing"),
        (TRACE, ["workload.multi_turn=false", "workload.think_time=1s"], "need multi_turn"),
        (TRACE, ["workload.think_time=5"], "with its unit"),
    ],
)
def test_a_workload_without_conversations_is_refused(rows, overrides, message):
    with pytest.raises(ConfigError, match=message):
        recipe = recipe_of(rows, *overrides)
        Dataset(recipe.workload, recipe.model)


@pytest.mark.parametrize("load", [{"qps": 200}, {"qps": float("inf"), "max_concurrency": 3}])
def test_a_benchmark_sends_as_many_requests_as_were_asked_for(load):
    recipe = files.load([MULTI_TURN, "workload.think_time=20ms"]).recipe
    schedule = LoadSpec(num_prompts=60, **load).schedule(Dataset(recipe.workload, recipe.model), 1, None)
    with scripted_server(numbered_answer) as server:
        results = run_load(connect(server.url, recipe), schedule)
    assert [result.error for result in results] == [None] * 60 and max(result.turn for result in results) > 3
    if schedule.arrivals:
        assert schedule.arrivals[-1] == pytest.approx(60 / 200, rel=0.1)


@pytest.mark.parametrize(("think_time", "is_light"), [("0s", False), ("100ms", True)])
def test_a_benchmark_that_is_short_against_its_conversations_says_so(think_time, is_light):
    recipe = files.load([MULTI_TURN, f"workload.think_time={think_time}"]).recipe
    notes = []
    reporter = SimpleNamespace(note=notes.append, progress=lambda *_: nullcontext(lambda: None))
    with scripted_server(numbered_answer) as server:
        dataset = Dataset(recipe.workload, recipe.model)
        target = connect(server.url, recipe)
        benchmark = ServingBenchmark(
            target=target, dataset=dataset, burstiness=1e6, options=SummaryOptions(), reporter=reporter
        )
        benchmark.measure(LoadSpec(qps=400 if is_light else 12, num_prompts=20))
    assert any("Make it longer" in note for note in notes) == is_light


def test_a_certification_skips_the_time_to_think_and_leaves_out_the_lead_in():
    recipe = files.load([MULTI_TURN, "workload.think_time=1h", "workload.turns=2", "slo.p99_e2e=1s"]).recipe
    traffic = SampledTraffic(Dataset(recipe.workload, recipe.model), 1, None)
    with scripted_server(numbered_answer) as server:
        arguments = (ServerUnderTest(connect(server.url, recipe)), traffic, recipe.slos)
        attempt = run_attempt(*arguments, qps=0.001, risk=0.05, seed=0, deadline=time.monotonic() + 1.5)
    lead_in = [len(body["prompt"]) for body in server.bodies].index(3 * 32 + 2 * 16)
    assert lead_in >= 2 and 0 <= len(server.bodies) - lead_in - attempt.slo_result.requests <= 1


def test_when_a_tests_lead_in_ends_the_rate_is_all_but_complete():
    simulated = scenario(MULTI_TURN, "workload.think_time=20s")
    last_turn = LeadIn(simulated.traffic, MISSING_IN_A_TEST).last_turn
    assert np.mean([result.turn > last_turn for result in simulated.run(5)]) <= 0.02


def test_a_probe_sends_its_rate_although_users_think_for_longer_than_it_takes():
    recipe = files.load([MULTI_TURN, "workload.think_time=20s", "slo.p50_e2e=5s"]).recipe
    traffic = SampledTraffic(Dataset(recipe.workload, recipe.model), 1, None)
    with scripted_server(numbered_answer) as server:
        arguments = (ServerUnderTest(connect(server.url, recipe)), traffic, recipe.slos)
        probe, _ = run_probe(*arguments, qps=100, duration_s=1, seed=0, deadline=math.inf)
    assert probe.requests > 70


def test_a_sweep_finds_saturation_without_the_time_to_think():
    recipe = files.load([MULTI_TURN, "workload.think_time=1h"]).recipe
    with scripted_server(numbered_answer) as server:
        benchmark = ServingBenchmark(
            target=connect(server.url, recipe),
            dataset=Dataset(recipe.workload, recipe.model),
            burstiness=1,
            options=SummaryOptions(),
            reporter=SimpleNamespace(note=print, progress=lambda *_: nullcontext(lambda: None)),
        )
        assert benchmark._rates_up_to_saturation(LoadSpec(qps=None, num_prompts=20), 4)[-1] > 1


def test_the_saturated_rate_of_a_few_long_conversations_is_that_of_a_full_batch():
    """With 64 rows, a step of 10 ms gives 64 of the 100 tokens that an answer has."""
    workload = "workload={multi_turn: true, input_len: 4, output_len: 100}"
    few = scenario(workload, calibrated=calibration(token_s=0), num_requests=100)
    assert few.saturated_qps == pytest.approx(64, rel=0.2)
    assert len(few.run(20)) >= 50 and few.run(20)[0].turn >= 4


@pytest.mark.parametrize("layout", [[], ["parallel.data=2"]], ids=str)
def test_a_simulated_rate_counts_requests_and_their_histories_are_cached(layout):
    results = scenario(MULTI_TURN, "workload.think_time=5s", *layout).run(5)
    assert len(results) / (results[-1].due - results[0].due) == pytest.approx(5, rel=0.07)
    cached = sum(result.input_tokens - result.cached_tokens <= 32 + 16 for result in results)
    assert cached > 0.85 * len(results) and max(result.input_tokens for result in results) == 7 * 32 + 6 * 16


def test_a_simulated_turn_is_due_when_the_answer_has_ended_and_the_user_has_thought():
    recipe = recipe_of(TRACE, "workload.think_time=2s")
    first = next(Dataset(recipe.workload, recipe.model).draw(0, None))
    results = simulate(calibration(), recipe, [first], [0.0], finishes_conversations=True)
    assert [result.due for result in results] == pytest.approx([0, 2.039, 2.039 + 0.029 + 0.03 + 2])


def test_a_real_server_finds_the_history_in_its_cache(tiny):
    with up(tiny, "cache.memory=16MiB") as server:
        flags = ["--base-url", server.url, "--qps", 50, "--num-prompts", 20, "--json"]
        result = json.loads(tune("bench", "serve", tiny, MULTI_TURN, "workload.turns=3", *flags).stdout)
    assert result["completed"] == 20
    assert result["total_input_tokens"] - result["total_cached_tokens"] <= 20 * (32 + 16) < result["total_input_tokens"]
