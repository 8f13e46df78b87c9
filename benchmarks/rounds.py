"""Paired rounds. A machine's speed drifts, so only figures taken side by side are compared."""

import statistics
import sys
import traceback
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from tests.support import BrokerUnavailable

T = TypeVar("T")


@dataclass
class Session:
    """What the command was asked for, and what it must say of the suite that is running."""

    scale: float = 1.0
    only: str = ""
    patience: float = 0.0  # seconds, after which a trial has failed
    notes: list[str] = field(default_factory=list)
    failed: bool = False

    def leave_out(self, name: str, error: Exception) -> None:
        if isinstance(error, BrokerUnavailable):
            self.notes.append(f"{name} is left out: {str(error).splitlines()[0]}.")
        else:
            traceback.print_exception(error)
            self.notes.append(f"{name} FAILED: {error!r}.")
            self.failed = True


session = Session()


def sized(count: int) -> int:
    return max(round(count * session.scale), 1)


def wanted(scenario: str) -> bool:
    return session.only.casefold() in scenario.casefold()


def paired(rounds: int, trials: Mapping[str, Callable[[], T]]) -> dict[str, list[T]]:
    """Run every trial once a round, reversing the order each time so that none is always first.

    A trial that raises is left out, with a note.
    """
    results: dict[str, list[T]] = {name: [] for name in trials}
    for number in range(1, rounds + 1):
        for name in list(results if number % 2 else reversed(results)):
            try:
                results[name].append(result := trials[name]())
            except Exception as error:
                session.leave_out(name, error)
                del results[name]
            else:
                shown = rounded(result) if isinstance(result, float) else result
                print(f"  round {number}/{rounds}, {name}: {shown}", file=sys.stderr)
    return results


def only_fastest(
    settings: Collection[str], rates: Mapping[str, list[float]]
) -> dict[str, list[float]]:
    """The rates, with only the best of one peer's several `settings` left in."""
    tried = [name for name in settings if name in rates]
    best = max(tried, key=lambda name: statistics.median(rates[name]), default=None)
    return {name: each for name, each in rates.items() if name == best or name not in settings}


def rounded(figure: float) -> str:
    """To three figures, which is more than a repeat would confirm."""
    return f"{float(f'{figure:.3g}'):,.0f}" if figure >= 100 else f"{figure:.3g}"


@dataclass(frozen=True)
class Comparison:
    """Two series of figures from the same rounds.

    `peer` is False where headrace is set against itself or against the test rig; the chart leaves
    those out. Comparisons that have a `column` are shown as a grid of ratios.
    """

    scenario: str
    unit: str
    ours: Sequence[float]
    against: str = ""
    theirs: Sequence[float] = ()
    peer: bool = True
    column: str = ""

    @property
    def ratios(self) -> list[float]:
        return [ours / theirs for ours, theirs in zip(self.ours, self.theirs, strict=True)]


def against_peers(
    scenario: str, unit: str, rates: Mapping[str, Sequence[float]]
) -> Iterator[Comparison]:
    """The rates called "headrace" beside each of the others."""
    others = {name: theirs for name, theirs in rates.items() if name != "headrace"}
    if ours := rates.get("headrace"):
        for name, theirs in (others or {"": ()}).items():
            yield Comparison(scenario, unit, ours, name, theirs)
