"""Reads token counts and times as people and their tools write them. Raises ValueError rather than guess."""

import math
import re
import warnings
from array import array
from datetime import UTC, datetime

from dateutil import parser

_MAX_TOKENS = 10**9
_SECONDS = {"s": 1.0, "ms": 1e-3, "us": 1e-6, "ns": 1e-9}
_GROUPED = re.compile(r"([1-9]\d{0,2}([,.' \u00a0\u202f\u2019])\d{3}(?:\2\d{3})*)(?:(?!\2)[.,]0+)?")
_NUMBER = re.compile(r"[-+]?(\d+([.,]\d*)?|[.,]\d+)([eE][-+]?\d+)?")
_YEAR_LAST = re.compile(r"(\d\d?)([./-])(\d\d?)\2(\d{4}|\d\d)\b,?(.*)")
_HAS_DATE_OR_SECONDS = re.compile(r"\d{4}|\d:\d\d:\d\d|[A-Za-z]{3}")
_TIME_OF_DAY = re.compile(r"\d\d?:\d\d:\d\d([.,]\d+)?( ?[AaPp][Mm])?")
_DAY_S = 86_400
_ZONE_HOURS = {"PST": -8, "PDT": -7, "MST": -7, "MDT": -6, "CST": -6, "CDT": -5, "EST": -5, "EDT": -4}
_ZONE_HOURS |= {"BST": 1, "CET": 1, "CEST": 2, "EET": 2, "EEST": 3}
_ZONES = {name: hours * 3600 for name, hours in _ZONE_HOURS.items()}  # other names count as one fixed zone


def token_count(value: object) -> int:
    text = str(value).strip()
    if not text.isdecimal() and (grouped := _GROUPED.fullmatch(text)):
        if re.fullmatch(r"\d+\.000", text):
            raise ValueError(f"{text} could be {text[:-4]} or {text[:-4]}000; write it without the dot")
        text = re.sub(r"\D", "", grouped[1])
    number = float(text.replace(",", ".")) if _NUMBER.fullmatch(text) else math.nan
    if not (0 <= number <= _MAX_TOKENS and number.is_integer()):
        raise ValueError(f"expected a whole number of tokens, got {value!r:.40}")
    return int(number)


class TimeColumn:
    """Gathers a column's times. Whether 01/02/2024 is in January may show only in another row."""

    def __init__(self, name: str, unit: str | None, date_order: str | None) -> None:
        in_name = re.search(r"[\W_](s|ms|us|ns)\)?$", name.lower())
        self._unit = unit or (in_name[1] if in_name else None)
        self._readings = {order: array("d") for order in ([date_order] if date_order else ["dmy", "mdy"])}
        self._kind: str | None = None
        self._short_years = False

    def add(self, value: object) -> None:
        text = str(value).strip()
        if _NUMBER.fullmatch(text):
            kind, found = "number", dict.fromkeys(self._readings, self._number(text))
        elif date := _YEAR_LAST.fullmatch(text):
            self._short_years |= len(date[4]) == 2
            kind, found = "date", {order: _year_last(date, order) for order in self._readings}
        elif _TIME_OF_DAY.fullmatch(text):
            kind, found = "time of day", dict.fromkeys(self._readings, self._on_the_nearest_day(_moment(text)))
        else:
            kind, found = "date", dict.fromkeys(self._readings, _moment(text))
        if all(seconds is None for seconds in found.values()) or kind != (self._kind or kind):
            raise ValueError(f"expected a {self._kind or 'date and time, or a number'}, got {value!r:.40}")
        self._kind = kind
        for order, seconds in found.items():
            if seconds is None:
                del self._readings[order]
            else:
                self._readings[order].append(seconds)

    def seconds(self) -> list[float]:
        """Returns the times from the earliest."""
        first, *others = (
            [time - start for time in times] for times in self._readings.values() for start in [min(times)]
        )
        if others and any(abs(a - b) > 1e-3 for a, b in zip(first, others[0], strict=True)):
            raise ValueError(
                "the dates could be day first or month first; set workload.columns.date_order to dmy or mdy"
            )
        if self._short_years and max(first) > 366 * _DAY_S:
            raise ValueError("the dates span years, so they may begin with the year; write years with four digits")
        return first

    def _on_the_nearest_day(self, seconds: float | None) -> float | None:
        earlier = next(iter(self._readings.values()))
        return seconds + round((earlier[-1] - seconds) / _DAY_S) * _DAY_S if seconds and earlier else seconds

    def _number(self, text: str) -> float | None:
        if re.fullmatch(r"[1-9]\d{0,2},\d{3}", text):
            raise ValueError(f"the comma in {text} could mark thousands or decimals; write it with a dot or without")
        number = float(text.replace(",", "."))
        # A time since 1970 shows its unit by its size.
        unit = self._unit or next((unit for unit, size in _SECONDS.items() if 9e8 < number * size < 5e9), None)
        if unit is None:
            raise ValueError(f"{text} has no unit; set workload.columns.time_unit to s, ms, us or ns")
        return number * _SECONDS[unit] if math.isfinite(number) else None


def _year_last(date: re.Match[str], order: str) -> float | None:
    day, month = (date[1], date[3]) if order == "dmy" else (date[3], date[1])
    year = date[4] if len(date[4]) == 4 else f"20{date[4]}"
    return None if int(month) > 12 else _moment(f"{year}-{month:0>2}-{day:0>2} {date[5].strip()}".strip())


def _moment(text: str) -> float | None:
    """A time without a zone is read as UTC, where no hour repeats."""
    try:
        moment = datetime.fromisoformat(text)
    except ValueError:
        if len(text) > 100 or not _HAS_DATE_OR_SECONDS.search(text):  # such as 15:46.7, which spreadsheets write
            return None
        try:
            with warnings.catch_warnings(action="ignore"):  # about a zone's name, which cancels out
                moment = parser.parse(
                    re.sub(r"^(\d\d/\w{3}/\d{4}):", r"\1 ", text), default=datetime(2000, 1, 1), tzinfos=_ZONES
                )
        except (ValueError, OverflowError):
            return None
    return (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()
