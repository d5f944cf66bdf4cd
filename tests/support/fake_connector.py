"""The real core over the fake model, with a KV store that can be slow and unreliable."""

from collections import defaultdict

from support.fake_model import BLOCK, ONE_GROUP, FakeExecutor, NoisyProposer
from tune.engine.config.schema import EngineConfig
from tune.engine.core.draft_lengths import DraftLengths
from tune.engine.core.loop import Core
from tune.engine.core.speculation import Speculation
from tune.engine.kv_cache.snapshot_keys import block_keys
from tune.engine.steps import TransferResult

_GARBAGE = ([99] * BLOCK, "garbage")


class Engine:
    """A core over the fake executor, and its KV connector, which moves blocks only when a transfer ends.

    A load first spoils all of its blocks, so the core can rely on none that it is not told of.
    """

    def __init__(self, store, leases, rng=None, blocks=100, depth=1, stages=1, drafts=0, groups=ONE_GROUP, **knobs):
        self.store = store
        self.leases = leases
        self.rng = rng  # if given, transfers are delayed and fail at random
        self.groups = groups
        self.is_stalled = False
        self.is_down = False
        self.executor = FakeExecutor(blocks, depth, stages, groups)
        self.in_flight = []
        self.started = []
        self.tokens = defaultdict(list)
        self.cached = {}
        self.ended = []
        speculation = Speculation(NoisyProposer(groups), DraftLengths(None), drafts) if drafts else None
        self.core = Core(EngineConfig.of("fake", knobs), self.executor, speculation, self)

    def step(self):
        for new in self.core.step():
            self.tokens[new.request_id] += new.token_ids
            self.cached[new.request_id] = new.num_cached_tokens
            if new.finish_reason:
                self.ended.append(new.request_id)

    def run(self):
        for _ in range(5000):
            self.step()
            if not self.core.has_work:
                return
        raise AssertionError("the requests never finished")

    # As a connector:

    def start(self, transfers):
        self.in_flight += transfers
        self.started += transfers

    def finished(self, wait):
        due = [each for each in self.in_flight if not self.is_stalled and (not self.rng or self.rng.random() < 0.3)]
        self.in_flight = [each for each in self.in_flight if each not in due]
        return list(map(self._move, due))

    def _move(self, transfer):
        if self.is_down:
            return TransferResult(transfer.number, 0, "late", "on purpose")
        fault = self.rng.choice(["late", "refused", "corrupt", *[None] * 12]) if self.rng else None
        if transfer.search:
            return TransferResult(transfer.number, 0, fault, "on purpose", [] if fault else transfer.search.run(self))
        snapshot = transfer.snapshot
        names = transfer.hashes + (block_keys(snapshot.key, len(snapshot.block_ids)) if snapshot else [])
        pairs = list(zip(names, transfer.all_block_ids, strict=True))
        pairs = pairs[: self.rng.randint(0, len(pairs))] if fault else pairs
        if transfer.kind == "release":
            self.leases.discard(transfer.lease)
        elif transfer.kind == "save":
            self.leases.update([transfer.lease] if transfer.lease else [])
            self.store.update((name, self._read(block)) for name, block in pairs)
            self.store.update(dict.fromkeys(("mark", mark) for mark in (snapshot.marks if snapshot else [])))
        else:
            pairs = pairs[: [*(name in self.store for name, _ in pairs), False].index(False)]
            for block in transfer.all_block_ids:
                self._write(block, *_GARBAGE)
            for name, block in pairs:
                self._write(block, *self.store[name])
        moved = [snapshot.end] if snapshot and len(pairs) == len(names) else []
        return TransferResult(transfer.number, min(len(pairs), len(transfer.hashes)), fault, "on purpose", moved)

    def _read(self, block):
        return [self.executor.slots.get((block, at)) for at in range(BLOCK)], self.executor.states.get(block)

    def _write(self, block, values, state):
        self.executor.slots.update(((block, at), value) for at, value in enumerate(values))
        self.executor.states[block] = state

    # As the contents of the store, for a search:

    def has_blocks(self, hashes):
        return [each in self.store or not self.groups.num_paged for each in hashes]

    def has_marks(self, marks):
        return [("mark", each) in self.store for each in marks]

    def has_snapshot(self, key, ends_inside_block):
        num_blocks = self.groups.state.blocks + (self.groups.num_paged if ends_inside_block else 0)
        return all(each in self.store for each in block_keys(key, num_blocks))
