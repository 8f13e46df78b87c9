"""A verdict, as text."""

from collections import defaultdict
from statistics import median

from tests.chaos.checker import Verdict

_EXAMPLES = 5


def report(verdict: Verdict) -> str:
    setup, recoveries = verdict.setup, verdict.recoveries
    under_load = sum(recovery.in_progress > 0 for recovery in recoveries)
    dropped = f"  broker dropped  {_counts(verdict.dropped)}; {verdict.gone:,} never got through"
    twice = verdict.applied_twice
    lines = [
        f"{setup.backend}, seed {setup.seed}: {'passed' if verdict.passed else 'FAILED'}",
        f"  sent            {verdict.sent:,} of {setup.messages:,}",
        f"  delayed         {verdict.delayed:,}",
        f"  faults          {len(recoveries)}, {under_load} with work in progress",
        f"  lost            {len(verdict.lost):,}",
        *(f"    message {number}" for number in verdict.lost[:_EXAMPLES]),
        *([dropped] if any(verdict.dropped.values()) else []),
        f"  early           {len(verdict.early):,}",
        *(f"    message {number}" for number in verdict.early[:_EXAMPLES]),
        f"  out of order    {len(verdict.out_of_order):,}",
        *(f"    {breach}" for breach in verdict.out_of_order[:_EXAMPLES]),
        *([] if twice is None else [f"  applied twice   {len(twice):,} of {verdict.effects:,}"]),
        f"  duplicated      {_counts(verdict.duplicated)}",
        f"  calls repeated  {_counts(verdict.repeated)}",
        *(f"  mishap          {mishap}" for mishap in verdict.mishaps),
        f"  {'seconds to recover':<22} faults  median  longest",
    ]
    seconds = defaultdict(list)
    for recovery in recoveries:
        seconds[recovery.fault.kind].append(recovery.seconds)
    for kind, times in sorted(seconds.items()):
        lines.append(f"    {kind:<20} {len(times):>6} {median(times):>7.1f} {max(times):>8.1f}")
    return "\n".join(lines)


def _counts(counts: dict[str, int]) -> str:
    return ", ".join(f"{count:,} in {name}" for name, count in counts.items())
