"""Two steps in flight give the tokens of one, through stops, aborts, grammars and preemption."""

import random

import pytest

from support.marks import slow_except
from support.models import VOCAB_SIZE, random_prompt
from tune.engine import SamplingParams, StructuredOutputsParams
from tune.engine.protocol import Abort, LogitsRules, NewRequest, Sampling

BLOCK_BYTES = 16 * 2 * 2 * 32 * 4


def run(llm, specs, abort_at):
    """Requests arrive a step apart, and some are aborted on their way."""
    core, tokens, waiting = llm.core, {spec.request_id: [] for spec in specs}, list(specs)
    while waiting or core.has_work:
        if waiting:
            core.handle(waiting.pop(0))
        for new in core.step():
            tokens[new.request_id] += new.token_ids
            if len(tokens[new.request_id]) == abort_at.get(new.request_id):
                core.handle(Abort(new.request_id))
    return tokens


@pytest.mark.parametrize("seed", slow_except(range(8), quick=range(4)))
def test_random_traffic_gets_the_same_tokens(make_llm, seed):
    rng = random.Random(seed)
    specs = [
        NewRequest(
            str(index),
            random_prompt(rng.randint(1, 60), rng.randrange(4)),
            rng.randint(1, 50),
            Sampling(temperature=rng.choice([0, 1.0]), seed=index),
            frozenset(rng.sample(range(VOCAB_SIZE), rng.choice([0, 30]))),
            rules=rng.choice([None, None, LogitsRules(frequency_penalty=2, min_tokens=2)]),
        )
        for index in range(40)
    ]
    abort_at = {str(index): rng.randint(1, 9) for index in rng.sample(range(40), 10)}
    knobs = {"cache_memory": 8 * BLOCK_BYTES, "max_model_len": 128, "max_num_batched_tokens": rng.choice([7, 64])}
    plain, overlapped = make_llm(), make_llm(async_scheduling=True, max_num_seqs=rng.choice([3, 16]), **knobs)
    assert run(overlapped, specs, abort_at) == run(plain, specs, abort_at)
    assert overlapped.core.scheduler.num_preemptions > 0


def test_grammars_and_stop_strings_end_answers_at_the_same_token(make_llm):
    each = [
        SamplingParams(seed=seed, max_tokens=60, logprobs=1, **settings)
        for seed in range(4)
        for settings in (
            {"structured_outputs": StructuredOutputsParams(regex="[a-f]{3,9}!")},
            {"structured_outputs": StructuredOutputsParams(json={"type": "array", "items": {"type": "boolean"}})},
            {"stop": ["e", "o"], "n": 2},
        )
    ]
    plain, overlapped = (
        [output.outputs for output in make_llm(async_scheduling=on).generate([[5, 6]] * 12, each, use_tqdm=False)]
        for on in (False, True)
    )
    assert overlapped == plain
    assert sum(choice.finish_reason == "stop" for choices in plain for choice in choices) >= 10
