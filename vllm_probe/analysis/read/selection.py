"""The part of a recording that a command was asked about, and the ways to write a time."""

import re
from dataclasses import dataclass
from datetime import datetime, timedelta, timezone
from typing import NamedTuple

from pydantic import TypeAdapter, ValidationError

from vllm_probe.analysis.read.errors import InputError
from vllm_probe.wording import EPOCH, iso_time

_DATETIME = TypeAdapter(datetime)
# A saved time beyond this is damage, and would overflow a date.
LAST_US = 10**17
DAY_US = 86_400_000_000
_UNIT_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}
_DURATION_PART = r"(\d{1,9}(?:\.\d+)?)([smhd])"
_TIME_OF_DAY = re.compile(
    r"(\d\d?):(\d\d(?::\d\d(?:[.,]\d+)?)?) ?(?:Z|UTC|([+-]\d\d):?(\d\d)?)?", re.IGNORECASE
)


class Period(NamedTuple):
    """Its first and last microsecond."""

    first_us: int
    last_us: int

    def overlaps(self, first_us: int, last_us: int) -> bool:
        return first_us <= self.last_us and last_us >= self.first_us

    def describe(self) -> str:
        return f"from {iso_time(self.first_us)} to {iso_time(self.last_us)}"


ALL_TIME = Period(0, LAST_US)


@dataclass(frozen=True)
class Window:
    """What is selected on each of the two clocks. By default, everything."""

    unix_us: Period = ALL_TIME
    steady_us: Period = Period(-(2**62), 2**62)  # noqa: RUF009

    @property
    def period(self) -> Period:
        """What both clocks select, for things that have only a time of day."""
        firsts, lasts = zip(self.unix_us, self.steady_us, strict=True)
        return Period(max(firsts), min(lasts))

    def overlaps(self, unix_us: int, steady_us: int, length_us: int = 0) -> bool:
        """Whether any part of something that began at this time is selected."""
        return self.unix_us.overlaps(unix_us, unix_us + length_us) and self.steady_us.overlaps(
            steady_us, steady_us + length_us
        )

    def sql(self, unix_us: str, steady_us: str, length_us: str = "0") -> str:
        """`overlaps`, as a condition on columns."""
        return " AND ".join(
            f"{start} <= {period.last_us:d} AND {start} + {length_us} >= {period.first_us:d}"
            for start, period in ((unix_us, self.unix_us), (steady_us, self.steady_us))
        )


@dataclass(frozen=True)
class Selection:
    phase: str | None = None
    rank: int | None = None
    since: str | None = None
    until: str | None = None

    @property
    def has_times(self) -> bool:
        return self.since is not None or self.until is not None

    def describe(self) -> str | None:
        """The options as they were given, such as `--phase decode --since 10m`."""
        given = [f"--{name} {value}" for name, value in vars(self).items() if value is not None]
        return " ".join(given) or None

    def check(self, prefix: str = "--") -> None:
        """Raise InputError for what is not a time, before a long read."""
        for option, text in ((f"{prefix}since", self.since), (f"{prefix}until", self.until)):
            if text is not None and duration_us(text) is None:
                moment_us(option, text, Period(0, 0), [])

    def window(self, held: Period, last_steady_us: int, notes: list[str]) -> Window:
        """A moment is on the wall clock. A duration counts back on the steady one.

        `held` is the period of the whole input, which gives a time of day its date.
        """
        unix_us, steady_us = list(Window().unix_us), list(Window().steady_us)
        times = [(0, "--since", self.since), (1, "--until", self.until)]
        # A time that has a date goes first, since it may settle the other's.
        if self.until is not None and not _TIME_OF_DAY.fullmatch(self.until.strip()):
            times.reverse()
        for end, option, text in times:
            if text is None:
                continue
            if (ago_us := duration_us(text)) is not None:
                steady_us[end] = max(0, last_steady_us - ago_us)
            elif end and unix_us[0]:
                # The first such time after --since, unless one just before it is more likely.
                last_us = min(max(held.last_us, unix_us[0]), unix_us[0] + DAY_US - 1)
                unix_us[1] = moment_us(option, text, Period(unix_us[0], last_us), [])
            else:
                last_us = max(held.first_us, min(held.last_us, unix_us[1]))
                unix_us[end] = moment_us(option, text, Period(held.first_us, last_us), notes)
        if unix_us[0] > unix_us[1] or steady_us[0] > steady_us[1]:
            raise InputError(f"--until {self.until} is earlier than --since {self.since}.")
        return Window(Period(*unix_us), Period(*steady_us))


def duration_us(text: str) -> int | None:
    """The length of `10m` or `1h30m`, or None for any other text."""
    if not re.fullmatch(f"(?:{_DURATION_PART}){{1,4}}", text.strip()):
        return None
    parts = re.findall(_DURATION_PART, text)
    return round(1e6 * sum(float(count) * _UNIT_SECONDS[unit] for count, unit in parts))


def moment_us(option: str, text: str, held: Period, notes: list[str]) -> int:
    """The Unix time of a date and time, of Unix seconds, or of a time of day.

    A time of day is its most recent occurrence in `held`, or else the one nearest to that.
    """
    clock = _TIME_OF_DAY.fullmatch(text := text.strip())
    if clock:
        offset = f"{clock[3] or '+00'}:{clock[4] or '00'}"
        unix_us = dated_us(f"1970-01-02T{clock[1]:0>2}:{clock[2].replace(',', '.')}{offset}")
    else:
        # A small bare number is a duration that lacks its unit, not a moment in 1970.
        unix_us = None if re.fullmatch(r"-.*|\d{1,8}(\.\d*)?", text) else dated_us(text)
    if unix_us is None:
        raise InputError(
            f"{option} {text!r} is not a time. Give a time of day such as 07:00:03, a date and "
            "time such as 2026-01-02T07:00:03 (both are UTC unless they end in an offset such as "
            "+02:00), Unix seconds, or a time before the last record such as 10m."
        )
    if not clock:
        return min(unix_us, LAST_US)
    latest_us = held.last_us - (held.last_us - unix_us) % DAY_US
    if latest_us - DAY_US >= held.first_us:
        notes.append(
            f"{text} occurs on several days of the input. Took the last, {iso_time(latest_us)}; "
            "give a date for another."
        )
    next_us = latest_us + DAY_US
    return latest_us if held.first_us - latest_us <= next_us - held.last_us else next_us


def dated_us(text: str) -> int | None:
    """The Unix time of a date and time, which is UTC unless it has an offset."""
    try:
        moment = _DATETIME.validate_python(text)
    except ValidationError:
        return None
    moment = moment if moment.tzinfo else moment.replace(tzinfo=timezone.utc)
    return (moment - EPOCH) // timedelta(microseconds=1)
