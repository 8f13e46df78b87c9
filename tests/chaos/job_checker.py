"""Judges a run of jobs by its record alone."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from tests.chaos.record import (
    Announced,
    Began,
    Ended,
    Event,
    Fault,
    Finished,
    Killed,
    Mishap,
    Sent,
    Setup,
)

_ROUNDING = 0.002  # Servers keep times in whole milliseconds.


@dataclass(frozen=True)
class JobVerdict:
    """What the record shows.

    Attributes:
        lost: The confirmed jobs that are not done by a call that succeeded, or never announced.
        ended_twice: The jobs that had two different endings, or a call after their end.
        out_of_order: Each overlap or overtaking within a key, in words.
        repeated: The successful calls beyond a job's first.
    """

    setup: Setup
    sent: int
    faults: int
    lost: list[int]
    ended_twice: list[int]
    out_of_order: list[str]
    repeated: int
    mishaps: list[str]

    @property
    def passed(self) -> bool:
        complete = self.sent == self.setup.messages
        return complete and not (self.lost or self.ended_twice or self.out_of_order or self.mishaps)


@dataclass(frozen=True, order=True)
class _Call:
    began: float
    ended: float
    process: str
    key: str
    number: int
    succeeded: bool = False


def check_jobs(events: Iterable[Event]) -> JobVerdict:
    """The verdict on a record, which is in the order of `record.read`."""
    kinds: defaultdict[type, list] = defaultdict(list)
    for event in events:
        kinds[Began if type(event) is Ended else type(event)].append(event)
    calls = sorted(_calls(kinds[Began], {event.process: event.at for event in kinds[Killed]}))
    successes = [(call.number, call.process) for call in calls if call.succeeded]
    ends = {end.number: end for end in kinds[Finished]}
    done = {number for number, _ in set(successes) & {(n, end.process) for n, end in ends.items()}}
    endings = defaultdict(set)
    for announced in kinds[Announced]:
        endings[announced.number].add(announced.ending)
    sent = {event.number for event in kinds[Sent]}
    late = {c.number for c in calls if c.number in ends and c.began > ends[c.number].at + _ROUNDING}
    return JobVerdict(
        setup=kinds[Setup][0],
        sent=len(sent),
        faults=len(kinds[Fault]),
        lost=sorted(sent - (done & endings.keys())),
        ended_twice=sorted(late.union(n for n, kinds in endings.items() if len(kinds) > 1)),
        out_of_order=list(_breaches(calls)),
        repeated=len(successes) - len(dict(successes)),
        mishaps=[mishap.text for mishap in kinds[Mishap]],
    )


def _calls(events: list[Began | Ended], killed_at: dict[str, float]) -> Iterator[_Call]:
    """A call with no end on record ran until its process was killed."""
    running: defaultdict[tuple[str, int], list[_Call]] = defaultdict(list)
    for event in events:
        calls = running[event.process, event.number]
        if isinstance(event, Began):
            end = killed_at.get(event.process, math.inf)
            calls.append(_Call(event.at, end, event.process, event.key, event.number))
        else:
            yield replace(calls.pop(0), ended=event.at, succeeded=event.succeeded)
    for calls in running.values():
        yield from calls


def _breaches(calls: list[_Call]) -> Iterator[str]:
    """Over all processes, a key's calls never overlap, and never go back to an earlier job."""
    latest: dict[str, _Call] = {}
    for call in calls:
        before = latest.get(call.key)
        if before and call.began < before.ended:
            yield (
                f"{call.process} began {call.number} of {call.key} "
                f"while {before.process} ran {before.number}"
            )
        elif before and call.number < before.number:
            yield f"{call.process} began {call.number} of {call.key} after {before.number}"
        if not before or call.ended > before.ended:
            latest[call.key] = call
