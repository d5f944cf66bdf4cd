"""Hands out each step's token budget and the KV blocks that it needs."""

import bisect
import itertools
import sys
from collections.abc import Callable, Iterator

from tune.engine.config.schema import CEILINGS, EngineConfig, SchedulerConfig
from tune.engine.core.adapter_slots import AdapterSlots
from tune.engine.core.block_tables import BlockTables
from tune.engine.core.logits_processor import LogitsProcessor
from tune.engine.core.request import Request
from tune.engine.core.waiting import WaitingQueue
from tune.engine.protocol import (
    LAST_DRAWN,
    Chunk,
    ChunkResult,
    EngineInfo,
    EngineLoad,
    NewRequest,
    NewTokens,
    StepResult,
)

Plan = list[tuple[Request, Chunk]]

_MUCH_SHORTER = 4  # among prompts of like length, passing would only delay both


def drafts_of(chunk: Chunk) -> list[int]:
    return chunk.token_ids[1:] if chunk.num_logits > 1 else []


class Scheduler:
    """There are no phases: every request just has known tokens that are not yet scheduled."""

    def __init__(self, config: EngineConfig, info: EngineInfo) -> None:
        self.limits = self._ceilings = limits = config.scheduler  # the workers' buffers are sized for the first
        ahead = limits.max_num_batched_tokens * (1 + config.parallel.pipeline)
        self.tables = BlockTables(info, config.cache.prefix_caching, ahead)
        self.pool, self.block_size = self.tables.pool, info.block_size
        self._info, self._adapters = info, AdapterSlots(config.lora.slots)
        self.requests: dict[str, Request] = {}  # the unfinished ones
        self.running: list[Request] = []  # in order of rank
        self.num_preemptions = self.num_drafts = self.num_draft_tokens = self.num_accepted_tokens = 0
        self.num_computed_tokens = 0
        self.on_admit: Callable[[Request], None] = lambda _: None  # may make it wait for a load
        self.on_stop: Callable[[Request], None] = lambda _: None  # hears of each request that gives up its row
        self.stages = 1  # of a pipeline, whose steps share the requests between them
        self._waiting = WaitingQueue()
        self._lacked_room: Request | None = None  # the latest that found no blocks, or no slot for its adapter
        self._resting: Request | None = None  # is left out of this step, so that it can be preempted before the next
        self._free_rows = list(reversed(range(limits.max_num_seqs)))
        self._arrivals = itertools.count()

    @property
    def load(self) -> EngineLoad:
        drafts = (self.num_drafts, self.num_draft_tokens, self.num_accepted_tokens)
        left = (len(request.tokens) - request.num_scheduled for request in self.running)
        tokens = self._waiting.num_tokens + sum(count for count in left if count > 1)
        now = (len(self.running), len(self.requests) - len(self.running), self.pool.num_used, tokens, 0)
        return EngineLoad(*now, self.num_preemptions, *drafts, self.num_computed_tokens)

    def set_limits(self, limits: SchedulerConfig) -> None:
        """Requests that already run go on, also beyond a lower max_num_seqs."""
        for name in (knob.removeprefix("scheduler.") for knob in CEILINGS):
            if getattr(limits, name) > (ceiling := getattr(self._ceilings, name)):
                raise ValueError(f"scheduler.{name} cannot rise above {ceiling} without a restart")
        self.limits = limits

    def add(self, spec: NewRequest, steering: LogitsProcessor | None = None) -> None:
        self.tables.check(spec)
        if spec.adapter and not self._adapters.count:
            raise ValueError("the engine has no room for adapters; set lora.max_loras")
        if self._info.is_encoder and len(spec.prompt_token_ids) > self._ceilings.max_num_batched_tokens:
            raise ValueError("the text is longer than scheduler.max_num_batched_tokens")
        priority = spec.priority if self.limits.policy == "priority" else 0
        request = self.requests[spec.request_id] = Request(spec, (priority, next(self._arrivals)), steering)
        request.needs_every_state = spec.embeds and self._info.pooling.mode != "lasttoken"
        if len(request.tokens) <= self._info.short_rope_len:
            request.short_rope_len = self._info.short_rope_len
        self._waiting.add(request)

    def abort(self, request_id: str) -> None:
        if request := self.requests.get(request_id):
            request.finish_reason = "abort"
            if request.row is None:
                self._waiting.remove(request)
            self._finish(request)

    def schedule(self) -> Plan:
        """Plans the next step: running requests first, then as many waiting ones as fit."""
        plan: Plan = []
        if self._info.short_rope_len:  # as in transformers, a sequence that becomes long is computed anew
            for request in [each for each in self.running if each.has_outgrown_its_rope]:
                self._preempt(request)
        self._resting = self._make_way()
        budget, requests = self.limits.max_num_batched_tokens, self._in_order()
        if self.stages > 1:  # or all decodes would travel together, and leave the other stages idle
            most = max(len(self.running), min(len(self.requests), self.limits.max_num_seqs))
            requests = itertools.islice(requests, -(-most // self.stages))
        for request in requests:
            if (count := self._wanted(request)) >= budget:
                return plan + (self._whole if self._info.is_encoder else self._share)(request, budget, plan)
            plan.append((request, self._next_chunk(request, count)))
            budget -= count
        return plan

    def update(self, plan: Plan, sampled: StepResult) -> list[NewTokens]:
        """Takes in the result of the oldest step in flight."""
        outputs = []
        for (request, chunk), result in zip(plan, sampled, strict=True):
            request.num_computed += len(chunk.token_ids)
            if request.finish_reason:  # stopped or aborted meanwhile
                self._release_blocks(request)
                continue
            if result.error or (chunk.embeds and request.num_computed == len(request.tokens)):
                outputs.append(request.end_with(result))
            elif request.prompt_scores is not None and result.target_scores:
                for score in result.target_scores[len(request.prompt_scores) - chunk.start :]:  # not yet known
                    request.prompt_scores.append(score)
            is_put_off = bool(result.token_ids) and not request.num_awaited
            if result.token_ids and not is_put_off:
                request.num_awaited -= 1
                outputs.append(request.output(result, self._verify(chunk, result) if chunk.num_logits > 1 else 0))
            if is_put_off or chunk.num_logits > 1:  # what ran beyond the known tokens is void
                request.num_scheduled = request.num_computed = len(request.tokens) - 1
            if not result.error:
                self.tables.settle(request, chunk.start)
            if request.finish_reason:
                self._finish(request)
        return outputs

    def take_late_hit(self, request: Request, num_blocks: int) -> None:
        """Ends a request's wait for a load, which has filled so many blocks after its own hit."""
        before, request.loading = request.num_computed, None
        request.num_computed += max(num_blocks - self.tables.hit_blocks_dropped, 0) * self.block_size
        request.num_scheduled = request.num_computed
        self.tables.settle(request, before)
        if request.num_cached_tokens == before and len(request.tokens) == len(request.spec.prompt_token_ids):
            request.num_cached_tokens = request.num_computed

    def make_room(self, request: Request, chunk: Chunk, drafts: int) -> int:
        """Returns for how many drafts after a decode there are blocks. Nobody is preempted for them."""
        self.tables.grow(request, request.num_scheduled + drafts)
        chunk.new_block_ids += request.block_ids[request.num_sent_blocks :]
        request.num_sent_blocks = len(request.block_ids)
        end = min(self.tables.capacity(request), request.short_rope_len or sys.maxsize)
        return min(drafts, end - request.num_scheduled)

    def add_drafts(self, request: Request, chunk: Chunk, drafts: list[int]) -> None:
        chunk.token_ids += drafts
        chunk.num_logits += len(drafts)
        request.num_scheduled += len(drafts)

    def put_off(self, request: Request) -> None:
        """Disowns the request's one draw in flight. Once that is back, its last token runs again."""
        request.num_awaited = 0

    def abandon(self, plan: Plan) -> None:
        """Aborts the requests of the newest step, which will have no result."""
        for request, chunk in plan:
            request.num_scheduled -= len(chunk.token_ids)
            self.abort(request.spec.request_id)
            self._release_blocks(request)  # if it had ended already

    def _verify(self, chunk: Chunk, result: ChunkResult) -> int:
        """Returns how many drafts stand. From left to right, each must be what was drawn in its place."""
        drafts, accepted = drafts_of(chunk), 0
        while accepted < len(drafts) and drafts[accepted] == result.token_ids[accepted]:
            accepted += 1
        self.num_drafts += 1
        self.num_draft_tokens += len(drafts)
        self.num_accepted_tokens += accepted
        return accepted

    def _make_way(self) -> Request | None:
        """In a full batch, the group with the most places gives one up to a request that has none.

        A request cannot be preempted while it is in flight. It is then returned, and sits out this step.
        """
        first = self._waiting.first
        places = min(self.limits.max_num_seqs, self.limits.max_num_batched_tokens)
        if first is None or (len(self.running) < places and first is not self._lacked_room):
            return None
        crowd = self._waiting.crowding_out(first, self.running)
        if not crowd or not self._would_fit_without(crowd, first):
            return None
        if crowd[0].in_flight:
            return crowd[0]
        self._preempt(crowd[0])
        return None

    def _would_fit_without(self, crowd: list[Request], request: Request) -> bool:
        """It errs on the side of no, since blocks that are shared count for each holder."""
        if not self._adapters.has_room(request.spec.adapter):
            return False
        if request is not self._lacked_room:
            return True
        kept_blocks = sum(len(each.block_ids) for each in set(self.running).difference(crowd))
        return kept_blocks + self._info.groups.blocks_for(len(request.tokens), self.block_size) <= self.pool.num_blocks

    def _in_order(self) -> Iterator[Request]:
        """Yields the running requests that have tokens to schedule, and then admits waiting ones."""
        preemptions = self.num_preemptions
        for request in self.running:  # preemption shortens the list, from its end
            if count := self._runnable(request):
                if not self._grow(request, count):
                    return
                yield request
        while self.num_preemptions == preemptions and (first := self._waiting.first) and self._admit(first):
            if self._runnable(first):
                yield first

    def _whole(self, text: Request, budget: int, plan: Plan) -> Plan:
        """An encoder takes a text whole, and alone if a live change has left too small a budget."""
        count = text.num_unscheduled
        return [] if plan and count > budget else [(text, self._next_chunk(text, count))]

    def _share(self, long: Request, budget: int, plan: Plan) -> Plan:
        """A prompt that would use up the budget leaves up to half of it to much shorter requests behind it."""
        planned, passing, spare = {request for request, _ in plan}, Plan(), budget // 2
        shorter = self._much_shorter_than(long, planned)
        while spare and (request := next(shorter, None)):
            count = min(spare, self._wanted(request))
            passing.append((request, self._next_chunk(request, count)))
            spare -= count
        return [(long, self._next_chunk(long, budget - budget // 2 + spare)), *passing]

    def _much_shorter_than(self, long: Request, planned: set[Request]) -> Iterator[Request]:
        most, preemptions = long.num_unscheduled // _MUCH_SHORTER, self.num_preemptions
        for request in self.running:
            is_behind = long < request and request.rank[0] == long.rank[0] and request not in planned
            if is_behind and 0 < (count := self._runnable(request)) <= most:
                if not self._grow(request, count):
                    return
                yield request
        while self.num_preemptions == preemptions and (shortest := self._waiting.shortest):
            if len(shortest.tokens) > most or shortest.rank[0] > long.rank[0] or not self._admit(shortest):
                return
            if self._runnable(shortest):
                yield shortest

    def _runnable(self, request: Request) -> int:
        """Only the last stage has a token that was just drawn."""
        if request.loading is not None or request is self._resting:
            return 0
        count = request.num_unscheduled if self.stages == 1 else len(request.tokens) - request.num_scheduled
        if self._info.groups.sliding:
            count = min(count, self.tables.limit(request, request.num_computed) - request.num_scheduled)
        if request.short_rope_len:
            count = min(count, request.short_rope_len - request.num_scheduled)
        return max(count, 0)

    def _wanted(self, request: Request) -> int:
        if (count := request.num_unscheduled) == 1 or self._info.is_encoder:
            return count
        return min(self._runnable(request), self.limits.long_prefill_token_threshold or count)

    def _next_chunk(self, request: Request, count: int) -> Chunk:
        start, sent = request.num_scheduled, request.num_sent_blocks
        tokens = request.tokens[start : start + count] or [LAST_DRAWN]
        request.num_scheduled += count
        request.num_sent_blocks = len(request.block_ids)
        num_logits = int(request.num_scheduled >= len(request.tokens) and not request.spec.embeds)
        request.num_awaited += num_logits
        if (beyond := len(request.spec.prompt_token_ids) - start) > 0:
            self.num_computed_tokens += min(count, beyond)
        assert request.row is not None
        sampling, adapter = (None, None) if sent else (request.spec.sampling, request.adapter)
        targets = None if request.prompt_scores is None else request.tokens[start + 1 : request.num_scheduled + 1]
        blocks, embeds = request.block_ids[sent:], request.spec.embeds
        is_short = bool(request.short_rope_len)
        return Chunk(request.row, start, tokens, num_logits, sent, blocks, sampling, targets, embeds, adapter, is_short)

    def _admit(self, request: Request) -> bool:
        """Starts a waiting request if there is a row, a slot for its adapter, and room for its tokens."""
        adapter = request.spec.adapter
        if len(self.running) >= self.limits.max_num_seqs:
            return False
        if not self._adapters.has_room(adapter) or (cached := self.tables.admit(request)) is None:
            if request is self._waiting.first:
                self._lacked_room = request
            return False
        self._waiting.start(request)
        bisect.insort(self.running, request)
        request.row, request.num_sent_blocks = self._free_rows.pop(), 0
        request.adapter = (self._adapters.hold(adapter), adapter) if adapter else None
        request.num_scheduled = request.num_computed = cached
        if request.num_cached_tokens is None:
            request.num_cached_tokens = request.num_computed
        self.on_admit(request)
        return True

    def _grow(self, request: Request, count: int) -> bool:
        """Gives a running request room for `count` more tokens, preempting from the lowest rank up to itself."""
        while not self.tables.grow(request, request.num_scheduled + count):
            victim = self.running[-1]
            if victim.in_flight:
                return False  # its blocks are in use until that step is back
            self._preempt(victim)
            if victim is request:
                return False
        return True

    def _preempt(self, request: Request) -> None:
        self._stop_running(request)
        if request.has_outgrown_its_rope:
            request.take_long_rope()
        self._waiting.add(request)
        self.num_preemptions += 1

    def _finish(self, request: Request) -> None:
        del self.requests[request.spec.request_id]
        self._stop_running(request)

    def _stop_running(self, request: Request) -> None:
        if request.row is not None:
            self.on_stop(request)
            self.running.remove(request)
            self._waiting.note_stop(request)
            self._free_rows.append(request.row)
            if request.adapter:
                self._adapters.release(request.adapter[1])
            request.row = request.loading = request.adapter = None
            self._release_blocks(request)

    def _release_blocks(self, request: Request) -> None:
        if not request.in_flight:
            self.tables.release(request)
