from collections import Counter

from tune.engine.frontend.routing.router import Router
from tune.engine.protocol import EngineLoad

NAMES, LONG = ["a", "b", "c"], list(range(640))


def router_with(*loads, cache_tokens=10_000):
    router = Router(seed=0)
    for name, load in zip(NAMES, loads, strict=True):
        router.add(name, cache_tokens)
        router.report(name, load, 0)
    return router


def test_one_that_waits_counts_as_four_that_run():
    assert (
        router_with(EngineLoad(running=5), EngineLoad(running=0, waiting=1), EngineLoad(running=2, waiting=1)).choose(
            NAMES, [1]
        )
        == "b"
    )
    assert (
        router_with(EngineLoad(running=3), EngineLoad(running=0, waiting=1), EngineLoad(running=2, waiting=1)).choose(
            NAMES, [1]
        )
        == "a"
    )


def test_a_burst_is_spread_before_any_replica_has_answered():
    router = router_with(EngineLoad(), EngineLoad(), EngineLoad(running=8))
    assert Counter(router.choose(NAMES, [1]) for _ in range(10)) == {"a": 4, "b": 4, "c": 2}
    router.report("c", EngineLoad(), 2, taken=2)
    router.report("c", EngineLoad(running=99), 1)  # older, from the coordinator
    assert [router.choose(NAMES, [1]) for _ in range(4)] == ["c"] * 4


def test_a_prefix_attracts_a_request_unless_its_replica_is_much_busier():
    def chosen(running, tokens=LONG, salt=None, prepare=lambda _: None, **sizes):
        router = router_with(EngineLoad(), EngineLoad(running=1), EngineLoad(running=1), **sizes)
        assert router.choose(NAMES, LONG) == "a"
        router.report("a", EngineLoad(running=running), 1, taken=1)
        prepare(router)
        return router.choose(NAMES, tokens, salt)

    assert chosen(8) == chosen(4, [*LONG[:320], *[7] * 320]) == "a"
    assert "a" not in (chosen(10), chosen(8, [*LONG[:320], *[7] * 320]), chosen(2, [7, *LONG[1:]]), chosen(2, salt="x"))
    assert chosen(2, prepare=Router.forget_prefixes) != "a" and chosen(4, cache_tokens=128) != "a"


def test_a_prefix_that_a_model_without_keys_has_seen_does_not_keep_a_long_prompt_from_the_prefill_pool():
    def second_choice(caches_keys):
        router = Router(seed=0)
        for name in ("decode", "prefill"):
            router.add(name, 10**12, caches_keys)
        router.choose(["decode"], LONG)
        return router.choose(["decode"], [*LONG, 1], prefillers=["prefill"], min_prefill_tokens=100)

    assert (second_choice(caches_keys=True), second_choice(caches_keys=False)) == ("decode", "prefill")
