"""The embedded store's memory."""

from collections import Counter, OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field

from tune.engine.kv_transfer.interface import StoreUsage


@dataclass
class _Lease:
    """The keys that a lease protects, and until when."""

    expires_at: float
    keys: set[str] = field(default_factory=set)


class LeasedLru:
    """An LRU cache of entries, bounded in bytes, in which leases protect keys from eviction. It is told the time."""

    def __init__(self) -> None:
        self._entries = OrderedDict[str, bytes]()  # the least recently used first
        self._size_bytes = 0
        self._leases: dict[str, _Lease] = {}
        self._lease_counts = Counter[str]()  # by key; one without a lease is absent

    @property
    def usage(self) -> StoreUsage:
        return StoreUsage(self._size_bytes, len(self._leases))

    def get(self, key: str) -> bytes | None:
        """Marks the entry as used."""
        entry = self._entries.get(key)
        if entry is not None:
            self._entries.move_to_end(key)
        return entry

    def put(self, key: str, entry: bytes, max_bytes: int) -> bool:
        """Returns False, and evicts no other entry, if it cannot be made to fit."""
        self.delete(key)
        excess_bytes = self._size_bytes + len(entry) - max_bytes
        victims = []
        for old_key, old_entry in self._entries.items():
            if excess_bytes <= 0:
                break
            if old_key not in self._lease_counts:
                victims.append(old_key)
                excess_bytes -= len(old_entry)
        if excess_bytes > 0:
            return False
        for victim in victims:
            self.delete(victim)
        self._entries[key] = entry
        self._size_bytes += len(entry)
        return True

    def delete(self, key: str) -> None:
        self._size_bytes -= len(self._entries.pop(key, b""))

    def lease(self, name: str, keys: Sequence[str], expires_at: float) -> None:
        """Opens or renews a lease, and adds the keys to it, whether or not they have entries yet."""
        lease = self._leases.setdefault(name, _Lease(expires_at))
        lease.expires_at = expires_at
        new_keys = set(keys) - lease.keys
        lease.keys |= new_keys
        self._lease_counts.update(new_keys)

    def release(self, name: str) -> None:
        if name not in self._leases:
            return
        for key in self._leases.pop(name).keys:
            self._lease_counts[key] -= 1
            if not self._lease_counts[key]:
                del self._lease_counts[key]

    def expire_leases(self, now: float) -> None:
        for name in [name for name, lease in self._leases.items() if lease.expires_at < now]:
            self.release(name)
