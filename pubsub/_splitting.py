"""Splitting a large publish into parts that each fit one round trip."""

from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


def split_to_fit(items: list[T], share: Callable[[list[T]], float]) -> list[tuple[list[T], float]]:
    """Halve the items until each part is one item, or has a `share` of at most 1. Gives both."""
    if not items:
        return []
    if (filled := share(items)) <= 1 or len(items) == 1:
        return [(items, filled)]
    middle = len(items) // 2
    return split_to_fit(items[:middle], share) + split_to_fit(items[middle:], share)
