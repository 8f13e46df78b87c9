"""Paired rounds. A machine's speed drifts, so only figures taken side by side are compared."""

import statistics
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass


def paired(rounds: int, trials: Mapping[str, Callable[[], float]]) -> dict[str, list[float]]:
    """Run every trial once a round, reversing the order each time so that none is always first."""
    figures: dict[str, list[float]] = {name: [] for name in trials}
    order = list(trials)
    for number in range(1, rounds + 1):
        for name in order:
            figures[name].append(figure := trials[name]())
            print(f"  round {number}/{rounds}, {name}: {figure:,.0f}", file=sys.stderr)
        order.reverse()
    return figures


@dataclass(frozen=True)
class Comparison:
    """Two series of figures from the same rounds, and the bounds set on their ratio."""

    scenario: str
    unit: str
    ours: Sequence[float]
    against: str
    theirs: Sequence[float]
    at_least: float | None = None
    at_most: float | None = None

    @property
    def ratios(self) -> list[float]:
        return [ours / theirs for ours, theirs in zip(self.ours, self.theirs, strict=True)]

    @property
    def ratio(self) -> float:
        return statistics.median(self.ratios)

    @property
    def missed(self) -> bool:
        too_low = self.at_least is not None and self.ratio < self.at_least
        too_high = self.at_most is not None and self.ratio > self.at_most
        return too_low or too_high
