"""The messages of a run: their keys, and which of them are delayed or give trouble."""

import math

from tests.chaos.record import STAGES

LEASE = 3.0
"""The lease, session timeout and request timeout. It is short, so that a run is."""

_ROUND = 100
_HEALTHY_KEYS = 90  # few, so that each has many messages in flight to get out of order
_TROUBLED = _ROUND - _HEALTHY_KEYS
_KEYS_FOR_EACH_TROUBLED = 5  # so that a long run does not wait for ten keys to finish failing
_DELAY_EVERY = 47  # a prime, so that every key has its turn
_MOST_EFFECTS = 20_000


def key_of(number: int) -> str:
    return f"key-{_key_number(number)}"


def has_healthy_key(number: int) -> bool:
    return number % _ROUND < _HEALTHY_KEYS


def trouble_with(number: int, stage: str) -> str | None:
    """One message in 400 fails in each stage, and one is slow in the last. Keys take turns."""
    turn, place = divmod(number, _ROUND)
    if place != _HEALTHY_KEYS + turn % _TROUBLED:
        return None
    first, last = STAGES
    return {(0, first): "fails", (1, last): "slow", (2, last): "fails"}.get((turn % 4, stage))


def delay_of(number: int) -> float | None:
    """Up to two leases, so that a delay often spans a fault."""
    turn, rest = divmod(number, _DELAY_EVERY)
    return None if rest else (turn * 17 % 61) / 30 * LEASE


def has_effect(number: int, messages: int) -> bool:
    """Every key has effects in a short run. In a long one that would take SQLite hours."""
    return _key_number(number) % math.ceil(messages / _MOST_EFFECTS) == 0


def _key_number(number: int) -> int:
    turn, place = divmod(number, _ROUND)
    if place < _HEALTHY_KEYS:
        return place
    return place + _TROUBLED * (turn // _TROUBLED % _KEYS_FOR_EACH_TROUBLED)
