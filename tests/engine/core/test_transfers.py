"""The scheduler's half of KV transfer, over a fake model and a store that is slow and unreliable."""

import itertools
import random

import pytest

from support.fake_connector import Engine
from support.fake_model import answer_alone
from support.marks import slow_except
from tune.engine.protocol import Abort, NewRequest, Sampling


def prefill_of(spec):
    return NewRequest(spec.request_id, spec.prompt_token_ids, 1, lease=spec.lease, is_prefill=True)


@pytest.mark.parametrize("seed", slow_except(range(60), quick=range(20)))
def test_no_fault_delay_preemption_or_abort_changes_a_token_or_leaves_a_block_or_a_lease(seed):
    rng, store, leases = random.Random(seed), {}, set()

    def engine():
        sizes = {"blocks": rng.choice([14, 30]), "depth": rng.randint(1, 2), "stages": rng.randint(1, 2)}
        limits = {"max_num_batched_tokens": rng.choice([5, 40]), "max_num_seqs": rng.choice([2, 8])}
        return Engine(store, leases, rng, **sizes, **limits, drafts=seed % 2 * 3, offload=rng.choice(["none", "store"]))

    prefill, decode, starts = engine(), engine(), [[rng.randrange(20) for _ in range(30)] for _ in range(3)]
    waiting = [
        NewRequest(str(n), [*rng.choice(starts)[: rng.randint(0, 30)], n % 20], rng.randint(1, 20), Sampling(seed=n))
        for n in range(30)
    ]
    specs, engine_of, aborted = {each.request_id: each for each in waiting}, {}, set()
    for _ in range(20_000):
        if waiting and rng.random() < 0.3:
            spec = waiting.pop()
            spec.lease = f"lease {spec.request_id}" if rng.random() < 0.7 else None
            engine_of[spec.request_id] = prefill if spec.lease else decode
            engine_of[spec.request_id].core.handle(prefill_of(spec) if spec.lease else spec)
        if engine_of and rng.random() < 0.03 and (name := rng.choice(list(engine_of))) not in decode.ended:
            engine_of.pop(name).core.handle(Abort(name))
            aborted.add(name)
        prefill.step()
        while prefill.ended:
            name = prefill.ended.pop()
            engine_of[name] = decode
            decode.core.handle(specs[name])
        decode.step()
        if not (waiting or prefill.core.has_work or decode.core.has_work):
            break
    assert sorted(decode.ended) == sorted(specs.keys() - aborted)
    assert all(decode.tokens[name] == answer_alone(specs[name]) for name in decode.ended)
    assert (prefill.core.load.used_blocks, decode.core.load.used_blocks, leases) == (0, 0, set())
    assert decode.core.load.loaded_tokens > 0


def test_a_request_that_waits_for_its_kv_holds_up_nobody_and_then_computes_its_last_block():
    store, leases = {}, set()
    prefill, decode, spec = Engine(store, leases), Engine(store, leases), NewRequest("long", [3] * 42, 5, lease="a")
    prefill.core.handle(prefill_of(spec))
    prefill.is_stalled = decode.is_stalled = True
    for _ in range(5):
        prefill.step()
    assert prefill.ended == []  # before its KV is stored
    prefill.is_stalled = False
    prefill.run()
    assert (prefill.ended, leases) == (["long"], {"a"})

    decode.core.handle(spec)
    decode.core.handle(NewRequest("short", [1], 5))
    for _ in range(5):
        decode.step()
    assert decode.ended == ["short"] and decode.core.load.transfers == 1
    decode.is_stalled = False
    decode.run()
    assert decode.tokens["long"] == answer_alone(spec) and leases == set()
    assert (decode.core.load.loaded_tokens, decode.core.load.computed_tokens) == (40, 2 + 1)


def test_a_fault_that_lasts_is_counted_each_time_and_logged_once(caplog):
    decode = Engine({}, set())
    for number in range(3):
        decode.core.handle(NewRequest(str(number), [number] * 20, 1, lease=str(number)))
    decode.run()
    assert decode.core.load.missing == 3 and len(caplog.records) == 1 and "0 of a prompt's 4 blocks" in caplog.text


def test_an_outage_that_a_release_meets_first_is_logged_once(caplog):
    decode = Engine({}, set())
    decode.is_down = True
    decode.core.handle(Abort("gone", lease="a"))
    decode.core.handle(Abort("gone too", lease="b"))
    decode.core.handle(NewRequest("long", [3] * 20, 1, lease="c"))
    decode.run()
    assert decode.core.load.late == 4
    assert caplog.messages == ["A KV release failed, so its lease is left to expire: on purpose"]


def test_a_later_outage_is_logged_too_though_no_load_found_anything_between(caplog):
    prefill, lines, names = Engine({}, set()), [], map(str, itertools.count())
    for count, prefill.is_down in [(150, True), (5, False), (1, True), (60, False), (1, True)]:
        for name in itertools.islice(names, count):  # a load that finds nothing, and then a save
            prefill.core.handle(prefill_of(NewRequest(name, [*map(int, name.zfill(3)), *[1] * 17], 1, lease=name)))
            prefill.run()
        lines.append(len(caplog.records))
    assert lines == [1, 1, 1, 1, 2] and prefill.core.load.saved_tokens > prefill.core.load.loaded_tokens == 0
