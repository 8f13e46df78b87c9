"""headrace set against itself, with more of something."""

from collections.abc import Iterator, Mapping

from benchmarks.rounds import Comparison
from benchmarks.trial import Cost


def growth(
    costs: Mapping[str, list[Cost]], *, time: float | None, memory: float | None
) -> Iterator[Comparison]:
    """The costs of the second trial over those of the first, and the most that each may be."""
    (few, small), (many, large) = costs.items()
    for title, field, unit, bound in [
        ("time", "seconds", "s", time),
        ("peak memory", "peak", "MiB", memory),
    ]:
        ours, theirs = ([getattr(cost, field) for cost in series] for series in (large, small))
        yield Comparison(f"{many}, {title}", unit, ours, few, theirs, at_most=bound, peer=False)
