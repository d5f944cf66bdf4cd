"""Reads token counts and times as people and their tools write them. Raises ValueError rather than guess."""

import math
import re
import warnings
from array import array
from collections.abc import Sequence
from datetime import UTC, datetime

from dateutil import parser

NO_VALUE = ("", "none", "null", "nan", "n/a", "-")  # as logs and their exports write it
_MAX_TOKENS = 10**9
_SECONDS_PER_UNIT = {"s": 1.0, "ms": 1e-3, "us": 1e-6, "ns": 1e-9}
# A whole number with thousands separators, such as 1,374 or 1.374,0.
_GROUPED = re.compile(r"([1-9]\d{0,2}([,.' \u00a0\u202f\u2019])\d{3}(?:\2\d{3})*)(?:(?!\2)[.,]0+)?")
_NUMBER = re.compile(r"[-+]?(\d+([.,]\d*)?|[.,]\d+)([eE][-+]?\d+)?")
# A date such as 01/02/2024 or 1.2.24. Its groups are the first number, the separator, the second, the year, the time.
_YEAR_LAST = re.compile(r"(\d\d?)([./-])(\d\d?)\2(\d{4}|\d\d)\b,?(.*)")
_HAS_DATE_OR_SECONDS = re.compile(r"\d{4}|\d:\d\d:\d\d|[A-Za-z]{3}")
_TIME_OF_DAY = re.compile(r"\d\d?:\d\d:\d\d([.,]\d+)?( ?[AaPp][Mm])?")
_DAY_S = 86_400
_EPOCH_RANGE_S = (9e8, 5e9)  # 1998 to 2128. A time since 1970 lies within it in only one unit.
_ZONE_HOURS = {"PST": -8, "PDT": -7, "MST": -7, "MDT": -6, "CST": -6, "CDT": -5, "EST": -5, "EDT": -4}
_ZONE_HOURS |= {"BST": 1, "CET": 1, "CEST": 2, "EET": 2, "EEST": 3}
_ZONES = {name: hours * 3600 for name, hours in _ZONE_HOURS.items()}  # other names count as one fixed zone


def token_count(value: object) -> int:
    """Reads a whole number, which may have thousands separators or a fraction of zero."""
    text = str(value).strip()
    grouped = None if text.isdecimal() else _GROUPED.fullmatch(text)
    if grouped:
        if re.fullmatch(r"\d+\.000", text):
            raise ValueError(f"{text} could be {text[:-4]} or {text[:-4]}000; write it without the dot")
        text = re.sub(r"\D", "", grouped[1])
    number = float(text.replace(",", ".")) if _NUMBER.fullmatch(text) else math.nan
    if not (0 <= number <= _MAX_TOKENS and number.is_integer()):
        raise ValueError(f"expected a whole number of tokens, got {value!r:.40}")
    return int(number)


