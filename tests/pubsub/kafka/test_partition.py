"""What a partition gives out and commits, against a plain set of finished offsets."""

import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from headrace import EarlierError, Message
from headrace.pubsub.kafka._notes import Wait, read
from headrace.pubsub.kafka._partition import MAX_LANES, Limits, Partition
from headrace.pubsub.kafka._wire import Page, Position

logs = st.dictionaries(st.integers(0, 80), st.sampled_from(["a", "a", "b", "c", None]), min_size=8)
kinds = "read read take take take finish finish hand_back catch_up wait shrink restart".split()  # noqa: SIM905
steps = st.lists(st.tuples(st.sampled_from(kinds), st.integers(1, 9)), min_size=20, max_size=120)


class Reader:
    """Drives a partition over a log of keys by offset, and checks all that it gives out."""

    def __init__(self, log, *, share=math.inf, lane_bytes=0, ordered=True, offset=0, note=""):
        self.log, self.end = dict(sorted(log.items())), max(log) + 1
        self.key_of = lambda message: message.key if ordered else None
        self.limits = Limits(self.key_of, share, lane_bytes)
        self.partition = Partition(0, self.limits, offset, note)
        self.held, self.finished, self.waits, self.now = {}, set(), {}, 1_800_000_000

    def pages(self, offset, count):
        offsets = [at for at in self.log if at >= offset][:count]
        messages = [Message.received(b"", key=self.log[o], receipt=Position(0, o)) for o in offsets]
        return [Page(messages, offsets[-1] + 1 if offsets else self.end, len(messages))]

    def read(self, count):
        self.partition.receive(self.pages(self.partition.wanted, count))

    def catch_up(self, count):
        if offsets := self.partition.lagging(self.now):
            offset = offsets[count % len(offsets)]
            self.partition.catch_up(offset, self.pages(offset, count), self.now)

    def take(self, count):
        for message in (taken := self.partition.take(count, self.now)):
            offset, key = message.receipt.offset, self.key_of(message)
            assert offset not in self.held.keys() | self.finished
            if key is not None:
                earlier = {at for at, other in self.log.items() if at < offset and other == key}
                assert earlier <= self.held.keys() | self.finished
                assert len(earlier - self.finished) < self.limits.share
            attempt, due, error = self.waits.get(offset, (1, 0, None))
            assert (message.attempt, str(message.last_error)) == (attempt, str(error))
            assert self.now >= due
            self.held[offset] = message
        assert len(taken) <= count
        return taken

    def startable(self, choice):
        heads = {}
        for offset, message in sorted(self.held.items()):
            heads.setdefault(self.key_of(message) or offset, message)
        return [*heads.values()][choice % len(heads)] if heads else None

    def finish(self, choice):
        if message := self.startable(choice):
            self.complete([message])

    def complete(self, messages):
        self.partition.finish(messages)
        for message in messages:
            self.finished.add(self.held.pop(message.receipt.offset).receipt.offset)

    def hand_back(self, choice):
        if message := self.startable(choice):
            wait = Wait(message.attempt + 1, self.now + choice, EarlierError(f"no+ {choice}"))
            self.waits[message.receipt.offset] = wait
            for each in self.partition.hand_back(message, self.key_of(message), wait, self.now):
                del self.held[each.receipt.offset]

    def wait(self, seconds):
        self.now += seconds

    def shrink(self, _):
        self.partition.shrink()

    def restart(self, _=None):
        self.partition, self.held = Partition(0, self.limits, *self.partition.mark()), {}

    def drain(self):
        for _ in range(3 * len(self.log)):
            for step in (self.wait, self.read, self.catch_up, self.take, self.finish):
                step(5)


@settings(max_examples=300)
@given(
    logs, steps, st.sampled_from([1, 2, math.inf]), st.sampled_from([0, 1000, 10**6]), st.booleans()
)
def test_each_record_is_finished_once_and_in_order_through_waits_and_restarts(
    log, steps, share, lane_bytes, ordered
):
    reader = Reader(
        log, share=share if ordered else math.inf, lane_bytes=lane_bytes, ordered=ordered
    )
    for step, number in steps:
        getattr(reader, step)(number)
        assert reader.partition.mark()[0] <= min(log.keys() - reader.finished, default=reader.end)
    reader.drain()
    assert reader.finished == log.keys()
    assert reader.partition.mark() == (reader.end, "")


def given_out(log, offset, note):
    reader = Reader(log, offset=offset, note=note)
    reader.read(len(log))
    return [message.receipt.offset for message in reader.partition.take(len(log), reader.now)]


def test_a_note_of_the_first_release_is_read():
    assert given_out(dict.fromkeys(range(17)), 5, "headrace/1 5 1+4 2+3") == [5, 10, 11, 15, 16]


def test_a_note_of_the_second_version_is_read():
    note = "headrace/2 0 1800000000 @0,QzkRxusN,2,3,60,0! 0+4 =Reject%3A%20no"
    reader = Reader(dict(enumerate("ababb")), note=note)
    reader.finished, reader.waits = {1, 3}, {0: Wait(3, reader.now + 60, "Reject: no")}
    reader.drain()
    assert reader.finished == {0, 1, 2, 3, 4}


@given(st.text() | st.sampled_from(["headrace/1 4 1+2", "headrace/2 3 1+2", "headrace/3 3 1+2"]))
def test_a_note_that_is_foreign_newer_or_for_another_offset_skips_nothing(note):
    assert given_out(dict.fromkeys(range(10)), 3, note) == list(range(3, 10))


def test_a_message_from_an_earlier_delivery_finishes_nothing():
    reader = Reader({0: None})
    reader.read(1)
    reader.take(1)
    reader.partition.finish(reader.pages(0, 1)[0].messages)
    assert reader.partition.mark() == (0, "")


def test_a_note_that_would_be_too_long_forgets_only_finished_work():
    reader = Reader(log := dict.fromkeys(range(5000)))
    reader.read(5000)
    reader.partition.finish(reader.partition.take(5000, reader.now)[1::2])
    offset, note = reader.partition.mark()
    assert len(note) <= 4096
    assert set(range(0, 5000, 2)) <= set(again := given_out(log, offset, note))
    assert 1 not in again


@pytest.mark.parametrize("keyed", [True, False])
def test_a_note_holds_a_hundred_waiting_keys_and_no_more_are_taken(keyed):
    log = {10**12 + n * 10**6: f"key-{n}" if keyed else None for n in range(MAX_LANES + 1)}
    reader = Reader(log, offset=min(log))
    reader.read(len(log))
    *messages, last = reader.take(len(log))
    for n, message in enumerate([*messages, last]):
        wait = Wait(
            1000, reader.now + 999_999 - n * 9999, EarlierError(f"{n}" * 500, hopeless=True)
        )
        assert bool(reader.partition.hand_back(message, message.key, wait, 0)) == (n < MAX_LANES)
    reader.complete([last])
    reader.restart()
    reader.wait(10**6)
    reader.partition.catch_up(min(log), reader.pages(min(log), len(log)), reader.now)
    again = reader.partition.take(1000, reader.now)
    assert {(m.attempt, m.last_error.hopeless) for m in again} == {(1000, True)}
    assert [m.receipt for m in again] == [m.receipt for m in messages]


def test_records_between_an_earlier_readers_runs_count_as_waiting():
    reader = Reader(dict(enumerate("aaabab")), share=1, note="headrace/1 0 3+1 1+1")
    reader.read(6)
    reader.take(6)
    assert [each.records for each in read(*reader.partition.mark()).behind] == [4]
