"""A fake model that reads its context from the paged cache, as the real one does."""

import random
import zlib
from collections import defaultdict

from msgspec.structs import replace

from tune.engine.core.draft_lengths import DraftOffer
from tune.engine.core.speculation import Proposer
from tune.engine.kv_cache.groups import CacheGroups
from tune.engine.protocol import LAST_SAMPLED, ChunkResult, EngineInfo

BLOCK = 4
ONE_GROUP = CacheGroups()
FAKE_INFO = EngineInfo(
    backend="fake", dtype="none", vocab_size=20, max_model_len=1 << 30, num_blocks=100, block_size=BLOCK, cache_bytes=0
)


def next_token(context, seed):
    return zlib.crc32(bytes([seed, *context])) % 20


def window_of(kind):
    return getattr(kind, "window", 1 << 30)


def seen(context, groups):
    """What each group has of it, end to end."""
    return [token for kind in groups.kinds for token in context[-window_of(kind) :]]


def answer_alone(spec, groups=ONE_GROUP):
    tokens, shift = [], 20 * int(spec.adapter.digest) if spec.adapter else 0
    while len(tokens) < spec.max_tokens and not (tokens and tokens[-1] in spec.stop_token_ids):
        tokens.append(
            next_token(seen([token + shift for token in spec.prompt_token_ids + tokens], groups), spec.sampling.seed)
        )
    return tokens


class FakeExecutor:
    """What it caches of a token is its id, moved by the adapter that is in its request's slot at that time."""

    def __init__(self, num_blocks, depth, stages, groups=ONE_GROUP):
        self.info = replace(FAKE_INFO, max_model_len=num_blocks * BLOCK, num_blocks=num_blocks, groups=groups)
        self.depth, self.stages = max(depth, stages), stages
        self.steps, self.slots, self.tables, self.seeds = [], {}, defaultdict(dict), {}
        self.touched = {}  # by each step in flight
        self.drawn = {}  # by each row
        self.adapter_slots, self.shifts = {}, {None: 0}

    def forward(self, step, overlap):
        self.steps.append(step.chunks)
        busy = set().union(*self.touched.values())
        assert self.stages == 1 or not any(LAST_SAMPLED in chunk.token_ids for chunk in step.chunks)
        self.shifts |= {chunk.adapter[0]: 20 * int(chunk.adapter[1].digest) for chunk in step.chunks if chunk.adapter}
        for chunk in step.chunks:
            for new in chunk.new_blocks:
                self.tables[chunk.row, new.group].update(enumerate(new.block_ids, new.first_index))
            if chunk.sampling:
                self.seeds[chunk.row], self.adapter_slots[chunk.row] = (
                    chunk.sampling.seed,
                    chunk.adapter and chunk.adapter[0],
                )
            for position, token in enumerate(chunk.token_ids, chunk.start):
                value = self.drawn[chunk.row] if token == LAST_SAMPLED else token
                for group in range(self.info.groups.count):
                    block, offset = self._place(chunk.row, group, position)
                    assert offset or block not in busy, "a block was reused while a step in flight touches it"
                    self.slots[block, offset] = value + self.shifts[self.adapter_slots[chunk.row]]

    def sample(self, step, edits):
        sampled, touched = [], set()
        for chunk in step.chunks:
            length, tokens = chunk.start + len(chunk.token_ids), []
            touched |= {block for block, _ in self._places(chunk.row, chunk.start + 1, length)}
            for end in range(length + 1 - chunk.num_logits, length + 1):
                tokens.append(
                    next_token([self.slots[p] for p in self._places(chunk.row, end, end)], self.seeds[chunk.row])
                )
            sampled.append(ChunkResult(tokens))
            self.drawn |= {chunk.row: tokens[0]} if tokens else {}
        self.touched[id(sampled)] = touched
        return lambda: (self.touched.pop(id(sampled)), sampled)[1]

    def _places(self, row, shortest, longest):
        """That contexts of these lengths read."""
        firsts = [max(shortest - window_of(kind), 0) for kind in self.info.groups.kinds]
        return [self._place(row, group, p) for group, first in enumerate(firsts) for p in range(first, longest)]

    def _place(self, row, group, position):
        return self.tables[row, group][position // BLOCK], position % BLOCK


class Guesser(Proposer):
    """Has an offer at most steps, and is right for three drafts in four."""

    def __init__(self, groups=ONE_GROUP):
        self.draw, self.groups = random.Random(0), groups

    def offer(self, request):
        return DraftOffer(self.draw.randint(1, 9)) if self.draw.random() < 0.7 else None

    def propose(self, wanted):
        drafts = [[] for _ in wanted]
        for (request, _, length), own in zip(wanted, drafts, strict=True):
            for _ in range(length):
                own.append(
                    next_token(
                        seen(request.tokens + own, self.groups),
                        request.spec.sampling.seed + (self.draw.random() < 0.25),
                    )
                )
        return drafts
