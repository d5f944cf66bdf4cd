"""The slo policy on a made-up machine, whose step takes 10 ms, and 1 ms for each token after its first."""

import itertools
import random

import numpy as np
import pytest

from support.costs import calibration, scenario
from support.fake_model import FakeExecutor
from tune.engine import ConfigError
from tune.engine.config.schema import EngineConfig
from tune.engine.config.slo import Slo
from tune.engine.core.loop import Core
from tune.engine.protocol import NewRequest
from tune.tuner.bench.metrics import latencies, queue_keeps_growing, statistic
from tune.tuner.recipe import files
from tune.tuner.simulate.scenario import exact_statistic
from tune.tuner.simulate.simulator import simulate
from tune.tuner.workload.sample import Sample

POLICY = "scheduler.policy=slo"
CHAT = "slo={p99_ttft: 1s, p99_itl: 40ms}"
VARIED = "workload={input_len: 100, output_len: 12, range_ratio: 0.9}"


def run(requests, *settings, machine=None):
    """Simulates (arrival, prompt, answer) on an engine that has learnt its steps, and answers of ten tokens."""
    lessons = [(10.0 * index - 1000, length, 10) for index, length in enumerate([600, 3, 40, 200, 9, 600] * 3)]
    recipe = files.load(["smollm2", POLICY, *settings]).recipe
    arrivals = [1000 + arrival for arrival, _, _ in lessons + requests]
    samples = [Sample(input_len, output_len) for _, input_len, output_len in lessons + requests]
    return simulate(machine or calibration(), recipe, samples, arrivals)[len(lessons) :]


def ttfts(results):
    return [latencies(result, "ttft")[0] for result in results]


def test_a_prompt_fills_the_gaps_of_a_stream_and_runs_in_large_steps_once_that_has_ended():
    stream, prompt = run([(0, 1, 10), (0.005, 700, 1)], CHAT)
    gaps = latencies(stream, "itl")
    assert 0.03 < min(gaps) <= max(gaps) <= 0.04
    assert 0.7 < ttfts([prompt])[0] < 0.7 + 15 * 0.01  # in steps of 40 ms, it would take 24 of them


def test_steps_shrink_when_the_machine_slows_down():
    pace = [1.0] * 2000 + [1.6] * 2000
    gaps = scenario(POLICY, CHAT, VARIED, calibrated=calibration(pace=pace)).run(3)
    assert 0.03 < statistic(gaps, "itl", 90) < statistic(gaps, "itl", 99) < 0.04


def test_the_one_prompt_that_makes_several_late_goes_behind_them():
    requests = [(0, 850, 1), *[(0.001 * index, 100, 1) for index in range(1, 8)]]
    assert [each <= 1 for each in ttfts(run(requests, CHAT))] == [False] + [True] * 7
    assert sum(each > 1 for each in ttfts(run(requests, CHAT, "scheduler.policy=fcfs"))) > 1


def test_a_cached_prefix_does_not_count_against_a_prompt():
    recipe = files.load(["smollm2", POLICY, CHAT, "scheduler.shed=true"]).recipe
    long = Sample(2000, 2, prefix_ids=(0,), block_len=1990)
    results = simulate(calibration(), recipe, [long, Sample(1, 50), long, Sample(2000, 2)], [0, 10, 10.1, 10.2])
    assert [result.error for result in results] == [None, None, None, "shed"]


def test_a_stream_near_its_e2e_limit_holds_new_prompts_back():
    requests = [(0, 10, 10), *[(0.05 + 0.001 * index, 60, 10) for index in range(3)]]
    first, *_ = run(requests, "slo.p99_e2e=250ms")
    unprotected, *_ = run(requests, "slo.p99_e2e=250ms", "scheduler.policy=fcfs")
    assert latencies(first, "e2e")[0] <= 0.25 < latencies(unprotected, "e2e")[0]


def test_it_works_off_a_backlog_at_a_load_that_a_fixed_budget_recovers_from():
    burst = [(0, 60, 10)] * 100
    steady = [(0.081 * index, 60, 10) for index in range(1, 1000)]
    for policy in ("fcfs", "slo"):
        results = run(burst + steady, "slo.p99_e2e=2s", f"scheduler.policy={policy}")
        assert max(latencies(result, "e2e")[0] for result in results[-150:]) <= 2


def test_a_stream_spends_the_time_that_its_mean_gap_has_saved():
    stream, _ = run([(0, 1, 30), (0.2, 2000, 1)], "slo={p99_tpot: 30ms, p99_ttft: 10s}")
    assert latencies(stream, "tpot")[0] <= 0.03 and max(latencies(stream, "itl")) > 0.2


def test_an_itl_limit_that_no_step_could_keep_does_not_hold_prompts_back():
    _, prompt = run([(0, 1, 500), (0.005, 100, 1)], "slo.p99_itl=1ms")
    assert ttfts([prompt])[0] < 0.2


@pytest.mark.parametrize("slo", [CHAT, "slo.p99_e2e=900ms"])
def test_it_carries_more_than_any_fixed_budget_and_nobody_starves(slo):
    policy = scenario(POLICY, slo, VARIED, num_requests=500)
    capacity = policy.capacity(exact_statistic)
    for budget in (16, 30, 512):
        fixed = scenario(f"scheduler.max_num_batched_tokens={budget}", slo, VARIED, num_requests=500)
        results = fixed.run(capacity / 1.05)
        assert any(statistic(results, each.metric, 99) > each.limit_s for each in fixed.recipe.slos)
    results = policy.run(1.1 * capacity)
    assert all(statistic(results, each.metric, 100) < 10 * each.limit_s for each in policy.recipe.slos)


