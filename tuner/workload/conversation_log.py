"""Reads from a file's rows which conversation each belongs to, and in which order its turns came."""

from collections.abc import Sequence

from tune.tuner.recipe.schema import Columns
from tune.tuner.workload import logged
from tune.tuner.workload.cells import NO_VALUE, TimeColumn
from tune.tuner.workload.conversations import into_conversations
from tune.tuner.workload.rows import FileRow, column_key
from tune.tuner.workload.sample import Sample

# The columns in which logs keep these, unless workload.columns names others.
_ID_COLUMNS = ("conversation_id", "session_id", "thread_id", "chat_id")
_TIME_COLUMNS = ("timestamp", "created_at", "created")


class ConversationLog:
    """The conversations of one file. Call `label` for each row, and then `join`. Both raise ValueError."""

    def __init__(self, columns: Columns) -> None:
        self._columns = columns
        self._id_names = [columns.conversation] if columns.conversation else _ID_COLUMNS
        self._time_names = [columns.time] if columns.time else _TIME_COLUMNS
        self._times = TimeColumn("", columns.time_unit or "s", columns.date_order)  # only their order matters
        self._timed: list[Sample] = []

    def label(self, sample: Sample, row: FileRow) -> None:
        """Gives a sample its conversation's id. It notes the time of a text, since a trace is sorted already."""
        sample.conversation_id = _first_value(row, self._id_names)
        if sample.conversation_id is None or sample.content is None:
            return
        if time := _first_value(row, self._time_names):
            self._times.add(time)
            self._timed.append(sample)
        elif self._columns.time:
            raise ValueError(f"{self._columns.time} is missing, which workload.columns.time names")

    def join(self, samples: list[Sample]) -> list[Sample]:
        """Returns the first turn of each conversation, with its later ones."""
        num_labelled = sum(sample.conversation_id is not None for sample in samples)
        if self._columns.conversation and not num_labelled:
            raise ValueError(f"no row has a {self._columns.conversation}, which workload.columns.conversation names")
        if self._timed and len(self._timed) == num_labelled:
            by_time = sorted(zip(self._times.seconds(), self._timed, strict=True), key=lambda pair: pair[0])
            in_order = (sample for _, sample in by_time)
            samples = [sample if sample.conversation_id is None else next(in_order) for sample in samples]
        conversations = into_conversations(samples)
        if not any(first.later_turns for first in conversations):
            raise ValueError(
                "it holds no conversation of several turns, which workload.multi_turn needs: no row has several "
                f"questions, and no two share a {' or '.join(self._id_names)}. workload.columns.conversation names "
                "another column."
            )
        return conversations


def _first_value(row: FileRow, names: Sequence[str]) -> str | None:
    for envelope in ("", "metadata", *logged.ENVELOPES):
        for name in names:
            value = str(row.get(envelope + column_key(name))).strip()
            if value.lower() not in NO_VALUE:
                return value
    return None
