"""A verdict, as text and as a line of the manual's table."""

import re
from collections import defaultdict
from statistics import median

from tests.chaos.checker import Verdict
from tests.chaos.job_checker import JobVerdict
from tests.chaos.record import JOBS, Setup

_EXAMPLES = 5
_TABLE = re.compile(r"(?<=<!-- figures -->\n).*?(?=<!-- end -->)", re.DOTALL)
_HEADING = (
    "| Run | Sent | Faults | Lost | Out of order | Calls repeated | Verdict |\n" + "|---" * 7 + "|"
)


def report(verdict: Verdict | JobVerdict) -> str:
    if isinstance(verdict, JobVerdict):
        return _of_jobs(verdict)
    setup, recoveries = verdict.setup, verdict.recoveries
    under_load = sum(recovery.in_progress > 0 for recovery in recoveries)
    dropped = f"  broker dropped  {_counts(verdict.dropped)}; {verdict.gone:,} never got through"
    twice = verdict.applied_twice
    lines = [
        f"{_name(setup)}, seed {setup.seed}: {_outcome(verdict)}",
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
        f"  calls repeated  {_counts(verdict.repeated)}" + "; none may be" * verdict.is_graceful,
        *(f"  mishap          {mishap}" for mishap in verdict.mishaps),
        f"  {'seconds to recover':<22} faults  median  longest",
    ]
    seconds = defaultdict(list)
    for recovery in recoveries:
        seconds[recovery.fault.kind].append(recovery.seconds)
    for kind, times in sorted(seconds.items()):
        lines.append(f"    {kind:<20} {len(times):>6} {median(times):>7.1f} {max(times):>8.1f}")
    return "\n".join(lines)


def with_figures(page: str, verdict: Verdict | JobVerdict) -> str:
    """The page, with this run's line in its table in place of any earlier one."""
    if isinstance(verdict, JobVerdict):
        faults, repeated = verdict.faults, verdict.repeated
    else:
        faults, repeated = len(verdict.recoveries), sum(verdict.repeated.values())
    counts = [verdict.sent, faults, len(verdict.lost), len(verdict.out_of_order), repeated]
    cells = [f"`{_name(verdict.setup)}`", *(f"{count:,}" for count in counts), _outcome(verdict)]
    lines = [*re.findall(r"^\| `.*", _TABLE.search(page)[0], re.M), f"| {' | '.join(cells)} |"]
    latest = {line.split("`")[1]: line for line in lines}
    return _TABLE.sub("\n".join(["", _HEADING, *map(latest.get, sorted(latest)), "", ""]), page)


def _of_jobs(verdict: JobVerdict) -> str:
    findings = {
        "lost": verdict.lost,
        "ended twice": verdict.ended_twice,
        "out of order": verdict.out_of_order,
        "mishaps": verdict.mishaps,
    }
    lines = [
        f"{_name(verdict.setup)}, seed {verdict.setup.seed}: {_outcome(verdict)}",
        f"  sent            {verdict.sent:,} of {verdict.setup.messages:,}",
        f"  faults          {verdict.faults}",
        f"  calls repeated  {verdict.repeated:,}",
    ]
    for title, found in findings.items():
        lines += [f"  {title:<15} {len(found):,}", *(f"    {each}" for each in found[:_EXAMPLES])]
    return "\n".join(lines)


def _name(setup: Setup) -> str:
    return setup.backend if setup.handler in ("async", JOBS) else f"{setup.backend} {setup.handler}"


def _outcome(verdict: Verdict | JobVerdict) -> str:
    return "passed" if verdict.passed else "FAILED"


def _counts(counts: dict[str, int]) -> str:
    return ", ".join(f"{count:,} in {name}" for name, count in counts.items())
