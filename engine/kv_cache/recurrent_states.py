"""Follows the recurrent states of running requests, and decides when to take a snapshot of one.

A state cannot be cut back to an earlier token, so a prefix hit needs a snapshot of exactly that prefix. One is taken:

- where the next turn of a chat will still agree with this prompt, or else before the prompt's last token;
- where a prompt parts from the cached keys of an earlier one, as after a shared system prompt;
- in a long prompt, each time that the keys since the last one take as much memory as a snapshot does;
- when a request ends or is preempted. That one costs no copy: its own blocks become the snapshot.

A KV store is offered all but those at intervals, which would double its traffic.
"""

import sys
from collections.abc import Callable

from tune.engine.kv_cache.block_pool import BlockPool
from tune.engine.kv_cache.group_managers import FREED
from tune.engine.kv_cache.groups import CacheGroups
from tune.engine.kv_cache.request_blocks import CachedRequest, RunningState, Snapshot, SnapshotInFlight, StateUpdate
from tune.engine.kv_cache.snapshot_keys import SnapshotEnd
from tune.engine.kv_cache.snapshots import SnapshotIndex
from tune.engine.kv_cache.spec import FullAttention

# A snapshot where prompts part costs a step of its own, so it must save more than a chat template's first words.
_LEAST_SHARED_BLOCKS = 4


