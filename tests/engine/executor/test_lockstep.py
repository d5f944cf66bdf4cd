"""Experts that are spread over replicas."""

import asyncio
import random
import time

import pytest

from support.families import save_family
from support.marks import slow
from support.models import random_prompt
from tune.engine import AsyncLLM, ConfigError, SamplingParams
from tune.engine.config.schema import EngineConfig
from tune.engine.executor.lockstep import Vote, VoteResult, Wake, Waves

SEEDED = SamplingParams(seed=3, max_tokens=20, ignore_eos=True, logprobs=0)
pytestmark = pytest.mark.filterwarnings("ignore:.* workers with")


@pytest.mark.parametrize("seed", range(20))
def test_all_run_the_same_steps_and_rest_once_none_has_work(seed):
    rng, replicas = random.Random(seed), range(3)
    waves, work, ran = Waves(3), [[] for _ in replicas], [[] for _ in replicas]
    is_awake, voted = [False] * 3, {}
    for turn in range(2000):
        if turn < 600 and rng.random() < 0.05:
            rng.choice(work).extend(rng.choices(range(1, 9), k=rng.randint(1, 4)))
        if (own := rng.choice(replicas)) not in voted and (work[own] or is_awake[own]):
            voted[own] = work[own].pop() if work[own] else 0
            for other, message in waves.take(Vote(own, voted[own])):
                is_awake[other] = isinstance(message, Wake) or message.rows > 0
                if isinstance(message, VoteResult):
                    assert message.rows >= voted.pop(other)
                    ran[other].append(message.rows)
    assert ran[0] == ran[1] == ran[2] and ran[0].count(0) > 1
    assert (work, is_awake, voted) == ([[], [], []], [False] * 3, {})


async def answer(llm, prompt):
    return [output async for output in llm.generate(prompt, SEEDED)][-1].outputs


def settled_loads(llm):
    """Returns each replica's computed tokens and dummy steps, once they stand still."""
    coordinator = llm._engine.coordinator
    before = None
    for _ in range(50):
        time.sleep(0.4)
        now = sorted((each.load.computed_tokens, each.load.dummy_steps) for each in coordinator.members)
        if now == before:
            return now
        before = now
    pytest.fail("the replicas never went idle")


@pytest.mark.parametrize(
    "knobs",
    [
        {},
        slow({"backend": "reference", "tensor": 2, "async_scheduling": True}),
        slow({"speculative_config": {"method": "ngram"}}),
    ],
    ids=["native", "gloo", "drafts"],
)
@pytest.mark.usefixtures("forked_engines")
def test_with_traffic_on_one_replica_or_both_tokens_match_one_process_and_all_go_idle(make_llm, tmp_path, knobs):
    save_family(tmp_path, "qwen3_moe")
    prompts = [random_prompt(length, length) for length in (150, 3, 40, 90, 7, 200)]
    expected = [each.outputs for each in make_llm(tmp_path).generate(prompts, SEEDED, use_tqdm=False)]

    def comparable(answers):
        return [each[0].token_ids for each in answers] if "backend" in knobs else answers

    async def run(llm):
        assert comparable([await answer(llm, prompts[0])]) == comparable(expected[:1])
        (idle, dummies), (busy, _) = settled_loads(llm)
        assert (idle, busy) == (0, 150) and dummies >= 12
        assert comparable(await asyncio.gather(*(answer(llm, each) for each in prompts))) == comparable(expected)
        assert all(computed for computed, _ in settled_loads(llm))

    with AsyncLLM(
        tmp_path, data=2, enable_expert_parallel=True, cache_memory="8MiB", max_num_batched_tokens=100, **knobs
    ) as llm:
        asyncio.run(asyncio.wait_for(run(llm), 120))


@pytest.mark.parametrize("knobs", [{"pipeline": 2}, {"data": {"min": 1, "max": 2}}, {"disaggregation": {"prefill": 1}}])
def test_layouts_that_cannot_run_in_lockstep_are_refused(knobs):
    with pytest.raises(ConfigError, match="expert"):
        EngineConfig.of("any", {"expert": True, "data": 2} | knobs)
