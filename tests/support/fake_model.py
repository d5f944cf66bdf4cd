"""A fake model that reads its context from the paged cache, as the real one does."""

import random
import zlib
from collections import defaultdict

from tune.engine.core.pacing import Offer
from tune.engine.core.speculation import Proposer
from tune.engine.protocol import LAST_DRAWN, ChunkResult, EngineInfo

BLOCK = 4


def next_token(context, seed):
    return zlib.crc32(bytes([seed, *context])) % 20


def answer_alone(spec):
    tokens = []
    while len(tokens) < spec.max_tokens and not (tokens and tokens[-1] in spec.stop_token_ids):
        tokens.append(next_token(spec.prompt_token_ids + tokens, spec.sampling.seed))
    return tokens


class FakeExecutor:
    def __init__(self, num_blocks, depth, stages):
        self.info = EngineInfo("fake", "none", 20, num_blocks * BLOCK, num_blocks, BLOCK, 0)
        self.depth, self.stages = max(depth, stages), stages
        self.steps, self.slots, self.tables, self.seeds = [], {}, defaultdict(dict), {}
        self.touched = {}  # by each step in flight
        self.drawn = {}  # by each row

    def forward(self, step, overlap):
        self.steps.append(step)
        busy = set().union(*self.touched.values())
        assert self.stages == 1 or not any(LAST_DRAWN in chunk.token_ids for chunk in step)
        for chunk in step:
            table = self.tables[chunk.row]
            table.update(enumerate(chunk.new_block_ids, chunk.first_new_block))
            if chunk.sampling:
                self.seeds[chunk.row] = chunk.sampling.seed
            for position, token in enumerate(chunk.token_ids, chunk.start):
                block = table[position // BLOCK]
                assert position % BLOCK or block not in busy, "a block was reused while a step in flight touches it"
                self.slots[block, position % BLOCK] = self.drawn[chunk.row] if token == LAST_DRAWN else token

    def sample(self, step, steers):
        sampled, touched = [], set()
        for chunk in step:
            places = [
                (self.tables[chunk.row][p // BLOCK], p % BLOCK) for p in range(chunk.start + len(chunk.token_ids))
            ]
            touched |= {block for block, _ in places}
            context, ends = [self.slots[p] for p in places], range(len(places) - chunk.num_logits, len(places))
            tokens = [next_token(context[: end + 1], self.seeds[chunk.row]) for end in ends]
            sampled.append(ChunkResult(tokens))
            self.drawn |= {chunk.row: tokens[0]} if tokens else {}
        self.touched[id(sampled)] = touched
        return lambda: (self.touched.pop(id(sampled)), sampled)[1]


class Guesser(Proposer):
    """Has an offer at most steps, and is right for three drafts in four."""

    def __init__(self):
        self.draw = random.Random(0)

    def offer(self, request):
        return Offer(self.draw.randint(1, 9)) if self.draw.random() < 0.7 else None

    def propose(self, wishes):
        drafts = [[] for _ in wishes]
        for (request, _, length), own in zip(wishes, drafts, strict=True):
            for _ in range(length):
                own.append(next_token(request.tokens + own, request.spec.sampling.seed + (self.draw.random() < 0.25)))
        return drafts
