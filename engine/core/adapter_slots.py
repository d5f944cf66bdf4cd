"""Which adapter lies in which of the workers' slots."""

from collections import Counter

from tune.engine.protocol import Adapter


class AdapterSlots:
    """The scheduler's map of the workers' LoRA slots, which evicts the least recently used adapter.

    Steps run in order, so a slot can take another adapter as soon as no running request uses it.
    """

    def __init__(self, count: int) -> None:
        self.count = count
        self._slot_of: dict[str, int] = {}  # by digest, the least recently used first
        self._holders = Counter[str]()  # running requests, by digest

    def has_room(self, adapter: Adapter | None) -> bool:
        return not adapter or adapter.digest in self._holders or len(self._holders) < self.count

    def hold(self, adapter: Adapter) -> int:
        """Returns the slot for a request that starts to run. `has_room` must be true."""
        slots = self._slot_of
        if adapter.digest in slots or len(slots) < self.count:
            slot = slots.pop(adapter.digest, len(slots))
        else:
            slot = slots.pop(next(digest for digest in slots if digest not in self._holders))
        slots[adapter.digest] = slot
        self._holders[adapter.digest] += 1
        return slot

    def release(self, adapter: Adapter) -> None:
        self._holders -= Counter([adapter.digest])
