"""Judges a run by its record alone. It imports nothing from headrace, and asks it nothing.

A record can have ten million lines. So it is read once, into arrays by message number.
"""

import math
from array import array
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate

from tests.chaos.load import has_effect, has_healthy_key
from tests.chaos.record import (
    STAGES,
    TOPICS,
    Applied,
    Began,
    Delayed,
    Dropped,
    Ended,
    Event,
    Fault,
    Mishap,
    Sent,
    Setup,
    Stored,
)

_NEVER = math.inf
_GRACEFUL = {"SIGTERM", "failing keys"}
_ROUNDING = 0.002  # Brokers keep times in whole milliseconds.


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
        early: The delayed messages that were stored or handled before they were due.
        applied_twice: The messages with more than one effect; None if the run had no inbox.
        out_of_order: Each breach of a promised order, in words.
    """

    setup: Setup
    sent: int
    delayed: int
    lost: list[int]
    early: list[int]
    dropped: dict[str, int]
    gone: int
    duplicated: dict[str, int]
    repeated: dict[str, int]
    effects: int
    applied_twice: list[int] | None
    out_of_order: list[str]
    recoveries: list[Recovery]
    mishaps: list[str]

    @property
    def is_graceful(self) -> bool:
        """Whether every fault was a restart in good order. Then no call may repeat."""
        kinds = {recovery.fault.kind for recovery in self.recoveries}
        return bool(kinds) and kinds <= _GRACEFUL

    @property
    def passed(self) -> bool:
        complete = self.sent == self.setup.messages
        breaches = self.lost or self.early or self.applied_twice or self.out_of_order
        repeats = self.is_graceful and any(self.repeated.values())
        return complete and not (breaches or repeats or self.mishaps)


def check(events: Iterable[Event]) -> Verdict:
    """The verdict on a record, which is in the order of `record.read`."""
    setup = next(events := iter(events))
    sent_at = _times(setup.messages)
    topics = {name: Topic(name, setup.messages) for name in TOPICS}
    stages = {name: Stage(name, *map(topics.get, ends)) for name, ends in STAGES.items()}
    kinds: defaultdict[type, list] = defaultdict(list)
    for event in events:
        if (kind := type(event)) is Began or kind is Ended:
            stages[event.stage].add(event)
        elif kind is Stored:
            topics[event.topic].add(event)
        elif kind is Sent:
            sent_at[event.number] = event.at
        else:
            kinds[kind].append(event)
    for entry in kinds[Dropped]:
        topics[entry.topic].drop(entry)

    first, *_, last = topics.values()
    first_stage, *_ = stages.values()
    sent = _numbers_with(sent_at)
    delayed = {event.number: event for event in kinds[Delayed]}
    effects = Counter(effect.number for effect in kinds[Applied])
    lost = first.missing(sent).union(*(stage.lost() for stage in stages.values()))
    if setup.has_inbox:
        # An effect shares its transaction with the last output, so a failover drops both or none.
        dropped = set().union(*(topic.dropped for topic in topics.values()))
        expected = (n for n in sent if n not in dropped or last.stored_at[n] != _NEVER)
        lost.update(n for n in expected if has_effect(n, setup.messages) and n not in effects)
    timed = (n for n in sent if has_healthy_key(n) and n not in delayed)
    return Verdict(
        setup=setup,
        sent=len(sent),
        delayed=len(delayed),
        lost=sorted(lost),
        early=[
            number
            for number, due in delayed.items()
            if first.stored_at[number] < due.earliest - _ROUNDING
            or first_stage.begun[number] < due.earliest - _ROUNDING
        ],
        dropped={name: len(topic.dropped) for name, topic in topics.items()},
        gone=sum(last.stored_at[n] == _NEVER and n not in lost for n in sent),
        duplicated={name: topic.repeats for name, topic in topics.items()},
        repeated={name: stage.repeats for name, stage in stages.items()},
        effects=len(effects),
        applied_twice=[n for n, count in effects.items() if count > 1] if setup.has_inbox else None,
        out_of_order=[
            *first.descents(delayed),
            *(overlap for stage in stages.values() for overlap in stage.overlaps),
            *(overtaking for stage in stages.values() for overtaking in stage.overtakings()),
        ],
        recoveries=list(_recoveries(kinds[Fault], timed, sent_at, last.stored_at)),
        mishaps=[mishap.text for mishap in kinds[Mishap]],
    )


class Topic:
    """The order of a topic is that of its first copies: a repeat is counted, but has no place.

    Attributes:
        stored_at: The time of each message's first copy.
        dropped: The messages whose first copy the broker dropped. They have no place either.
    """

    def __init__(self, name: str, messages: int) -> None:
        self.name = name
        self.repeats = 0
        self.stored_at = _times(messages)
        self.dropped: set[int] = set()
        self.keys: defaultdict[str, array] = defaultdict(lambda: array("l"))

    def add(self, entry: Stored) -> None:
        if self.stored_at[entry.number] == _NEVER:
            self.stored_at[entry.number] = entry.at
            self.keys[entry.key].append(entry.number)
        else:
            self.repeats += 1

    def drop(self, entry: Dropped) -> None:
        """Call it after the last `add`."""
        if entry.at < self.stored_at[entry.number]:
            self.dropped.add(entry.number)

    def lane(self, key: str) -> list[int]:
        return [number for number in self.keys[key] if number not in self.dropped]

    def missing(self, numbers: Iterable[int]) -> set[int]:
        return {number for number in numbers if self.stored_at[number] == _NEVER} - self.dropped

    def descents(self, delayed: Mapping[int, Delayed]) -> Iterator[str]:
        """A key's messages go by the time of their publishing, or if delayed, by due time."""
        for key in self.keys:
            highest, last_due = -1, (-math.inf, -1)
            for number in self.lane(key):
                if due := delayed.get(number):
                    at, other = last_due
                    if due.latest is not None and due.latest < at - _ROUNDING:
                        yield f"{self.name} holds {other} before {number} of {key} (delayed)"
                    last_due = max(last_due, (due.earliest, number))
                elif number < highest:
                    yield f"{self.name} holds {highest} before {number} of {key}"
                else:
                    highest = number


