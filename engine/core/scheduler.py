"""The scheduler, which hands out each step's token budget and the KV blocks that the step needs.

There are no prefill and decode phases. Every request has known tokens that are not yet scheduled, and a step closes
that gap as far as its budget goes: first for the running requests in their order of service, then for waiting ones.
"""

import bisect
import itertools
from collections.abc import Callable, Iterator

from tune.engine.config.schema import CEILINGS, EngineConfig, SchedulerConfig
from tune.engine.core.adapter_slots import AdapterSlots
from tune.engine.core.logits_processor import LogitsProcessor
from tune.engine.core.request import Request, ServiceOrder
from tune.engine.core.waiting import WaitingQueue
from tune.engine.kv_cache.manager import KvCacheManager
from tune.engine.protocol import Chunk, ChunkResult, EngineInfo, EngineLoad, NewRequest, NewTokens, StepResult

ScheduledBatch = list[tuple[Request, Chunk]]  # the core's side of a Step: each chunk with its request

# A request may pass a prompt that is this many times as long. Among prompts of like length, passing delays both.
_MUCH_SHORTER = 4


class Scheduler:
    """Decides what each step runs (`schedule`), and takes in its result (`update`).

    `on_admit` hears of each request that takes a row in the batch, and may make it wait for a KV load. `on_stop` hears
    of each that gives its row up. With several pipeline `stages`, the steps in flight share the requests between them.
    """

    def __init__(
        self,
        config: EngineConfig,
        info: EngineInfo,
        kv_cache: KvCacheManager,
        *,
        stages: int,
        on_admit: Callable[[Request], None],
        on_stop: Callable[[Request], None],
    ) -> None:
        self.limits = config.scheduler
        self.kv_cache = kv_cache
        self.stages = stages
        self.requests: dict[str, Request] = {}  # the unfinished ones
        self.running: list[Request] = []  # in their order of service
        self.num_preemptions = 0
        self.num_drafts = 0  # times that a request's drafts were verified
        self.num_draft_tokens = 0
        self.num_accepted_tokens = 0
        self.num_computed_tokens = 0  # of prompts
        self._ceilings = config.scheduler  # the workers' buffers are sized for these
        self._info = info
        self._on_admit = on_admit
        self._on_stop = on_stop
        self._waiting = WaitingQueue()
        self._adapters = AdapterSlots(config.lora.slots)
        self._free_rows = list(reversed(range(config.scheduler.max_num_seqs)))
        self._arrivals = itertools.count()
        self._lacked_room: Request | None = None  # the latest that found no blocks, or no slot for its adapter
        self._sitting_out: Request | None = None  # skips this step, so that it can be preempted before the next

    @property
    def load(self) -> EngineLoad:
        unscheduled = (len(request.tokens) - request.num_scheduled for request in self.running)
        return EngineLoad(
            running=len(self.running),
            waiting=len(self.requests) - len(self.running),
            used_blocks=self.kv_cache.pool.num_used,
            waiting_tokens=self._waiting.num_tokens + sum(count for count in unscheduled if count > 1),
            preemptions=self.num_preemptions,
            drafts=self.num_drafts,
            draft_tokens=self.num_draft_tokens,
            accepted_tokens=self.num_accepted_tokens,
            computed_tokens=self.num_computed_tokens,
        )

    def set_limits(self, limits: SchedulerConfig) -> None:
        """Changes the settings between steps. Requests that already run go on, also beyond a lower max_num_seqs."""
        for name in (knob.removeprefix("scheduler.") for knob in CEILINGS):
            ceiling = getattr(self._ceilings, name)
            if getattr(limits, name) > ceiling:
                raise ValueError(f"scheduler.{name} cannot rise above {ceiling} without a restart")
        self.limits = limits

    def add(self, submitted: NewRequest, logits_processor: LogitsProcessor | None = None) -> Request:
        """Queues a request. Raises ValueError for one that could never run."""
        self.kv_cache.check_fits(len(submitted.prompt_token_ids) + submitted.max_tokens)
        if submitted.adapter and not self._adapters.count:
            raise ValueError("the engine has no room for adapters; set lora.max_loras")
        if self.kv_cache.smallest_chunk(len(submitted.prompt_token_ids)) > self._ceilings.max_num_batched_tokens:
            raise ValueError("the text is longer than scheduler.max_num_batched_tokens")
        priority = submitted.priority if self.limits.policy == "priority" else 0
        request = Request(submitted, ServiceOrder(priority, next(self._arrivals)), self._info, logits_processor)
        self.requests[submitted.request_id] = request
        self._waiting.add(request)
        return request

    def abort(self, request_id: str) -> None:
        if request := self.requests.get(request_id):
            request.finish_reason = "abort"
            if request.row is None:
                self._waiting.remove(request)
            self._finish(request)

    def schedule(self) -> ScheduledBatch:
        """Chooses the next step's chunks."""
        self._restart_outgrown_requests()
        self._sitting_out = self._make_way_for_first_waiting()
        batch: ScheduledBatch = []
        budget = self.limits.max_num_batched_tokens
        for request in self._candidates():
            count = self._chunk_size(request)
            if count >= budget:
                self._use_up_budget(batch, request, budget)
                break
            self._append(batch, request, count)
            budget -= count
        return batch

    def update(self, batch: ScheduledBatch, results: StepResult) -> list[NewTokens]:
        """Takes in the results of the oldest step in flight, and returns what the frontends are told."""
        outputs = []
        for (request, chunk), result in zip(batch, results, strict=True):
            request.num_computed += len(chunk.token_ids)
            if request.finish_reason:  # it stopped or was aborted while this step was in flight
                self._free_blocks(request)
                continue
            output = self._take_result(request, chunk, result)
            if output is not None:
                outputs.append(output)
            if not result.error:
                self.kv_cache.commit(request, chunk.start)
            if request.finish_reason:
                self._finish(request)
        return outputs

    def reserve_for_drafts(self, request: Request, chunk: Chunk, count: int) -> int:
        """Gets blocks for drafts after a decode, and returns for how many there are. Nobody is preempted for them."""
        self.kv_cache.grow(request, request.num_scheduled + count)
        chunk.new_blocks += request.blocks.take_unsent()
        end = min(request.blocks.capacity, request.rope_limit)
        return min(count, end - request.num_scheduled)

    def add_drafts(self, request: Request, chunk: Chunk, drafts: list[int]) -> None:
        chunk.token_ids += drafts
        chunk.num_logits += len(drafts)
        request.num_scheduled += len(drafts)

    def discard_sample(self, request: Request) -> None:
        """Disowns the request's one sample in flight. Once that step is back, its last token runs again."""
        request.num_awaited = 0

    def abandon(self, batch: ScheduledBatch) -> None:
        """Aborts the requests of the newest step, which will have no result."""
        for request, chunk in batch:
            request.num_scheduled -= len(chunk.token_ids)
            self.abort(request.submitted.request_id)
            self._free_blocks(request)  # if it had ended already

    # Choosing requests and sizing their chunks

    def _candidates(self) -> Iterator[Request]:
        """Returns the requests that may join this step, in order. Taking one gives it its blocks."""
        requests = self._running_then_waiting()
        if self.stages == 1:
            return requests
        # Each step takes its share, or all decodes would travel together and leave the other stages idle.
        expected = max(len(self.running), min(len(self.requests), self.limits.max_num_seqs))
        return itertools.islice(requests, -(-expected // self.stages))

    def _running_then_waiting(self) -> Iterator[Request]:
        """Yields the running requests in order, and then admits waiting ones.

        It is lazy, so that only requests that fit the step's budget get blocks. To find blocks for a running request,
        `_grow` may preempt those after it, which removes them from the list before the loop reaches them.
        """
        preemptions = self.num_preemptions
        for request in self.running:
            count = self._num_runnable(request)
            if count:
                if not self._grow(request, count):
                    return
                yield request
        while self.num_preemptions == preemptions:  # after a preemption there is no room to spare
            first = self._waiting.first
            if first is None or not self._admit(first):
                return
            if self._num_runnable(first):
                yield first

    def _num_runnable(self, request: Request) -> int:
        """Returns how many of a request's tokens could run now, if the budget were endless."""
        if request.pending_load is not None or request is self._sitting_out:
            return 0
        # In a pipeline, only the last stage has a token that was just sampled. So an awaited one cannot run ahead.
        count = request.num_unscheduled if self.stages == 1 else len(request.tokens) - request.num_scheduled
        limit = min(self.kv_cache.growth_limit(request, request.num_computed), request.rope_limit)
        return max(min(count, limit - request.num_scheduled), 0)

    def _chunk_size(self, request: Request) -> int:
        """Returns how many tokens a request gets if the budget allows."""
        unscheduled = request.num_unscheduled
        if unscheduled == 1:  # a decode
            return 1
        count = min(self._num_runnable(request), self.limits.long_prefill_token_threshold or unscheduled)
        return max(count, self.kv_cache.smallest_chunk(unscheduled))

    def _use_up_budget(self, batch: ScheduledBatch, long: Request, budget: int) -> None:
        """Adds a request that wants all the budget that is left. It leaves up to half to much shorter requests."""
        smallest = self.kv_cache.smallest_chunk(long.num_unscheduled)
        if smallest > 1:
            # It cannot be split. It exceeds an empty step's budget only after `set_limits`, and then runs alone.
            if smallest <= budget or not batch:
                self._append(batch, long, smallest)
            return
        passing: ScheduledBatch = []
        spare = budget // 2
        if spare:
            for request in self._much_shorter_than(long, batch):
                count = min(spare, self._chunk_size(request))
                self._append(passing, request, count)
                spare -= count
                budget -= count
                if not spare:
                    break
        self._append(batch, long, budget)
        batch += passing

    def _much_shorter_than(self, long: Request, batch: ScheduledBatch) -> Iterator[Request]:
        """Yields the requests behind a long prompt that may pass it. None passes a better priority."""
        scheduled = {request for request, _ in batch}
        most = long.num_unscheduled // _MUCH_SHORTER
        preemptions = self.num_preemptions
        for request in self.running:
            is_behind = long < request and request.order.priority == long.order.priority and request not in scheduled
            count = self._num_runnable(request) if is_behind else 0
            if 0 < count <= most:
                if not self._grow(request, count):
                    return
                yield request
        while self.num_preemptions == preemptions:
            shortest = self._waiting.shortest
            if shortest is None or len(shortest.tokens) > most or shortest.order.priority > long.order.priority:
                return
            if not self._admit(shortest):
                return
            if self._num_runnable(shortest):
                yield shortest

    def _append(self, batch: ScheduledBatch, request: Request, count: int) -> None:
        prompt_left = len(request.submitted.prompt_token_ids) - request.num_scheduled
        if prompt_left > 0:
            self.num_computed_tokens += min(count, prompt_left)
        batch.append((request, request.next_chunk(count)))

    # Taking in results

    def _take_result(self, request: Request, chunk: Chunk, result: ChunkResult) -> NewTokens | None:
        """Applies one chunk's result to its request. Returns None if the frontend has nothing to hear yet."""
        if result.error or (chunk.embeds and request.num_computed == len(request.tokens)):
            return request.end_with(result)
        if result.target_scores:
            request.add_prompt_scores(chunk, result)
        if not result.token_ids:  # a part of a prompt
            return None
        if not request.num_awaited:  # see discard_sample
            self._roll_back(request)
            return None
        if chunk.num_logits == 1:
            return request.take_samples(result, num_accepted=0)
        output = request.take_samples(result, self._verify_drafts(chunk, result))
        self._roll_back(request)
        return output

    def _verify_drafts(self, chunk: Chunk, result: ChunkResult) -> int:
        """Returns how many drafts are accepted. From left to right, each must be what was sampled in its place."""
        drafts = chunk.drafts
        accepted = 0
        while accepted < len(drafts) and drafts[accepted] == result.token_ids[accepted]:
            accepted += 1
        self.num_drafts += 1
        self.num_draft_tokens += len(drafts)
        self.num_accepted_tokens += accepted
        return accepted

    def _roll_back(self, request: Request) -> None:
        """Voids all that ran from the request's last known token on, so that this token runs next."""
        request.num_scheduled = request.num_computed = len(request.tokens) - 1
        self.kv_cache.roll_back(request)

    # Admission and preemption

    def _admit(self, request: Request) -> bool:
        """Starts a waiting request if there is a row, a slot for its adapter, and room for its tokens."""
        if len(self.running) >= self.limits.max_num_seqs:
            return False
        adapter = request.submitted.adapter
        num_cached = self.kv_cache.admit(request) if self._adapters.has_room(adapter) else None
        if num_cached is None:
            if request is self._waiting.first:
                self._lacked_room = request
            return False
        self._waiting.start(request)
        bisect.insort(self.running, request)
        request.row = self._free_rows.pop()
        request.is_new_in_row = True
        request.adapter = (self._adapters.hold(adapter), adapter) if adapter else None
        request.num_scheduled = request.num_computed = num_cached
        if request.num_cached_tokens is None:
            request.num_cached_tokens = num_cached
        self._on_admit(request)
        return True

    def _grow(self, request: Request, count: int) -> bool:
        """Gives a running request room for `count` more tokens, preempting from the last one up to itself."""
        while not self.kv_cache.grow(request, request.num_scheduled + count):
            victim = self.running[-1]
            if victim.in_flight:
                return False  # its blocks are in use until that step is back
            self._preempt(victim)
            if victim is request:
                return False
        return True

    def _restart_outgrown_requests(self) -> None:
        """Under LongRoPE, a sequence that has become long is computed anew, as in transformers."""
        if self._info.short_rope_len:
            for request in [each for each in self.running if each.has_outgrown_short_rope]:
                self._preempt(request)

    def _make_way_for_first_waiting(self) -> Request | None:
        """In a full batch, has the HTTP request with the most rows give one up to an HTTP request that has none.

        A request cannot be preempted while it is in flight. It is then returned, to sit out this step.
        """
        first = self._waiting.first
        has_free_row = len(self.running) < min(self.limits.max_num_seqs, self.limits.max_num_batched_tokens)
        if first is None or (has_free_row and first is not self._lacked_room):
            return None
        victims = self._waiting.crowding_out(first, self.running)
        if not victims or not self._would_fit_without(victims, first):
            return None
        if victims[0].in_flight:
            return victims[0]
        self._preempt(victims[0])
        return None

    def _would_fit_without(self, victims: list[Request], request: Request) -> bool:
        """Says whether preempting could admit a request. It errs towards no: shared blocks count for each holder."""
        if not self._adapters.has_room(request.submitted.adapter):
            return False
        if request is not self._lacked_room:
            return True
        held_blocks = sum(each.blocks.num_entries for each in set(self.running).difference(victims))
        return self.kv_cache.fits_beside(len(request.tokens), held_blocks)

    def _preempt(self, request: Request) -> None:
        self._stop_running(request)
        if request.has_outgrown_short_rope:
            request.switch_to_long_rope()
        self._waiting.add(request)
        self.num_preemptions += 1

    def _finish(self, request: Request) -> None:
        del self.requests[request.submitted.request_id]
        self._stop_running(request)

    def _stop_running(self, request: Request) -> None:
        if request.row is None:
            return
        self._on_stop(request)
        self.running.remove(request)
        self._waiting.note_stop(request)
        self._free_rows.append(request.row)
        if request.adapter:
            self._adapters.release(request.adapter[1])
        request.row = None
        request.pending_load = None
        request.adapter = None
        self._free_blocks(request)

    def _free_blocks(self, request: Request) -> None:
        """Frees a stopped request's blocks, unless a step in flight still writes them. `update` then does."""
        if not request.in_flight:
            self.kv_cache.free(request)
