"""Paired rounds. A machine's speed drifts, so only figures taken side by side are compared."""

import statistics
import sys
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

T = TypeVar("T")


def paired(rounds: int, trials: Mapping[str, Callable[[], T]]) -> dict[str, list[T]]:
    """Run every trial once a round, reversing the order each time so that none is always first."""
    results: dict[str, list[T]] = {name: [] for name in trials}
    order = list(trials)
    for number in range(1, rounds + 1):
        for name in order:
            results[name].append(result := trials[name]())
            shown = rounded(result) if isinstance(result, float) else result
            print(f"  round {number}/{rounds}, {name}: {shown}", file=sys.stderr)
        order.reverse()
    return results


def only_fastest(
    settings: Collection[str], rates: Mapping[str, list[float]]
) -> dict[str, list[float]]:
    """The rates, with only the best of one peer's several `settings` left in."""
    best = max(settings, key=lambda name: statistics.median(rates[name]))
    return {name: each for name, each in rates.items() if name == best or name not in settings}


def rounded(figure: float) -> str:
    return f"{figure:,.0f}" if figure >= 100 else f"{figure:.3g}"


@dataclass(frozen=True)
class Comparison:
    """Two series of figures from the same rounds, and the bounds set on their ratio.

    With nothing to be set against, the bounds are on our figure itself. `peer` is False where
    headrace is set against itself or against the test rig; the chart leaves those out.
    """

    scenario: str
    unit: str
    ours: Sequence[float]
    against: str = ""
    theirs: Sequence[float] = ()
    at_least: float | None = None
    at_most: float | None = None
    peer: bool = True

    @property
    def ratios(self) -> list[float]:
        return [ours / theirs for ours, theirs in zip(self.ours, self.theirs, strict=True)]

    @property
    def missed(self) -> bool:
        score = statistics.median(self.ratios if self.theirs else self.ours)
        too_low = self.at_least is not None and score < self.at_least
        too_high = self.at_most is not None and score > self.at_most
        return too_low or too_high


def against_peers(
    scenario: str, unit: str, rates: Mapping[str, Sequence[float]], targets: Mapping[str, float]
) -> Iterator[Comparison]:
    """The rates called "headrace" beside each of the others. A target is the lowest ratio."""
    for peer, theirs in rates.items():
        if peer != "headrace":
            yield Comparison(scenario, unit, rates["headrace"], peer, theirs, targets.get(peer))
