"""Times and counts in words, alike in the command and on the page.

It has no underscore only so that the command may import it. It is not public API, and may change.
"""

import re
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from functools import lru_cache

from headrace import ArgumentError

__all__ = ["NOTHING", "counted", "duration", "local_time", "parse_duration", "parse_time"]

NOTHING = "-"

_SECONDS = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}


def local_time(epoch: float | None) -> str:
    """A moment in the local zone, to the second."""
    return NOTHING if epoch is None else _local_second(epoch // 1)


@lru_cache(maxsize=1)
def _local_second(epoch: float) -> str:
    try:
        return f"{datetime.fromtimestamp(epoch):%Y-%m-%d %H:%M:%S}"
    except (OverflowError, ValueError, OSError):  # A producer may stamp a record with any number.
        return str(epoch)


def duration(seconds: float | None) -> str:
    """A length of time, in the largest unit that fits twice."""
    if seconds is None:
        return NOTHING
    for unit, size in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds // size:.0f} {unit}"
    return f"{seconds:.1f} s"


def counted(count: int, one: str, many: str | None = None) -> str:
    """A number with its noun."""
    return f"{count:,} {one if count == 1 else many or one + 's'}"


def parse_duration(text: str) -> float:
    """Seconds, from a number with an optional unit."""
    if not (found := re.fullmatch(r"(\d+(?:\.\d+)?)([smhd]?)", text)):
        raise ArgumentError(f"{text!r} is no duration: write 90, 90s, 30m, 2h or 7d")
    return float(found[1]) * _SECONDS[found[2]]


def parse_time(text: str) -> datetime:
    """A time in ISO 8601, local unless it has a zone, or so long ago.

    A bare number is refused, since it could as well be a position or epoch seconds.
    """
    with suppress(ValueError, OverflowError, OSError):
        if re.match(r"\d{4}-\d\d-", text):
            return datetime.fromisoformat(text).astimezone(UTC)
        if text[-1:].isalpha():
            return datetime.now(UTC) - timedelta(seconds=parse_duration(text))
    raise ArgumentError(
        f"{text!r} is no time: write 2025-01-31T09:00+01:00, or how long ago: 90s, 30m, 2h or 7d"
    )
