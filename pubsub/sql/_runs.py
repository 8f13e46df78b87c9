"""A set of positions as it is stored in a member's row: the first and last of each run."""

from collections.abc import Collection

import msgspec

from headrace.pubsub.sql._driver import Sql

_decode = msgspec.json.Decoder(list[tuple[int, int]]).decode


def stored(positions: Collection[int]) -> bytes:
    """The positions, as JSON."""
    firsts = sorted([position for position in positions if position - 1 not in positions])
    lasts = sorted([position for position in positions if position + 1 not in positions])
    return msgspec.json.encode(list(zip(firsts, lasts, strict=True)))


def positions_of(runs: bytes | None) -> set[int]:
    """The inverse of `stored`."""
    return set[int]().union(*(range(first, last + 1) for first, last in _decode(runs or b"[]")))


def of_group(sql: Sql, group: int) -> set[int]:
    """What all of a group's members have in their runs."""
    rows = sql("SELECT runs FROM {members} WHERE group_id = :group", group=group)
    return set[int]().union(*(positions_of(runs) for (runs,) in rows))
