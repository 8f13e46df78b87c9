"""Judges a run by its record alone. It imports nothing from headrace, and asks it nothing."""

import math
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import accumulate
from operator import attrgetter

from tests.chaos.load import has_healthy_key
from tests.chaos.record import (
    STAGES,
    TOPICS,
    Applied,
    Began,
    Dropped,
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
        seconds: From its end until all that healthy keys had confirmed by then is through.
    """

    fault: Fault
    in_progress: int
    seconds: float


@dataclass(frozen=True)
class Verdict:
    """What the record shows.

    Attributes:
        lost: The confirmed messages that are missing from a topic, or that a stage never handled.
        dropped: For each topic, the messages whose first copy the broker dropped in a failover.
        gone: The messages that never got through because of that. They do not count as lost.
        duplicated: For each topic, the copies beyond the first.
        repeated: For each stage, the successful calls beyond a message's first.
        applied_twice: The messages with more than one effect; None if the run had no inbox.
        out_of_order: Each breach of a promised order, in words.
    """

    setup: Setup
    sent: int
    lost: list[int]
    dropped: dict[str, int]
    gone: int
    duplicated: dict[str, int]
    repeated: dict[str, int]
    applied_twice: list[int] | None
    out_of_order: list[str]
    recoveries: list[Recovery]
    mishaps: list[str]

    @property
    def passed(self) -> bool:
        complete = self.sent == self.setup.messages
        return complete and not (
            self.lost or self.applied_twice or self.out_of_order or self.mishaps
        )


def check(events: Iterable[Event]) -> Verdict:
    """The verdict on a record."""
    kinds: defaultdict[type, list] = defaultdict(list)
    for event in events:
        kinds[Began if isinstance(event, Ended) else type(event)].append(event)
    [setup], faults = kinds[Setup], kinds[Fault]
    sent = {event.number: event.at for event in kinds[Sent]}
    topics = {name: Topic(name, kinds[Stored], kinds[Dropped]) for name in TOPICS}
    stages = [
        Stage(name, topics[source], topics[target], kinds[Began])
        for name, (source, target) in STAGES.items()
    ]
    first, last = topics[TOPICS[0]], topics[TOPICS[-1]]
    lost = first.missing(sent).union(*(stage.lost() for stage in stages))
    if effects := Counter(effect.number for effect in kinds[Applied]):
        lost |= sent.keys() - effects.keys()
    gone = sent.keys() - last.first.keys() - lost
    return Verdict(
        setup=setup,
        sent=len(sent),
        lost=sorted(lost),
        dropped={name: len(topic.dropped) for name, topic in topics.items()},
        gone=len(gone),
        duplicated={name: topic.copies - len(topic.first) for name, topic in topics.items()},
        repeated={stage.name: stage.successes - len(stage.done) for stage in stages},
        applied_twice=[n for n, count in effects.items() if count > 1] if effects else None,
        out_of_order=[
            *first.descents(),
            *(overlap for stage in stages for overlap in stage.overlaps()),
            *(overtaking for stage in stages for overtaking in stage.overtakings()),
        ],
        recoveries=list(_recoveries(faults, sent, last)),
        mishaps=[mishap.text for mishap in kinds[Mishap]],
    )


class Topic:
    """The order of a topic is that of its first copies: a repeat is counted, but has no place.

    Attributes:
        dropped: The messages whose first copy the broker dropped. They have no place either.
    """

    def __init__(self, name: str, stored: Iterable[Stored], dropped: Iterable[Dropped]) -> None:
        self.name = name
        self.copies = 0
        self.first: dict[int, Stored] = {}
        for entry in stored:
            if entry.topic == name:
                self.copies += 1
                self.first.setdefault(entry.number, entry)
        self.dropped = {
            d.number for d in dropped if d.topic == name and d.at < self.stored_at(d.number)
        }
        self.lanes: defaultdict[str, list[int]] = defaultdict(list)
        for number, entry in self.first.items():
            if number not in self.dropped:
                self.lanes[entry.key].append(number)

    def missing(self, numbers: Iterable[int]) -> set[int]:
        return set(numbers) - self.first.keys() - self.dropped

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
        self, name: str, source: Topic, target: Topic, calls: Iterable[Began | Ended]
    ) -> None:
        self.name = name
        self.done: dict[int, float] = {}
        self.successes = 0
        self._source = source
        self._target = target
        self._calls = sorted((call for call in calls if call.stage == name), key=attrgetter("at"))
        self._begun: dict[int, float] = {}
        for call in self._calls:
            if isinstance(call, Began):
                self._begun.setdefault(call.number, call.at)
            elif call.succeeded:
                self.done.setdefault(call.number, call.at)
                self.successes += 1

    def lost(self) -> set[int]:
        """What the source holds, and either had no successful call or is not in the target."""
        inputs = self._source.first.keys()
        return (inputs - self.done.keys()) | self._target.missing(inputs)

    def overlaps(self) -> Iterator[str]:
        """Two calls for one key at once, in one process."""
        running: dict[tuple[str, str], int] = {}
        for call in self._calls:
            other = running.pop((call.process, call.key), None)
            if isinstance(call, Began):
                running[call.process, call.key] = call.number
                if other is not None:
                    yield f"{call.process} ran {other} and {call.number} of {call.key} at once"

    def overtakings(self) -> Iterator[str]:
        """Each time that a message was overtaken by a later one of its key."""
        for key, lane in self._source.lanes.items():
            places = {number: place for place, number in enumerate(self._target.lanes[key])}
            first_call = first_output = (math.inf, -1)  # of all the later messages
            for number in reversed(lane):
                began, later = first_call
                if began < self.done.get(number, -math.inf):  # One never done counts as lost.
                    yield f"{self.name} began {later} of {key} before it had handled {number}"
                place, later = first_output
                if place < places.get(number, -math.inf):
                    yield f"{self._target.name} holds {later} before {number} of {key}"
                first_call = min(first_call, (self._begun.get(number, math.inf), number))
                first_output = min(first_output, (places.get(number, math.inf), number))


def _recoveries(faults: list[Fault], sent: dict[int, float], last: Topic) -> Iterator[Recovery]:
    numbers = filter(has_healthy_key, sent.keys() & last.first.keys())
    passages = sorted((sent[number], last.stored_at(number)) for number in numbers)
    all_through_at = [-math.inf, *accumulate((out for _, out in passages), max)]
    for fault in faults:
        in_progress = sum(at <= fault.began < out for at, out in passages)
        through_at = all_through_at[bisect_right(passages, (fault.ended, math.inf))]
        yield Recovery(fault, in_progress, max(through_at - fault.ended, 0.0))
