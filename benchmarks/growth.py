"""headrace set against itself, with more of something."""

from collections.abc import Iterator, Mapping

from benchmarks.rounds import Comparison
from benchmarks.trial import Cost


def growth(costs: Mapping[str, list[Cost]]) -> Iterator[Comparison]:
    """The costs of the second trial over those of the first."""
    (few, small), (many, large) = costs.items()
    for title, field, unit in [
        ("time", "seconds", "s"),
        ("peak memory", "peak", "MiB"),
    ]:
        ours, theirs = ([getattr(cost, field) for cost in series] for series in (large, small))
        yield Comparison(f"{many}, {title}", unit, ours, few, theirs, peer=False)
