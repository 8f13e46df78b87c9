"""The record of a run: a directory of JSON lines, one file for each process.

Times are epoch seconds, so that they compare with the brokers' own.
"""

import os
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path

import msgspec

TOPICS = ("orders", "invoices", "receipts")
STAGES = {"invoice": TOPICS[:2], "receipt": TOPICS[1:]}
"""For each stage, the topic that it reads and the one that it writes."""
JOBS = "jobs"
"""The queue, and the only stage, of a run of jobs."""
COPIER = "copy"
"""The group that copies delayed messages to a backend that cannot delay."""


class Event(msgspec.Struct, tag=True, array_like=True, frozen=True, gc=False):
    """One line of the record."""


class Setup(Event):
    """The first line. With an inbox, the last stage has effects."""

    backend: str
    seed: int
    messages: int
    has_inbox: bool = False
    handler: str = "async"


class Sent(Event):
    """The broker has confirmed a message of the first topic."""

    at: float
    number: int


class Delayed(Event):
    """A message that was sent with a delay, and the bounds of its due time, so far as known.

    A later line for the same message replaces this one.
    """

    number: int
    earliest: float
    latest: float | None


class Began(Event):
    at: float
    process: str
    stage: str
    key: str
    number: int


class Ended(Event):
    at: float
    process: str
    stage: str
    key: str
    number: int
    succeeded: bool


class Stored(Event):
    """An entry that a plain client found afterwards. Each key's are in the broker's order."""

    at: float
    topic: str
    key: str
    number: int


class Dropped(Event):
    """An entry that a primary held when it was killed, and its replica did not."""

    at: float
    topic: str
    number: int


class Applied(Event):
    """A row that the last stage wrote beside its `mark_handled`, as a plain client found it."""

    number: int


class Finished(Event):
    """A job that is done: when, by the server's clock, and whose call gave the stored result."""

    at: float
    process: str
    number: int


class Announced(Event):
    """An ending of a job, as published. A repeat of the same ending has the same text."""

    number: int
    ending: str


class Killed(Event):
    at: float
    process: str


class Fault(Event):
    """`stage` is the victim's, or None if the fault struck the broker or the network."""

    kind: str
    stage: str | None
    began: float
    ended: float


class Mishap(Event):
    """Something that no fault should cause, such as a worker that ends by itself."""

    text: str


_decoder = msgspec.json.Decoder(
    (Setup | Sent | Delayed | Began | Ended | Stored | Dropped | Applied | Fault | Mishap)
    | (Finished | Announced | Killed)
)
_encoder = msgspec.json.Encoder()


class Journal:
    """One process's file. It has no buffer, so `kill -9` takes back nothing that was written."""

    def __init__(self, directory: Path, process: str) -> None:
        self.path = directory / f"{process}.jsonl"
        self._file = os.open(self.path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o644)

    def write(self, *events: Event) -> None:
        os.write(self._file, _encoder.encode_lines(events))

    def write_all(self, events: Iterable[Event]) -> None:
        """As `write`, for more events than should be in memory at once."""
        rest = iter(events)
        while some := list(islice(rest, 10_000)):
            self.write(*some)

    def close(self) -> None:
        os.close(self._file)


def read(directory: Path) -> Iterator[Event]:
    """Every event: the run's own first, and each process's in the order of their writing."""
    for path in sorted(directory.glob("*.jsonl"), key=lambda path: (path.stem != "run", path)):
        with path.open("rb") as file:
            while block := file.read(2**20) + file.readline():
                whole_lines, _, _cut_short_by_a_kill = block.rpartition(b"\n")
                yield from _decoder.decode_lines(whole_lines)


def setup_of(directory: Path) -> Setup:
    return next(read(directory))


def payload(topic: str, number: int | str) -> bytes:
    """What a message holds. It names its topic, so that the proxy can pick out a publish."""
    return f"{topic} #{number}".encode()


def number_in(payload: bytes) -> int:
    return int(payload.partition(b"#")[2])