class TimeColumn:
    """Parses the times of a column, one row after another.

    Whether 01/02/2024 is in January may show only in another row. So the column is read both day first and month
    first, until a row rules one order out.
    """

    def __init__(self, name: str, unit: str | None, date_order: str | None) -> None:
        unit_in_name = re.search(r"[\W_](s|ms|us|ns)\)?$", name.lower())
        self._unit = unit or (unit_in_name[1] if unit_in_name else None)
        orders = [date_order] if date_order else ["dmy", "mdy"]
        self._seconds_by_order = {order: array("d") for order in orders}
        self._kind: str | None = None  # all rows are numbers, or dates, or times of day
        self._has_two_digit_years = False
        self._with_decimal_comma: str | None = None  # a number such as 118,5
        self._with_ambiguous_dot: str | None = None  # a number such as 1.185

    def add(self, value: object) -> None:
        kind, by_order = self._parse(str(value).strip())
        if all(seconds is None for seconds in by_order.values()) or self._kind not in (None, kind):
            raise ValueError(f"expected a {self._kind or 'date and time, or a number'}, got {value!r:.40}")
        self._kind = kind
        for order, seconds in by_order.items():
            if seconds is None:
                del self._seconds_by_order[order]
            else:
                self._seconds_by_order[order].append(seconds)

    def seconds(self) -> list[float]:
        """Returns each row's time, in seconds after the earliest."""
        times_s, *others = map(_from_the_earliest, self._seconds_by_order.values())
        if others and any(abs(a - b) > 1e-3 for a, b in zip(times_s, others[0], strict=True)):
            raise ValueError(
                "the dates could be day first or month first; set workload.columns.date_order to dmy or mdy"
            )
        if self._has_two_digit_years and max(times_s) > 366 * _DAY_S:
            raise ValueError("the dates span years, so they may begin with the year; write years with four digits")
        return times_s

    def _parse(self, text: str) -> tuple[str, dict[str, float | None]]:
        """Returns the kind of a cell, and its time under each date order, or None where it is not valid."""
        orders = self._seconds_by_order.keys()
        if _NUMBER.fullmatch(text):
            return "number", dict.fromkeys(orders, self._number_s(text))
        if date := _YEAR_LAST.fullmatch(text):
            self._has_two_digit_years |= len(date[4]) == 2
            return "date", {order: _year_last_s(date, order) for order in orders}
        if _TIME_OF_DAY.fullmatch(text):
            return "time of day", dict.fromkeys(orders, self._on_the_nearest_day(_timestamp_s(text)))
        return "date", dict.fromkeys(orders, _timestamp_s(text))

    def _on_the_nearest_day(self, seconds: float | None) -> float | None:
        """Moves a time of day by whole days to lie nearest to the row before, so that a trace can pass midnight."""
        earlier = next(iter(self._seconds_by_order.values()))
        if not (seconds and earlier):
            return seconds
        return seconds + round((earlier[-1] - seconds) / _DAY_S) * _DAY_S

    def _number_s(self, text: str) -> float | None:
        self._check_separator(text)
        number = float(text.replace(",", "."))
        unit = self._unit or _epoch_unit(number)
        if unit is None:
            raise ValueError(f"{text} has no unit; set workload.columns.time_unit to s, ms, us or ns")
        return number * _SECONDS_PER_UNIT[unit] if math.isfinite(number) else None

    def _check_separator(self, text: str) -> None:
        """Refuses a number whose comma or dot may mark thousands. A dot may, in a column with decimal commas."""
        if re.fullmatch(r"[1-9]\d{0,2},\d{3}", text):
            raise ValueError(f"the comma in {text} could mark thousands or decimals; write it with a dot or without")
        if "," in text:
            self._with_decimal_comma = text
        elif re.fullmatch(r"[1-9]\d{0,2}\.\d{3}", text):
            self._with_ambiguous_dot = text
        if self._with_decimal_comma and self._with_ambiguous_dot:
            raise ValueError(
                f"beside {self._with_decimal_comma}, the dot in {self._with_ambiguous_dot} could mark thousands; "
                "write times without thousands separators"
            )


def _from_the_earliest(times_s: Sequence[float]) -> list[float]:
    earliest_s = min(times_s)
    return [time_s - earliest_s for time_s in times_s]


def _epoch_unit(number: float) -> str | None:
    """Returns the unit in which a number is a plausible time since 1970."""
    earliest_s, latest_s = _EPOCH_RANGE_S
    return next((unit for unit, size_s in _SECONDS_PER_UNIT.items() if earliest_s < number * size_s < latest_s), None)


def _year_last_s(date: re.Match[str], order: str) -> float | None:
    day, month = (date[1], date[3]) if order == "dmy" else (date[3], date[1])
    year = date[4] if len(date[4]) == 4 else f"20{date[4]}"
    return None if int(month) > 12 else _timestamp_s(f"{year}-{month:0>2}-{day:0>2} {date[5].strip()}".strip())


def _timestamp_s(text: str) -> float | None:
    """Returns a date and time as seconds since 1970, or None. Without a zone it is UTC, where no hour repeats."""
    try:
        moment = datetime.fromisoformat(text)
    except ValueError:
        if len(text) > 100 or not _HAS_DATE_OR_SECONDS.search(text):  # such as 15:46.7, which spreadsheets write
            return None
        try:
            with warnings.catch_warnings(action="ignore"):  # about a zone's name, which cancels out
                text = re.sub(r"^(\d\d/\w{3}/\d{4}):", r"\1 ", text)  # access logs write 01/Dec/2023:00:00:01
                moment = parser.parse(text, default=datetime(2000, 1, 1), tzinfos=_ZONES)
        except (ValueError, OverflowError):
            return None
    return (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()
