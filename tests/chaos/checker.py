"""Judges a run by its record alone. It imports nothing from headrace, and asks it nothing."""

import math
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import accumulate
from operator import attrgetter

from tests.chaos.record import (
    STAGES,
    TOPICS,
    Began,
    Ended,
    Event,
    Fault,
    Mishap,
    Sent,
    Setup,
    Stored,
)


@dataclass(frozen=True)
class Recovery:
    """How a fault went.

    Attributes:
        in_progress: Messages that were confirmed, and not yet through, when it began.
        seconds: From its end until all that was confirmed by then is through.
    """

    fault: Fault
    in_progress: int
    seconds: float


@dataclass(frozen=True)
class Verdict:
    """What the record shows.

    Attributes:
        lost: The confirmed messages that are missing from a topic, or that a stage never handled.
        duplicated: For each topic, the copies beyond the first.
        repeated: For each stage, the successful calls beyond a message's first.
        out_of_order: Each breach of a promised order, in words.
        excused: How often a message was overtaken where no order is promised.
        guarded: The share of passages through a stage for which order was promised.
    """

    setup: Setup
    sent: int
    lost: list[int]
    duplicated: dict[str, int]
    repeated: dict[str, int]
    out_of_order: list[str]
    excused: int
    guarded: float
    recoveries: list[Recovery]
    mishaps: list[str]

    @property
    def passed(self) -> bool:
        complete = self.sent == self.setup.messages
        return complete and not (self.lost or self.out_of_order or self.mishaps)


def check(events: Iterable[Event]) -> Verdict:
    """The verdict on a record."""
    kinds: defaultdict[type, list] = defaultdict(list)
    for event in events:
        kinds[Began if isinstance(event, Ended) else type(event)].append(event)
    [setup], faults = kinds[Setup], kinds[Fault]
    sent = {event.number: event.at for event in kinds[Sent]}
    topics = {name: Topic(name, kinds[Stored]) for name in TOPICS}
    stages = [
        Stage(name, topics[source], topics[target], kinds[Began], _upsets(setup, name, faults))
        for name, (source, target) in STAGES.items()
    ]
    through = set(sent).intersection(*(t.first for t in topics.values()), *(s.done for s in stages))
    overtakings = [overtaking for stage in stages for overtaking in stage.overtakings()]
    guarded = [stage.is_guarded(number) for stage in stages for number in stage.done]
    return Verdict(
        setup=setup,
        sent=len(sent),
        lost=sorted(sent.keys() - through),
        duplicated={name: topic.copies - len(topic.first) for name, topic in topics.items()},
        repeated={stage.name: stage.successes - len(stage.done) for stage in stages},
        out_of_order=[
            *topics[TOPICS[0]].descents(),
            *(overlap for stage in stages for overlap in stage.overlaps()),
            *(text for text, excused in overtakings if not excused),
        ],
        excused=sum(excused for _, excused in overtakings),
        guarded=sum(guarded) / max(len(guarded), 1),
        recoveries=list(_recoveries(faults, sent, topics[TOPICS[-1]])),
        mishaps=[mishap.text for mishap in kinds[Mishap]],
    )


class Topic:
    """The order of a topic is that of its first copies: a repeat is counted, but has no place."""

    def __init__(self, name: str, stored: Iterable[Stored]) -> None:
        self.name = name
        self.copies = 0
        self.first: dict[int, Stored] = {}
        self.lanes: defaultdict[str, list[int]] = defaultdict(list)
        for entry in stored:
            if entry.topic == name:
                self.copies += 1
                if self.first.setdefault(entry.number, entry) is entry:
                    self.lanes[entry.key].append(entry.number)

    def stored_at(self, number: int) -> float:
        return self.first[number].at if number in self.first else math.inf

    def descents(self) -> Iterator[str]:
        for key, lane in self.lanes.items():
            for highest, number in zip(accumulate(lane, max), lane, strict=True):
                if number < highest:
                    yield f"{self.name} holds {highest} before {number} of {key}"


class Stage:
    """One stage's calls and outputs, against the order of the topic that it reads.

    Attributes:
        done: When each message's first successful call ended.
    """

    def __init__(
        self,
        name: str,
        source: Topic,
        target: Topic,
        calls: Iterable[Began | Ended],
        upsets: list[tuple[float, float]],
    ) -> None:
        self.name = name
        self.done: dict[int, float] = {}
        self.successes = 0
        self._source = source
        self._target = target
        self._upsets = upsets
        self._calls = sorted((call for call in calls if call.stage == name), key=attrgetter("at"))
        self._begun: dict[int, float] = {}
        for call in self._calls:
            if isinstance(call, Began):
                self._begun.setdefault(call.number, call.at)
            elif call.succeeded:
                self.done.setdefault(call.number, call.at)
                self.successes += 1

    def overlaps(self) -> Iterator[str]:
        """Two calls for one key at once, in one process. No fault excuses that."""
        running: dict[tuple[str, str], int] = {}
        for call in self._calls:
            other = running.pop((call.process, call.key), None)
            if isinstance(call, Began):
                running[call.process, call.key] = call.number
                if other is not None:
                    yield f"{call.process} ran {other} and {call.number} of {call.key} at once"

    def overtakings(self) -> Iterator[tuple[str, bool]]:
        """Each time that a message was overtaken by a later one of its key, and if it may be."""
        for key, lane in self._source.lanes.items():
            places = {number: place for place, number in enumerate(self._target.lanes[key])}
            first_call = first_output = (math.inf, -1)  # of all the later messages
            for number in reversed(lane):
                began, later = first_call
                if began < self.done.get(number, -math.inf):  # One never done counts as lost.
                    text = f"{self.name} began {later} of {key} before it had handled {number}"
                    yield text, self._was_upset(number, before=began)
                place, later = first_output
                if place < places.get(number, -math.inf):
                    text = f"{self._target.name} holds {later} before {number} of {key}"
                    yield text, self._was_upset(number, before=self._target.stored_at(later))
                first_call = min(first_call, (self._begun.get(number, math.inf), number))
                first_output = min(first_output, (places.get(number, math.inf), number))

    def is_guarded(self, number: int) -> bool:
        """Whether nothing could have excused overtaking this message."""
        return not self._was_upset(number, before=self._target.stored_at(number))

    def _was_upset(self, number: int, *, before: float) -> bool:
        arrived = self._source.stored_at(number)
        return any(began <= before and arrived <= ended for began, ended in self._upsets)


def _upsets(setup: Setup, stage: str, faults: Iterable[Fault]) -> list[tuple[float, float]]:
    """When a stage's messages may lose their order: on Redis, in a crash or a lost lease."""
    if setup.backend != "redis":
        return []
    renewal = setup.lease / 3
    spans = []
    for fault in faults:
        if fault.stage == stage and fault.kind in ("kill -9", "SIGSTOP"):
            spans.append((fault.began, fault.ended))
        elif fault.stage is None and fault.ended - fault.began > renewal:
            # An outage that long can cost a lease, which is then in doubt until it is renewed.
            spans.append((fault.began, fault.ended + renewal))
    return spans


def _recoveries(faults: list[Fault], sent: dict[int, float], last: Topic) -> Iterator[Recovery]:
    passages = sorted((at, last.stored_at(number)) for number, at in sent.items())
    all_through_at = [-math.inf, *accumulate((out for _, out in passages), max)]
    for fault in faults:
        in_progress = sum(at <= fault.began < out for at, out in passages)
        through_at = all_through_at[bisect_right(passages, (fault.ended, math.inf))]
        yield Recovery(fault, in_progress, max(through_at - fault.ended, 0.0))
