"""Prefix hits of a model with recurrent layers, through the real core over the fake model."""

import random

import pytest

from support.fake_core import Harness
from support.fake_model import BLOCK, answer_alone
from tune.engine.kv_cache.groups import CacheGroups
from tune.engine.kv_cache.spec import FullAttention, RecurrentState
from tune.engine.protocol import LogitsRules, NewRequest, ResetPrefixCache

STATE = RecurrentState(pages=3, layers=2, max_pending=5)
HYBRID, ONLY_STATE = CacheGroups((FullAttention(), STATE)), CacheGroups((STATE,))
both_kinds = pytest.mark.parametrize("groups", [HYBRID, ONLY_STATE], ids=["hybrid", "only recurrent"])


def text(length, seed=0):
    return random.Random(seed).choices(range(20), k=length)


def ask(harness, prompt, max_tokens=1, **fields):
    """Runs a request alone, checks its answer, and returns that with its prefix hit."""
    name = str(len(harness.finished))
    spec = harness.add(name, prompt, max_tokens, **fields)
    harness.run()
    assert harness.tokens[name] == answer_alone(spec, harness.core.info.groups)
    return harness.tokens[name], harness.cached[name]


@both_kinds
@pytest.mark.parametrize("knobs", [{}, {"depth": 2}, {"drafts": 4}, {"stages": 2}], ids=str)
@pytest.mark.parametrize("stops", [False, True], ids=["length", "stop"])
def test_the_next_turn_goes_on_from_the_end_of_the_answer(groups, knobs, stops):
    harness, prompt = Harness(groups=groups, **knobs), []
    for turn in range(8):
        computed = len(prompt) - 1
        prompt = prompt + text(5 + turn, turn)
        whole = answer_alone(NewRequest("", prompt, 9), groups)
        answer, cached = ask(harness, prompt, 9, stop_token_ids=frozenset(whole[5:6] if stops else []))
        assert cached == max(computed, 0)
        prompt += answer


@both_kinds
def test_a_turn_that_rewrites_the_last_answer_goes_on_from_before_the_generation_prompt(groups):
    harness, history = Harness(groups=groups), []
    for turn in range(8):
        before = len(history)
        history += [0] * bool(turn) + text(6 + turn, turn)  # the rewritten answer differs from its first token on
        assert ask(harness, [*history, 1, 2, 3], 7, stable_len=len(history))[1] == before


@both_kinds
def test_a_repeated_prompt_computes_one_token_and_the_first_pays_no_step_for_that(groups):
    harness = Harness(groups=groups)
    assert ask(harness, text(23), 3)[1] == 0
    assert harness.counts() == [[23], [1], [1]]
    assert ask(harness, text(23), 3)[1] == 22


@both_kinds
@pytest.mark.parametrize("length", [23, 24, 25])
def test_a_prompt_whose_answer_is_one_token_can_be_repeated_too(groups, length):
    harness = Harness(groups=groups)
    assert [ask(harness, text(length))[1] for _ in range(3)] == [0, length - 1, length - 1]


def test_keys_that_were_computed_again_last_as_long_as_the_snapshot_after_them():
    harness, system = Harness(groups=HYBRID, num_blocks=38), text(3 * BLOCK)
    ask(harness, system + [1] * 9, 2)
    ask(harness, system + [2] * 9, 2)
    for seed in (1, 2):  # these evict the blocks of the first request
        ask(harness, text(21, seed))
    assert ask(harness, system + [2] * 9)[1] == 20


def test_a_shared_beginning_gets_a_snapshot_once_two_prompts_have_parted_there():
    harness, system = Harness(groups=HYBRID), text(10 * BLOCK)
    assert [ask(harness, system + [user] * 9)[1] for user in range(4)] == [0, 0, len(system), len(system)]


def test_snapshots_in_a_long_prompt_take_no_more_blocks_than_its_keys():
    harness, prompt = Harness(groups=HYBRID, num_blocks=1000, max_num_batched_tokens=9), text(100 * BLOCK)
    ask(harness, prompt)
    copied = sum(len(chunk.state.destinations) for step in harness.executor.steps for chunk in step)
    assert 60 < copied <= 100
    assert 200 - (STATE.blocks + 1) * BLOCK - 9 <= ask(harness, [*prompt[:200], 21])[1] <= 200


def test_where_a_copy_does_not_fit_a_request_takes_the_snapshot_over():
    harness = Harness(groups=HYBRID, num_blocks=HYBRID.blocks_for(40, BLOCK))
    answer, _ = ask(harness, text(21), 6)
    assert ask(harness, text(21) + answer + text(8), 4)[1] == 26


def test_a_preempted_request_goes_on_from_its_own_state():
    harness = Harness(groups=HYBRID)
    spec = harness.add("a", text(10), 12)
    for _ in range(5):
        harness.step()
    harness.scheduler._preempt(harness.scheduler.running[0])
    harness.run()
    assert harness.tokens["a"] == answer_alone(spec, HYBRID) and harness.counts() == [[10]] + [[1]] * 11


@both_kinds
def test_salts_resets_and_the_setting_all_keep_snapshots_apart(groups):
    harness = Harness(groups=groups)
    ask(harness, text(9), 2)
    assert ask(harness, text(9), 2, cache_salt="other")[1] == 0
    harness.core.handle(ResetPrefixCache())
    assert ask(harness, text(9), 2)[1] == 0
    harness = Harness(groups=groups, prefix_caching=False)
    assert [ask(harness, text(9), 2, stable_len=4)[1] for _ in range(2)] == [0, 0]
    assert harness.counts() == [[9], [1]] * 2


@both_kinds
@pytest.mark.parametrize("depth", [1, 2])
def test_a_sample_that_is_deferred_does_not_enter_the_state_twice(groups, depth):
    class SlowGrammar:
        done, cost_s = False, 0.03

        def mask(self):
            return None

        def advance(self, token_id):
            pass

    harness = Harness(groups=groups, depth=depth)
    specs = [NewRequest(str(seed), text(5, seed), 6, rules=LogitsRules()) for seed in range(5)]
    for spec in specs:
        harness.core.handle(spec, SlowGrammar())
    harness.run()
    assert len(harness.executor.steps) > 6
    assert harness.tokens == {spec.request_id: answer_alone(spec, groups) for spec in specs}


def test_a_state_whose_step_was_interrupted_is_no_snapshot():
    harness = Harness(groups=HYBRID)
    harness.add("a", text(9), 9)
    for _ in range(3):
        harness.step()
    forward = harness.executor.forward

    def interrupted(step, overlap):
        raise KeyboardInterrupt

    harness.executor.forward = interrupted
    with pytest.raises(KeyboardInterrupt):
        harness.step()
    harness.executor.forward = forward
    assert ask(harness, text(9) + harness.tokens["a"] + [1])[1] == 8


def test_the_index_forgets_what_was_evicted():
    harness = Harness(groups=ONLY_STATE, num_blocks=5 * STATE.blocks)
    for seed in range(200):
        ask(harness, text(9, seed), 2)
    assert sum(map(len, harness.core.kv_cache.states.snapshots._ends.values())) <= 12


def test_a_chat_needs_room_only_for_its_keys_and_two_states():
    harness = Harness(groups=HYBRID, num_blocks=HYBRID.blocks_for(40, BLOCK) + STATE.blocks + 1)
    ask(harness, [*text(21), 1, 2, 3], 6, stable_len=21)
    assert ask(harness, [*text(21), 0, *text(8)], 4)[1] == 21
