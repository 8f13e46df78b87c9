"""The messages of a run: their keys, and which of them give trouble."""

from tests.chaos.record import STAGES

LEASE = 3.0
"""The lease, session timeout and request timeout. It is short, so that a run is."""

_KEYS = 100
_HEALTHY_KEYS = 90


def key_of(number: int) -> str:
    return f"key-{number % _KEYS}"


def has_healthy_key(number: int) -> bool:
    return number % _KEYS < _HEALTHY_KEYS


def trouble_with(number: int, stage: str) -> str | None:
    """One message in 400 fails in each stage, and one is slow in the last. Keys take turns."""
    turn, key = divmod(number, _KEYS)
    if key != _HEALTHY_KEYS + turn % (_KEYS - _HEALTHY_KEYS):
        return None
    first, last = STAGES
    return {(0, first): "fails", (1, last): "slow", (2, last): "fails"}.get((turn % 4, stage))