class RecurrentStates:
    """The part of `KvCacheManager` for a model with recurrent layers. It may be told to take no snapshots."""

    def __init__(self, pool: BlockPool, groups: CacheGroups, block_size: int, takes_snapshots: bool) -> None:
        assert groups.state
        self.snapshots = SnapshotIndex(pool, groups, block_size)
        # Is offered a snapshot for a KV store, while its blocks are still held.
        self.on_snapshot: Callable[[CachedRequest, Snapshot], None] = lambda request, snapshot: None
        self._pool = pool
        self._block_size = block_size
        self._takes_snapshots = takes_snapshots
        self._state_blocks = groups.state.blocks
        full_groups = groups.kinds.count(FullAttention())
        snapshot_blocks = groups.state.blocks + groups.num_paged
        self._interval = -(-snapshot_blocks // full_groups) * block_size if full_groups else sys.maxsize

    def start(self, request: CachedRequest, snapshot: Snapshot | None, num_with_keys: int, copies: bool) -> None:
        """Starts an admitted request from nothing, or from a snapshot that it holds and may have to copy.

        `num_with_keys` of its tokens are cached in the other groups.
        """
        length = snapshot.length if snapshot else 0
        wanted = {request.stable_len}
        if num_with_keys >= length + _LEAST_SHARED_BLOCKS * self._block_size:
            wanted.add(num_with_keys)
        request.blocks.state = RunningState(
            settled=snapshot.settled if snapshot else 0,
            committed=length if snapshot and not copies else None,
            restored=snapshot if copies else None,
            wanted=sorted(each for each in wanted if each > length and self._takes_snapshots),
            latest_length=length,
        )

    def go_on_from_load(self, request: CachedRequest, end: SnapshotEnd) -> None:
        """Starts a request anew, from a snapshot that was loaded into its own blocks. The prefix cache gets a copy."""
        state = request.blocks.state
        assert state
        if state.restored:
            self._pool.release(state.restored.block_ids)
        wanted = [end.length, *(each for each in state.wanted if each > end.length)]
        request.blocks.state = RunningState(
            settled=end.settled,
            committed=end.length,
            wanted=wanted if self._takes_snapshots else [],
            latest_length=end.length,
        )

    def has_lost_its_hit(self, request: CachedRequest) -> bool:
        """Says, after a failed load into a request's blocks, whether they held the only copy of its prefix hit."""
        state = request.blocks.state
        assert state
        return request.num_computed > 0 and not state.restored

    def chunk_limit(self, request: CachedRequest, start: int) -> int:
        """Returns the position at which a chunk from `start` must end, so that a snapshot can be taken there.

        A chunk that samples leaves its last token pending, so it need not end before that one.
        """
        state = request.blocks.state
        assert state
        return next((each for each in state.wanted if start < each < len(request.tokens) - 1), sys.maxsize)

    def update_for(self, request: CachedRequest, start: int, settled: int) -> StateUpdate:
        """Is told of a chunk from `start`, after which the state will have taken in `settled` tokens."""
        state = request.blocks.state
        assert state
        update = StateUpdate(settled_before=state.settled, settled_after=settled)
        is_wanted = bool(state.wanted) and state.wanted[0] <= start
        if state.restored and not state.is_restore_sent:
            state.is_restore_sent = True
            update.sources = state.restored.block_ids
            update.destinations = self.own_blocks(request, start)
        elif length := self._due_snapshot(request, state, start):
            own = self.own_blocks(request, length)
            # A chat's next turn depends on its snapshot. Any other must leave room for one more request to start.
            spare = 0 if length == request.stable_len else self._state_blocks
            copies = self._pool.acquire(len(own), [], spare=spare) if FREED not in own else None
            if copies:
                update.sources = own
                update.destinations = copies
                state.in_flight.append(SnapshotInFlight(Snapshot(length, state.settled, copies), start, is_wanted))
                state.latest_length = length
        state.settled = settled
        return update

    def commit(self, request: CachedRequest, start: int) -> None:
        """Follows the chunk from `start`, and so the copies that came before it."""
        state = request.blocks.state
        assert state
        state.committed = request.num_computed
        if state.restored:
            self._pool.release(state.restored.block_ids)
            state.restored = None
        while state.in_flight and state.in_flight[0].chunk_start <= start:
            snapshot, _, is_wanted = state.in_flight.popleft()
            self.snapshots.publish(request, snapshot)
            if is_wanted:
                self.on_snapshot(request, snapshot)
            self._pool.release(snapshot.block_ids)

    def stop(self, request: CachedRequest) -> None:
        """Publishes a request's own blocks as a snapshot, just before they are freed. No step of its is in flight."""
        state = request.blocks.state
        assert state
        for snapshot in (state.restored, *(each.snapshot for each in state.in_flight)):
            self._pool.release(snapshot.block_ids if snapshot else [])
        length = state.committed
        # A step that ran ahead of the request's end may have taken the state beyond what was committed.
        if not self._takes_snapshots or not length or state.settled > length:
            return
        # With an answer of one token, no later chunk came before which the prompt's snapshot could be taken.
        if request.answers_one_token and request.stable_len and state.settled <= request.stable_len < length:
            length = request.stable_len
        snapshot = Snapshot(length, state.settled, self.own_blocks(request, length))
        if FREED not in snapshot.block_ids:
            self.snapshots.publish(request, snapshot)
            self.on_snapshot(request, snapshot)

    def refresh_stable_snapshot(self, request: CachedRequest) -> None:
        """Marks the snapshot for a chat's next turn as just used, or a long answer would outlast it in the cache."""
        if self._takes_snapshots and (snapshot := next(self.snapshots.matches(request, request.stable_len), None)):
            self._pool.acquire(0, snapshot.block_ids)
            self._pool.release(snapshot.block_ids)

    def own_blocks(self, request: CachedRequest, length: int) -> list[int]:
        """Returns the request's blocks that correspond to those of a snapshot of this length."""
        *paged, state = request.blocks.tables
        index, offset = divmod(length, self._block_size)
        return state.block_ids + [table.block_ids[index] for table in paged if offset]

    def _due_snapshot(self, request: CachedRequest, state: RunningState, start: int) -> int:
        """Returns the length of the snapshot to take before a chunk from `start`, or 0 for none."""
        if state.wanted and state.wanted[0] <= start:
            reached = [each for each in state.wanted if each <= start]
            del state.wanted[: len(reached)]
            return reached[-1] if reached[-1] >= state.settled else 0
        is_in_prompt = start < len(request.tokens) - 1
        return start if self._takes_snapshots and is_in_prompt and start - state.latest_length >= self._interval else 0
