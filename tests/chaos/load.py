"""The messages of a run: their keys, and which of them are delayed or give trouble."""

import math

from tests.chaos.record import STAGES

LEASE = 3.0
"""The lease, session timeout and request timeout. It is short, so that a run is."""

# Messages come in rounds, and a message's place in its round decides what kind of key it has.
_ROUND = 100
_HEALTHY = 90
_TROUBLED = _ROUND - _HEALTHY
_MOST_KEYS_A_PLACE = 10
_DELAY_EVERY = 47  # a prime, so that every key has its turn
_MOST_EFFECTS = 20_000


def key_of(number: int, messages: int) -> str:
    return f"key-{_key_number(number, messages)}"


def has_healthy_key(number: int) -> bool:
    return number % _ROUND < _HEALTHY


def fails_in_an_outage(number: int, messages: int) -> bool:
    """Up to 150 keys do, each between healthy ones, so that what is finished has many gaps."""
    place, turn = divmod(_key_number(number, messages), _keys_a_place(messages))
    return place % 2 == 1 and turn < 3


def trouble_with(number: int, stage: str) -> str | None:
    """One message in 400 fails in each stage, and one is slow in the last. Keys take turns."""
    turn, place = divmod(number, _ROUND)
    if place != _HEALTHY + turn % _TROUBLED:
        return None
    first, last = STAGES
    return {(0, first): "fails", (1, last): "slow", (2, last): "fails"}.get((turn % 4, stage))


def delay_of(number: int) -> float | None:
    """Up to two leases, so that a delay often spans a fault."""
    turn, rest = divmod(number, _DELAY_EVERY)
    return None if rest else (turn * 17 % 61) / 30 * LEASE


def has_effect(number: int, messages: int) -> bool:
    """Every key has effects in a short run. In a long one that would take SQLite hours."""
    return (_key_number(number, messages) + 1) % math.ceil(messages / _MOST_EFFECTS) == 0


def _keys_a_place(messages: int) -> int:
    return min(math.ceil(messages / 10_000), _MOST_KEYS_A_PLACE)


def _key_number(number: int, messages: int) -> int:
    """A key's messages go one publish at a time, so a long run needs more keys.

    A key keeps its place for two rounds, so that its messages still come close behind one another.
    """
    turn, place = divmod(number, _ROUND)
    keys = _keys_a_place(messages)
    return place * keys + (turn // 2 + turn // 20) % keys  # out of step with the trouble