class Stage:
    """One stage's calls and outputs, against the order of the topic that it reads.

    Attributes:
        begun: When each message's first call began.
        done: When each message's first successful call ended.
        overlaps: Each time that one process ran two calls for one key at once.
    """

    def __init__(self, name: str, source: Topic, target: Topic) -> None:
        self.name = name
        self.begun = _times(len(source.stored_at))
        self.done = _times(len(source.stored_at))
        self.repeats = 0
        self.overlaps: list[str] = []
        self._source = source
        self._target = target
        self._running: dict[tuple[str, str], int] = {}

    def add(self, call: Began | Ended) -> None:
        """Each process's calls must come in their order."""
        number, other = call.number, self._running.pop((call.process, call.key), None)
        if isinstance(call, Began):
            self.begun[number] = min(self.begun[number], call.at)
            self._running[call.process, call.key] = number
            if other is not None:
                self.overlaps.append(
                    f"{call.process} ran {other} and {number} of {call.key} at once"
                )
        elif call.succeeded:
            self.repeats += self.done[number] != _NEVER
            self.done[number] = min(self.done[number], call.at)

    def lost(self) -> set[int]:
        """What the source holds, and either had no successful call or is not in the target."""
        inputs = _numbers_with(self._source.stored_at)
        return {n for n in inputs if self.done[n] == _NEVER} | self._target.missing(inputs)

    def overtakings(self) -> Iterator[str]:
        """Each time that a message was overtaken by a later one of its key."""
        for key in self._source.keys:
            places = {number: place for place, number in enumerate(self._target.lane(key))}
            first_call = first_output = (math.inf, -1)  # of all the later messages
            for number in reversed(self._source.lane(key)):
                began, later = first_call
                if began < self.done[number] < _NEVER:  # One never done counts as lost.
                    yield f"{self.name} began {later} of {key} before it had handled {number}"
                place, later = first_output
                if place < places.get(number, -math.inf):
                    yield f"{self._target.name} holds {later} before {number} of {key}"
                first_call = min(first_call, (self.begun[number], number))
                first_output = min(first_output, (places.get(number, math.inf), number))


def _recoveries(
    faults: list[Fault], numbers: Iterable[int], sent_at: Sequence[float], out_at: Sequence[float]
) -> Iterator[Recovery]:
    through = sorted((n for n in numbers if out_at[n] != _NEVER), key=sent_at.__getitem__)
    ins, outs = (array("d", map(times.__getitem__, through)) for times in (sent_at, out_at))
    all_through_at = array("d", accumulate(outs, max, initial=-math.inf))
    for fault in faults:
        start = max(bisect_right(all_through_at, fault.began) - 1, 0)
        in_progress = sum(at > fault.began for at in outs[start : bisect_right(ins, fault.began)])
        through_at = all_through_at[bisect_right(ins, fault.ended)]
        yield Recovery(fault, in_progress, max(through_at - fault.ended, 0.0))


def _times(messages: int) -> array:
    return array("d", [_NEVER]) * messages


def _numbers_with(times: Sequence[float]) -> array:
    return array("l", (number for number, at in enumerate(times) if at != _NEVER))