def test_a_prompt_that_can_never_be_on_time_does_not_wait_for_a_pause_in_the_others():
    steady = [(0.085 * index, 80, 1) for index in range(300)]
    results = run([steady[0], (0.01, 1500, 1), *steady[1:]], CHAT)
    assert 1.5 < ttfts(results)[1] < 10


def test_in_overload_shedding_refuses_at_once_and_keeps_the_rest_on_time():
    shedding = scenario(POLICY, CHAT, VARIED, "scheduler.shed=true")
    results = shedding.run(2 * shedding.saturated_qps)
    shed = [result for result in results if result.error]
    on_time = [result for result in results if latencies(result, "ttft")[0] <= 1]
    assert len(shed) > len(results) / 3 and len(on_time) > 0.97 * (len(results) - len(shed))
    assert np.quantile([result.ended - result.due for result in shed], 0.8) < 0.05
    assert len(on_time) / (results[-1].due - results[0].due) > 0.7 * shedding.saturated_qps


@pytest.mark.parametrize("limit", ["scheduler.max_num_seqs=4", "cache.memory=448KiB"], ids=["rows", "blocks"])
def test_a_request_that_would_wait_too_long_for_room_is_shed_at_once(limit):
    shedding = scenario(POLICY, CHAT, "workload={input_len: 90, output_len: 20}", "scheduler.shed=true", limit)
    results = shedding.run(2 * shedding.saturated_qps)
    refusals_s = [result.ended - result.due for result in results if result.error]
    assert len(results) / 3 < len(refusals_s) < 0.6 * len(results) and np.quantile(refusals_s, 0.7) < 0.05


def test_with_a_limit_on_gaps_alone_the_capacity_is_a_rate_at_which_prompts_do_not_pile_up():
    gaps_only = scenario(POLICY, "slo.p99_itl=16ms", "workload={input_len: 100, output_len: 30}", num_requests=300)
    assert not queue_keeps_growing(gaps_only.run(gaps_only.capacity()))


def test_an_idle_engine_sheds_nothing():
    (alone,) = run([(0, 3000, 1)], CHAT, "scheduler.shed=true")
    assert not alone.error and ttfts([alone])[0] > 3


def test_replicas_and_a_prefill_pool_shed_too_and_answer_every_request_once():
    pools = "disaggregation={prefill: 1, decode: 1, min_prompt_tokens: 32}"
    results = scenario(POLICY, CHAT, VARIED, pools, "scheduler.shed=true", num_requests=300).run(40)
    assert {(result.error, len(result.chunks) in (0, result.output_tokens)) for result in results} == {
        (None, True),
        ("shed", True),
    }
    assert all(result.chunks or result.error for result in results)


@pytest.mark.parametrize(("stop_token_ids", "expected"), [(frozenset([99]), 3), (frozenset(), 20)])
def test_max_tokens_caps_a_guessed_length_unless_eos_is_ignored(stop_token_ids, expected):
    core = Core(EngineConfig.of("fake", {"policy": "slo", "slo": {"p99_e2e": "1s"}}), FakeExecutor(100, 1, 1))
    lengths = core.scheduler.policy.forecast.lengths
    for length in range(1, 40):
        lengths.add(length)
    request = core.scheduler.add(NewRequest("a", [1], 3, stop_token_ids=stop_token_ids))
    assert lengths.tokens_left(request, 0.5) == expected


def test_a_request_gets_a_row_at_once_beside_one_with_many_answers():
    config = EngineConfig.of("fake", {"policy": "slo", "slo": {"p99_ttft": "3s"}, "max_num_seqs": 4})
    core = Core(config, FakeExecutor(1000, 1, 1))
    for index in range(50):
        core.handle(NewRequest(str(index), [1, 2], 200, group="many"))
    clock = itertools.count()
    for _ in range(10):
        core.step()
        core.tell_time(next(clock))
    core.handle(NewRequest("small", [3], 1))
    assert "small" in [new.request_id for _ in range(2) for new in core.step()]


def test_a_change_of_policy_keeps_the_requests_in_their_order():
    core = Core(EngineConfig.of("fake", {"max_num_seqs": 1}), FakeExecutor(100, 1, 1))
    rng = random.Random(0)
    finished = []
    for index in range(30):
        core.tell_time(index)
        core.handle(NewRequest(str(index), [1, 2], 3))
        limits = core.scheduler.limits.model_copy(update={"policy": rng.choice(["fcfs", "slo"])})
        core.scheduler.set_limits(limits, [Slo.parse("p99_ttft", "1h")])
        finished += [int(new.request_id) for new in core.step() if new.finish_reason]
    assert finished == list(range(10))


@pytest.mark.parametrize(
    ("knobs", "message"),
    [
        ({"policy": "slo"}, "needs a target"),
        ({"shed": True}, "shed needs policy: slo"),
        ({"policy": "slo", "slo": {"p99_latency": "1s"}}, "unknown SLO p99_latency"),
    ],
)
def test_settings_that_it_cannot_follow_are_refused(knobs, message):
    with pytest.raises(ConfigError, match=message):
        EngineConfig.of("fake", knobs)
