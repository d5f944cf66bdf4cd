"""Drafts with a small model, which has a block pool and a prefix cache of its own."""

from dataclasses import dataclass

from tune.engine.config.schema import EngineConfig
from tune.engine.core.pacing import Offer
from tune.engine.core.request import Request
from tune.engine.core.scheduler import Plan
from tune.engine.core.speculation import Proposer, Wish
from tune.engine.kv_cache.block_pool import BlockPool
from tune.engine.protocol import Chunk, Drafter, EngineInfo
from tune.engine.speculative.rounds import draft, drafting


@dataclass
class _Progress:
    block_ids: list[int]
    num_computed: int  # may include drafts, until their step is committed
    num_published_blocks: int
    num_sent_blocks: int = 0


class DraftModelProposer(Proposer):
    """The small model sees a request only when that drafts, and then catches up by at most one budget a step."""

    runs_a_model = True

    def __init__(self, config: EngineConfig, info: EngineInfo, drafter: Drafter) -> None:
        self.pool = BlockPool(info.of_draft.num_blocks)
        self._config, self._drafter, self._block_size = config, drafter, info.block_size
        self._progress: dict[Request, _Progress] = {}

    def offer(self, request: Request) -> Offer | None:
        progress, length = self._progress.get(request), len(request.tokens)
        # Hashing a long prompt at every step would cost more than it could show. The target's hit is a good guess.
        computed = progress.num_computed if progress else min(request.num_cached_tokens or 0, length - 1)
        room = self._drafter.context_len - length
        return Offer(room, behind=length - 1 - computed) if room > 0 else None

    def propose(self, wishes: list[Wish]) -> list[list[int]]:
        budget, firsts, counts = self._config.scheduler.max_num_batched_tokens, dict[Request, Chunk](), list[int]()
        # Those that are nearly up to date go first, so that none waits behind a prompt.
        for request, _, count in sorted(wishes, key=lambda wish: self._behind(wish.request)):
            if budget and (progress := self._make_room(request, len(request.tokens) + count - 1)):
                chunk = firsts[request] = self._catch_up(request, progress, budget)
                counts.append(count * chunk.num_logits)
                budget -= len(chunk.token_ids)
        drafts = dict(zip(firsts, draft(self._drafter, list(firsts.values()), counts), strict=True)) if firsts else {}
        for request, tokens in drafts.items():  # the last draft has not run
            self._progress[request].num_computed += len(firsts[request].token_ids) + max(len(tokens) - 1, 0)
        return [drafts.get(wish.request, []) for wish in wishes]

    def observe(self, plan: Plan) -> None:
        for request, _ in plan if self._progress else ():
            if progress := self._progress.get(request):
                self._settle(request, progress)

    def release(self, request: Request) -> None:
        if progress := self._progress.pop(request, None):
            self._settle(request, progress)
            self.pool.release(progress.block_ids)

    def forget_prefixes(self) -> None:
        self.pool.forget()

    def _behind(self, request: Request) -> int:
        return len(request.tokens) - (self._progress[request].num_computed if request in self._progress else 0)

    def _make_room(self, request: Request, tokens: int) -> _Progress | None:
        size = self._block_size
        if not (progress := self._progress.get(request)):
            reusable = (len(request.tokens) - 1) // size if self._config.cache.prefix_caching else 0
            hits = self.pool.lookup(request.block_hash(index, size) for index in range(reusable))
            progress = _Progress(self.pool.acquire(0, hits) or [], len(hits) * size, len(hits))
            self._progress[request] = progress
        blocks = self.pool.acquire(max(0, -(-tokens // size) - len(progress.block_ids)), [])
        progress.block_ids += blocks or []
        return None if blocks is None else progress

    def _catch_up(self, request: Request, progress: _Progress, budget: int) -> Chunk:
        assert request.row is not None
        start, sent = progress.num_computed, progress.num_sent_blocks
        tokens, progress.num_sent_blocks = request.tokens[start : start + budget], len(progress.block_ids)
        sampling = None if sent else drafting(request.spec.sampling, not self._config.speculative.rejects)
        is_up_to_date = start + len(tokens) == len(request.tokens)
        return Chunk(request.row, start, tokens, int(is_up_to_date), sent, progress.block_ids[sent:], sampling)

    def _settle(self, request: Request, progress: _Progress) -> None:
        """Drops what was computed for drafts that failed, and publishes the blocks that are now full."""
        progress.num_computed = min(progress.num_computed, request.num_computed, len(request.tokens) - 1)
        full = progress.num_computed // self._block_size if self._config.cache.prefix_caching else 0
        for index in range(progress.num_published_blocks, full):
            self.pool.publish(progress.block_ids[index], request.block_hash(index, self._block_size))
        progress.num_published_blocks = max(progress.num_published_blocks, full)
