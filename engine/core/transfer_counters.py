"""The metrics and the log lines of KV transfer."""

import logging
from collections import Counter

from tune.engine.steps import Transfer, TransferFault, TransferResult

_log = logging.getLogger("tune")
_QUIET_TRANSFERS = 100  # after so many without a kind of fault, that fault is logged again


class TransferCounters:
    """Counts the tokens that transfers have moved, and their faults. A fault that lasts gets one line in the log.

    One success does not end a fault: a full store still loads, and a slow one still answers small calls.
    """

    def __init__(self, block_size: int) -> None:
        self.totals = Counter[str]()  # by their names in EngineLoad
        self._block_size = block_size
        self._logged_until = Counter[TransferFault]()  # the transfer number from which each fault is logged again

    def add(self, transfer: Transfer, result: TransferResult) -> None:
        if num_tokens := self._num_tokens(transfer, result):
            self.totals["loaded_tokens" if transfer.kind == "load" else "saved_tokens"] += num_tokens
        if fault := result.fault:
            self.totals[fault] += 1
            if result.number >= self._logged_until[fault]:
                outcome = "its lease is left to expire" if transfer.kind == "release" else "its tokens are recomputed"
                action = "search" if transfer.kind == "find" else transfer.kind
                _log.warning("A KV %s failed, so %s: %s", action, outcome, result.why)
            self._logged_until[fault] = max(self._logged_until[fault], result.number + 1 + _QUIET_TRANSFERS)

    def _num_tokens(self, transfer: Transfer, result: TransferResult) -> int:
        if transfer.snapshot:
            return transfer.snapshot.num_tokens if result.snapshots else 0
        return result.blocks * self._block_size
