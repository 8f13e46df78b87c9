"""Durations and times on the command line."""

import re
from contextlib import suppress
from datetime import UTC, datetime, timedelta

import click

from headrace.backend import Start

_SECONDS = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}


def duration(text: str) -> float:
    """Seconds, from a number with an optional unit."""
    if not (found := re.fullmatch(r"(\d+(?:\.\d+)?)([smhd]?)", text)):
        raise click.BadParameter(f"{text!r} is no duration: write 90, 90s, 30m, 2h or 7d")
    return float(found[1]) * _SECONDS[found[2]]


def aware_time(text: str) -> datetime:
    """A time with its zone, from ISO 8601."""
    with suppress(ValueError):
        if (time := datetime.fromisoformat(text)).tzinfo is not None:
            return time
    raise click.BadParameter(f"{text!r} is no time with a zone: write 2030-01-31T09:00+01:00")


def moment(text: str) -> datetime:
    """A time in ISO 8601, local unless it has a zone, or so long ago.

    A bare number is refused, since it could as well be a position or epoch seconds.
    """
    with suppress(ValueError, OverflowError, OSError, click.BadParameter):
        if re.match(r"\d{4}-\d\d-", text):
            return datetime.fromisoformat(text).astimezone(UTC)
        if text[-1:].isalpha():
            return datetime.now(UTC) - timedelta(seconds=duration(text))
    raise click.BadParameter(
        f"{text!r} is no time: write 2025-01-31T09:00+01:00, or how long ago: 90s, 30m, 2h or 7d"
    )


def past_moment(text: str) -> datetime:
    """A `moment` to begin at. A backend takes one in the future for the end of the topic."""
    if (time := moment(text)) > (now := datetime.now(UTC)):
        raise click.BadParameter(
            f"{text!r} is in the future, as it is now {with_offset(now)}: check its date and zone"
        )
    return time


def place(text: str) -> Start | datetime:
    """Either end of a topic, or a `past_moment`."""
    return "earliest" if text == "earliest" else "latest" if text == "latest" else past_moment(text)


def with_offset(time: datetime) -> str:
    """A time in ISO 8601, in the local zone."""
    return time.astimezone().isoformat(timespec="seconds")
