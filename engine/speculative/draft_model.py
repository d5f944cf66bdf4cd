"""Drafts with a small model, which has a block pool and a prefix cache of its own."""

from dataclasses import dataclass

from tune.engine.config.schema import EngineConfig
from tune.engine.core.draft_lengths import DraftOffer
from tune.engine.core.request import Request, ScheduledBatch
from tune.engine.core.speculation import DraftRequest, Proposer
from tune.engine.kv_cache.block_pool import BlockPool
from tune.engine.kv_cache.request_blocks import NewBlocks
from tune.engine.kv_cache.spec import num_blocks_for
from tune.engine.protocol import EngineInfo
from tune.engine.speculative.interface import Drafter
from tune.engine.speculative.rounds import draft_sampling, run_rounds
from tune.engine.steps import Chunk


@dataclass(kw_only=True)
class _DraftState:
    """How far the draft model has come with one request."""

    block_ids: list[int]
    num_computed: int  # may include drafts, until their step is committed
    num_published_blocks: int
    num_sent_blocks: int = 0


class DraftModelProposer(Proposer):
    """The core's half of a draft model.

    The small model sees a request only when that is to get drafts. It then catches up, by at most one budget a step.
    """

    runs_a_model = True

    def __init__(self, config: EngineConfig, info: EngineInfo, drafter: Drafter) -> None:
        self.pool = BlockPool(info.of_draft.num_blocks)
        self._config = config
        self._drafter = drafter
        self._block_size = info.block_size
        self._states: dict[Request, _DraftState] = {}

    def offer(self, request: Request) -> DraftOffer | None:
        length = len(request.tokens)
        room = self._drafter.context_len - length
        if room <= 0:
            return None
        state = self._states.get(request)
        # Hashing a long prompt at every step would cost more than it could show. The target's hit is a good guess.
        num_computed = state.num_computed if state else min(request.num_cached_tokens or 0, length - 1)
        return DraftOffer(room, behind=length - 1 - num_computed)

    def propose(self, wanted: list[DraftRequest]) -> list[list[int]]:
        budget = self._config.scheduler.max_num_batched_tokens
        firsts: dict[Request, Chunk] = {}
        counts = []
        # Those that are nearly up to date go first, so that none waits behind a prompt.
        for request, _, count in sorted(wanted, key=lambda each: self._num_behind(each.request)):
            state = self._grow(request, len(request.tokens) + count - 1) if budget else None
            if state:
                chunk = firsts[request] = self._catch_up(request, state, budget)
                counts.append(count if chunk.num_logits else 0)
                budget -= len(chunk.token_ids)
        if not firsts:
            return [[] for _ in wanted]
        drafts = dict(zip(firsts, run_rounds(self._drafter, list(firsts.values()), counts), strict=True))
        for request, tokens in drafts.items():  # the last draft has not run
            self._states[request].num_computed += len(firsts[request].token_ids) + max(len(tokens) - 1, 0)
        return [drafts.get(each.request, []) for each in wanted]

    def observe(self, batch: ScheduledBatch) -> None:
        if not self._states:
            return
        for request, _ in batch:
            if state := self._states.get(request):
                self._commit(request, state)

    def release(self, request: Request) -> None:
        if state := self._states.pop(request, None):
            self._commit(request, state)
            self.pool.release(state.block_ids)

    def forget_prefixes(self) -> None:
        self.pool.forget()

    def _num_behind(self, request: Request) -> int:
        state = self._states.get(request)
        return len(request.tokens) - (state.num_computed if state else 0)

    def _grow(self, request: Request, tokens: int) -> _DraftState | None:
        """Gives a request blocks for so many tokens, and returns its state. Returns None if the pool has too few."""
        if request not in self._states:
            self._states[request] = self._from_prefix_cache(request)
        state = self._states[request]
        blocks = self.pool.acquire(max(num_blocks_for(tokens, self._block_size) - len(state.block_ids), 0), [])
        if blocks is None:
            return None
        state.block_ids += blocks
        return state

    def _from_prefix_cache(self, request: Request) -> _DraftState:
        size = self._block_size
        reusable = (len(request.tokens) - 1) // size if self._config.cache.prefix_caching else 0
        hits = self.pool.lookup(request.block_hash(index, size) for index in range(reusable))
        self.pool.acquire(0, hits)
        return _DraftState(block_ids=hits, num_computed=len(hits) * size, num_published_blocks=len(hits))

    def _catch_up(self, request: Request, state: _DraftState, budget: int) -> Chunk:
        """Returns a chunk of the tokens that the draft model has not seen. It samples only if it reaches their end."""
        assert request.row is not None
        start = state.num_computed
        tokens = request.tokens[start : start + budget]
        num_sent = state.num_sent_blocks
        state.num_sent_blocks = len(state.block_ids)
        shares_noise = not self._config.speculative.rejects
        return Chunk(
            row=request.row,
            start=start,
            token_ids=tokens,
            num_logits=1 if start + len(tokens) == len(request.tokens) else 0,
            new_blocks=[NewBlocks(group=0, first_index=num_sent, block_ids=state.block_ids[num_sent:])],
            sampling=None if num_sent else draft_sampling(request.submitted.sampling, shares_noise),
        )

    def _commit(self, request: Request, state: _DraftState) -> None:
        """Drops what was computed for rejected drafts, and publishes the blocks that are now full."""
        state.num_computed = min(state.num_computed, request.num_computed, len(request.tokens) - 1)
        num_full = state.num_computed // self._block_size if self._config.cache.prefix_caching else 0
        for index in range(state.num_published_blocks, num_full):
            self.pool.publish(state.block_ids[index], request.block_hash(index, self._block_size))
        state.num_published_blocks = max(state.num_published_blocks, num_full)
