"""Recurrent states in the second tier and between pools, through the real core over the fake model."""

import random

import pytest

from support.fake_connector import Engine
from support.fake_model import BLOCK, answer_alone
from support.marks import slow_except
from tune.engine.config.schema import EngineConfig
from tune.engine.frontend.routing.disaggregation import AvailableReplicas, DisaggregatedRequest
from tune.engine.frontend.routing.router import Router
from tune.engine.kv_cache.groups import CacheGroups
from tune.engine.kv_cache.spec import FullAttention, RecurrentState
from tune.engine.protocol import Abort, NewRequest, NewTokens, Sampling

STATE = RecurrentState(pages=2, layers=2, max_pending=4)
HYBRID, ONLY_STATE = CacheGroups((FullAttention(), STATE)), CacheGroups((STATE,))
both_kinds = pytest.mark.parametrize("groups", [HYBRID, ONLY_STATE], ids=["hybrid", "only recurrent"])
SPLIT = EngineConfig.of("fake", {"disaggregation": {"prefill": 1, "min_prompt_tokens": 1}})
SPLIT = SPLIT.model_copy(update={"cache": SPLIT.cache.model_copy(update={"block_size": BLOCK})})


def text(length, seed=0):
    return random.Random(seed).choices(range(20), k=length)


def ask(engine, prompt, max_tokens=1, **fields):
    """Runs a request alone, checks its answer, and returns that with its prefix hit."""
    spec = NewRequest(str(len(engine.ended)), prompt, max_tokens, **fields)
    engine.core.handle(spec)
    engine.run()
    assert engine.tokens[spec.request_id] == answer_alone(spec, engine.groups) and not engine.core.load.used_blocks
    return engine.tokens[spec.request_id], engine.cached[spec.request_id]


def route(routing):
    """Returns the pool that a request goes to next, and what is sent there."""
    router = Router()
    for name in ("decode", "prefill"):
        router.add(name, 1000)
    name = routing.request.request_id
    return routing.route(SPLIT, router, AvailableReplicas(["decode"], ["prefill"]), lambda: f"lease {name}")


def through_both(prefill, decode, spec, between=lambda: None):
    """Returns how many tokens each engine computed."""
    routing, computed = DisaggregatedRequest(spec), []
    for engine in (prefill, decode):
        before = engine.core.load.computed_tokens
        engine.core.handle(route(routing)[1])
        engine.run()
        computed.append(engine.core.load.computed_tokens - before)
        if engine is prefill:
            assert engine.leases
            between()
    assert decode.tokens[spec.request_id] == answer_alone(spec, decode.groups) and not decode.leases
    return computed


@both_kinds
@pytest.mark.parametrize("knobs", [{}, {"depth": 2}, {"drafts": 3}, {"stages": 2}], ids=str)
@pytest.mark.parametrize("rewrites", [False, True], ids=["kept answers", "rewritten answers"])
def test_after_a_restart_each_turn_computes_as_little_as_with_a_local_hit(groups, knobs, rewrites):
    store, history = {}, []
    local = Engine({}, set(), groups=groups, **knobs)
    for turn in range(7):
        history += text(6 + turn, turn)
        prompt = [*history, 1, 2, 3]
        whole = answer_alone(NewRequest("", prompt, 9), groups)
        fields = {"stable_len": len(history), "stop_token_ids": frozenset(whole[6:7] if turn % 2 else [])}
        restarted = Engine(store, set(), groups=groups, offload="store", **knobs)
        answer, cached = ask(restarted, prompt, 9, **fields)
        assert (answer, cached) == ask(local, prompt, 9, **fields)
        assert restarted.core.load.loaded_tokens == cached and (cached > 0) == (turn > 0)
        history += [0] if rewrites else [1, 2, 3, *answer]


@both_kinds
def test_saved_tokens_count_each_full_block_once(groups):
    engine = Engine({}, set(), groups=groups, offload="store")
    ask(engine, text(22), 9, stable_len=18)
    assert engine.core.load.saved_tokens == 28


def test_kv_without_a_snapshot_after_it_and_a_snapshot_without_its_kv_are_not_loaded():
    store = {}
    first = Engine(store, set(), groups=HYBRID, offload="store")
    answer, _ = ask(first, text(30), 9, stable_len=10)
    del store[max((each.chain for each in first.started), key=len)[4]]
    for prompt, loaded in [(text(29), 10), (text(30) + answer, 10), ([*text(9), 21, 21, 21], 0)]:
        engine = Engine(dict(store), set(), groups=HYBRID, offload="store")
        assert ask(engine, prompt)[1] == loaded
        assert sum(len(each.hashes) for each in engine.started if each.kind == "load") == loaded // BLOCK


def test_a_loaded_snapshot_serves_later_requests_from_the_prefix_cache():
    store = {}
    ask(Engine(store, set(), groups=HYBRID, offload="store"), text(21), 2)
    engine = Engine(store, set(), groups=HYBRID, offload="store")
    assert [ask(engine, text(20) + [user] * 3)[1] for user in (20, 21)] == [20, 20]
    assert engine.core.load.loaded_tokens == 20


