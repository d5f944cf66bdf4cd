"""A fake model that reads its context from the paged cache, as the real one does."""

import random
import zlib
from collections import defaultdict

from msgspec.structs import replace

from tune.engine.core.draft_lengths import DraftOffer
from tune.engine.core.speculation import Proposer
from tune.engine.kv_cache.groups import CacheGroups
from tune.engine.protocol import EngineInfo
from tune.engine.steps import LAST_SAMPLED, ChunkResult

BLOCK = 4
ONE_GROUP = CacheGroups()
FAKE_INFO = EngineInfo(
    backend="fake", dtype="none", vocab_size=20, max_model_len=1 << 30, num_blocks=100, block_size=BLOCK, cache_bytes=0
)


def next_token(context, seed):
    return zlib.crc32(bytes([seed, *context])) % 20


def window_of(kind):
    return getattr(kind, "window", 1 << 30)


def visible_tokens(context, groups):
    """Returns the part of a context that each cache group can see, one after the other."""
    return [token for kind in groups.kinds for token in context[-window_of(kind) :]]


def answer_alone(spec, groups=ONE_GROUP):
    """Returns a request's answer, computed without a scheduler or a cache."""
    shift = 20 * int(spec.adapter.digest) if spec.adapter else 0
    tokens = []
    while len(tokens) < spec.max_tokens and not (tokens and tokens[-1] in spec.stop_token_ids):
        context = [token + shift for token in spec.prompt_token_ids + tokens]
        tokens.append(next_token(visible_tokens(context, groups), spec.sampling.seed))
    return tokens


class FakeExecutor:
    """An executor whose next token is a hash of the cached context, so that any wrong block changes the answer.

    What it caches of a token is its id, shifted by the adapter that is in its request's slot at that time. Each block
    of a recurrent state holds all the tokens that the state has taken in, and apart from those the pending ones.
    """

    def __init__(self, num_blocks, depth, stages, groups=ONE_GROUP):
        self.info = replace(
            FAKE_INFO,
            max_model_len=max(num_blocks * BLOCK, 0 if groups.num_paged else 1000),
            num_blocks=num_blocks,
            groups=groups,
        )
        self.depth = max(depth, stages)
        self.stages = stages
        self.steps = []  # the chunks of each
        self.slots = {}  # the cache: a value by block and offset
        self.states = {}  # by block: its place in the state, the settled tokens, and the pending ones
        self.tables = defaultdict(dict)  # block tables, by row and group
        self.seeds = {}  # by row
        self.touched = {}  # the blocks that each step in flight reads
        self.last_sampled = {}  # by row
        self.adapter_slots = {}  # by row
        self.shifts = {None: 0}  # by adapter slot

    def forward(self, step, overlap):
        self.steps.append(step.chunks)
        busy = set().union(*self.touched.values())
        assert self.stages == 1 or not any(LAST_SAMPLED in chunk.token_ids for chunk in step.chunks)
        self.shifts |= {chunk.adapter[0]: 20 * int(chunk.adapter[1].digest) for chunk in step.chunks if chunk.adapter}
        for chunk in step.chunks:
            for new in chunk.new_blocks:
                self.tables[chunk.row, new.group].update(enumerate(new.block_ids, new.first_index))
            if chunk.sampling:
                self.seeds[chunk.row] = chunk.sampling.seed
                self.adapter_slots[chunk.row] = chunk.adapter[0] if chunk.adapter else None
            shift = self.shifts[self.adapter_slots[chunk.row]]
            values = [
                (self.last_sampled[chunk.row] if each == LAST_SAMPLED else each) + shift for each in chunk.token_ids
            ]
            if chunk.state:
                self._advance_state(chunk, values)
            for position, value in enumerate(values, chunk.start):
                for group in range(self.info.groups.num_paged):
                    block, offset = self._slot_of(chunk.row, group, position)
                    assert offset or block not in busy, "a block was reused while a step in flight touches it"
                    self.slots[block, offset] = value
                    self.states.pop(block, None)

    def _advance_state(self, chunk, values):
        update, kind = chunk.state, self.info.groups.state
        for source, destination in zip(update.sources, update.destinations, strict=True):
            self.states[destination] = self.states.get(source)
            self.slots |= {(destination, offset): self.slots.get((source, offset)) for offset in range(BLOCK)}
        for place, block in enumerate(self._state_blocks(chunk.row)):
            known = []
            if chunk.start:
                stored_place, settled, pending = self.states[block]
                assert stored_place == place and len(settled) == update.settled_before
                known = (settled + pending)[: chunk.start]
            known += values
            assert len(known) == chunk.start + len(values) <= update.settled_after + kind.max_pending
            self.states[block] = (place, known[: update.settled_after], known[update.settled_after :])
            self.slots |= {(block, offset): None for offset in range(BLOCK)}

    def _state_blocks(self, row):
        groups = self.info.groups
        return [
            self.tables[row, groups.num_paged][place] for place in range(groups.state.blocks if groups.state else 0)
        ]

    def _remembered(self, row, length):
        """Returns the first tokens that a row's state holds, on which all its blocks must agree."""
        found = {tuple(self.states[block][1] + self.states[block][2])[:length] for block in self._state_blocks(row)}
        assert len(found) <= 1
        return list(*found)

    def sample(self, step, edits):
        sampled, touched = [], set()
        for chunk in step.chunks:
            length = chunk.start + len(chunk.token_ids)
            tokens = []
            touched |= set(self._state_blocks(chunk.row))
            touched |= {block for block, _ in self._slots_read(chunk.row, chunk.start + 1, length)}
            for end in range(length + 1 - chunk.num_logits, length + 1):
                context = [self.slots[slot] for slot in self._slots_read(chunk.row, end, end)]
                context += self._remembered(chunk.row, end)
                tokens.append(next_token(context, self.seeds[chunk.row]))
            sampled.append(ChunkResult(tokens))
            if tokens:
                self.last_sampled[chunk.row] = tokens[0]
        self.touched[id(sampled)] = touched

        def result():
            del self.touched[id(sampled)]
            return sampled

        return result

    def _slots_read(self, row, shortest, longest):
        """Returns the cache slots that contexts of these lengths read."""
        groups = self.info.groups
        firsts = [max(shortest - window_of(kind), 0) for kind in groups.kinds[: groups.num_paged]]
        return [self._slot_of(row, group, p) for group, first in enumerate(firsts) for p in range(first, longest)]

    def _slot_of(self, row, group, position):
        return self.tables[row, group][position // BLOCK], position % BLOCK


class NoisyProposer(Proposer):
    """A proposer that offers drafts at most steps, of which three in four are right."""

    def __init__(self, groups=ONE_GROUP):
        self.rng = random.Random(0)
        self.groups = groups

    def offer(self, request):
        return DraftOffer(self.rng.randint(1, 9)) if self.rng.random() < 0.7 else None

    def propose(self, wanted):
        drafts = [[] for _ in wanted]
        for (request, _, length), own in zip(wanted, drafts, strict=True):
            for _ in range(length):
                seed = request.submitted.sampling.seed + (self.rng.random() < 0.25)
                own.append(next_token(visible_tokens(request.tokens + own, self.groups), seed))
        return drafts
