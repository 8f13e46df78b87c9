"""The arguments of `history`, `seek` and `stuck`, as every backend needs them."""

import math
from datetime import datetime

from headrace import ArgumentError, ArgumentTypeError, LifecycleError
from headrace.backend import Start
from headrace.lowlevel import check_name


def epoch_of(argument: str, time: object) -> float:
    """An aware datetime in epoch seconds."""
    if not isinstance(time, datetime):
        raise ArgumentTypeError(f"{argument} must be a datetime, not {type(time).__name__}")
    if time.utcoffset() is None:
        raise ArgumentError(f"{argument} needs a time zone, as in datetime.now(UTC)")
    return time.timestamp()


def period_of(since: datetime | None, until: datetime | None) -> tuple[float, float]:
    """The two ends in epoch seconds. One that is left open is infinite."""
    return (
        -math.inf if since is None else epoch_of("since", since),
        math.inf if until is None else epoch_of("until", until),
    )


def target_of(to: Start | datetime) -> float:
    """Where to seek to, in epoch seconds. The ends of a topic are infinite."""
    if not isinstance(to, str):
        return epoch_of("to", to)
    if to not in ("earliest", "latest"):
        raise ArgumentError(f"to must be 'earliest', 'latest' or a datetime, not {to!r}")
    return -math.inf if to == "earliest" else math.inf


def check_key(key: str | None) -> str | None:
    """Require a key, or None for all."""
    return None if key is None else check_name("key", key)


def has_members(group: str, count: int) -> LifecycleError:
    """The error for a group that may not be changed while it is running."""
    return LifecycleError(
        f"group {group!r} has {count} live member{'s' * (count != 1)}: stop the group before "
        "you move it. A member that crashed counts until its lease or session ends"
    )