@pytest.mark.parametrize(
    ("blocks", "cached"), [(100, 13), (HYBRID.blocks_for(42, BLOCK), 0)], ids=["copy", "taken over"]
)
def test_a_failed_load_falls_back_to_the_local_hit_unless_it_has_overwritten_that(blocks, cached):
    store = {}
    ask(Engine(store, set(), groups=HYBRID, offload="store"), text(40))
    engine = Engine(store, set(), groups=HYBRID, blocks=blocks, offload="store")
    ask(engine, text(14))
    spec = NewRequest("long", text(40), 2)
    engine.core.handle(spec)
    while not any(each.kind == "load" for each in engine.in_flight):
        engine.step()
    store.clear()
    engine.run()
    assert (engine.tokens["long"], engine.cached["long"]) == (answer_alone(spec, HYBRID), cached)
    assert engine.core.load.loaded_tokens == 0


@both_kinds
@pytest.mark.parametrize("length", [40, 41, 42])
def test_the_decode_engine_computes_only_what_follows_the_handover(groups, length):
    store, leases = {}, set()
    prefill, decode = (Engine(store, leases, groups=groups) for _ in range(2))
    handover = (length - 1) // BLOCK * BLOCK
    assert through_both(prefill, decode, NewRequest("a", text(length), 5)) == [handover + 1, length - handover]
    assert decode.core.load.loaded_tokens == prefill.core.load.saved_tokens == handover
    other = Engine(store, leases, groups=groups)
    assert through_both(prefill, other, NewRequest("b", text(length), 5)) == [1, length - handover]
    assert decode.core.load.missing == other.core.load.missing == 0


@both_kinds
@pytest.mark.parametrize("stable_len", [30, 31, 32])
def test_both_pools_keep_the_snapshot_before_the_generation_prompt(groups, stable_len):
    store, leases = {}, set()
    prefill, decode = (Engine(store, leases, groups=groups) for _ in range(2))
    history = text(stable_len)
    first = NewRequest("a", [*history, 1, 2, 3], 5, stable_len=stable_len)
    assert through_both(prefill, decode, first) == [stable_len + 1, 3]
    assert ask(decode, [*history, 0, 0])[1] == stable_len
    second = NewRequest("b", [*history, *[0] * 20, 1, 2, 3], 5, stable_len=stable_len + 20)
    assert through_both(prefill, decode, second) == [21, 3]


def test_a_resumed_request_keeps_its_stable_length():
    routing = DisaggregatedRequest(NewRequest("a", text(33), 9, stable_len=30))
    for _ in range(2):
        assert len(route(routing)[1].prompt_token_ids) == 31
        assert route(routing)[1].stable_len == 30
        routing.take(NewTokens(request_id="a", token_ids=[1], finish_reason=None, num_cached_tokens=0))


@both_kinds
def test_a_state_that_was_promised_and_is_gone_counts_as_missing(groups, caplog):
    store, leases = {}, set()
    prefill, decode = (Engine(store, leases, groups=groups) for _ in range(2))
    assert through_both(prefill, decode, NewRequest("a", text(42), 5), store.clear) == [41, 42]
    assert decode.core.load.missing == 1 and "the state after a prompt's 40 tokens" in caplog.text


@both_kinds
@pytest.mark.parametrize("seed", slow_except(range(150), quick=range(10)))
def test_no_fault_eviction_preemption_or_abort_changes_a_token_or_leaves_a_block_or_a_lease(groups, seed):
    rng, store, leases = random.Random(seed), {}, set()

    def engine():
        blocks = groups.blocks_for(90, BLOCK) + rng.choice([0, 5, 40])
        sizes = {"blocks": blocks, "depth": rng.randint(1, 2), "stages": rng.randint(1, 2), "drafts": seed % 2 * 3}
        limits = {"max_num_batched_tokens": rng.choice([5, 40]), "max_num_seqs": rng.choice([2, 8])}
        return Engine(store, leases, rng, groups=groups, **sizes, **limits, offload=rng.choice(["none", "store"]))

    def new_request(number):
        history = rng.choice(histories)
        prompt = history[: rng.choice([70, rng.randint(0, 70)])] + text(rng.randint(1, 8), number)
        stable_len = rng.choice([None, max(len(prompt) - 3, 0)])
        stops = frozenset(rng.sample(range(20), 2))
        spec = NewRequest(str(number), prompt, rng.randint(1, 12), Sampling(seed=number), stops, stable_len=stable_len)
        histories.append(prompt + answer_alone(spec, groups))
        return spec

    engines, histories = {"prefill": engine(), "decode": engine()}, [text(20, seed)]
    prefill, decode = engines.values()
    specs = [new_request(number) for number in range(40)]
    waiting, routings, engine_of, aborted = specs[::-1], {}, {}, set()

    def send(name, pool, message):
        engine_of[name] = engines[pool]
        engine_of[name].core.handle(message)

    for _ in range(30_000):
        if waiting and rng.random() < 0.1:
            spec = waiting.pop()
            routing = routings[spec.request_id] = DisaggregatedRequest(spec)
            send(spec.request_id, *(route(routing) if rng.random() < 0.7 else ("decode", spec)))
        if engine_of and rng.random() < 0.02 and (name := rng.choice(list(engine_of))) not in decode.ended:
            engine_of.pop(name).core.handle(Abort(name))
            aborted.add(name)
        if store and rng.random() < 0.05:
            del store[rng.choice(list(store))]
        prefill.step()
        while prefill.ended:
            name = prefill.ended.pop()
            send(name, *route(routings[name]))
        decode.step()
        if not (waiting or prefill.core.has_work or decode.core.has_work):
            break
    expected = {each.request_id: answer_alone(each, groups) for each in specs if each.request_id not in aborted}
    assert {name: decode.tokens[name] for name in decode.ended} == expected
    assert (prefill.core.load.used_blocks, decode.core.load.used_blocks, leases) == (0, 0, set())
    assert decode.core.load.loaded_tokens > 0
