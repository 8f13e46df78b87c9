"""What a partition gives out and commits, against a plain set of finished offsets."""

import math
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from headrace import EarlierError, Message
from headrace.pubsub.kafka._notes import Behind, Note, Origin, Wait, read, write
from headrace.pubsub.kafka._partition import Limits, Partition
from headrace.pubsub.kafka._wire import Page, Position

logs = st.dictionaries(st.integers(0, 80), st.sampled_from(["a", "a", "b", "c", None]), min_size=8)
kinds = "read read take take take finish finish hand_back catch_up wait shrink restart".split()  # noqa: SIM905
steps = st.lists(st.tuples(st.sampled_from(kinds), st.integers(1, 9)), min_size=20, max_size=120)


class Reader:
    """Drives a partition over a log of keys by offset, and checks all that it gives out."""

    def __init__(
        self, log, *, share=math.inf, lane_bytes=0, ordered=True, room=4000, offset=0, note=""
    ):
        self.log, self.end = dict(sorted(log.items())), max(log) + 1
        self.key_of = lambda message: message.key if ordered else None
        self.limits = Limits(self.key_of, share, lane_bytes, room)
        self.partition = Partition(0, self.limits, read(offset, note))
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
        self.partition, self.held = Partition(0, self.limits, read(*self.partition.mark())), {}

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
    assert read(*reader.partition.mark()) == Note(reader.end, end=reader.end, gaps=[], behind=[])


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


@given(
    st.text().filter(lambda text: not text.startswith("headrace/"))
    | st.sampled_from(["headrace/1 4 1+2", "headrace/2 3 1+2", "headrace/3 3 1+2", "headrace/4 3"])
)
def test_a_note_that_is_foreign_newer_or_for_another_offset_skips_nothing(note):
    assert given_out(dict.fromkeys(range(10)), 3, note) == list(range(3, 10))


def test_a_message_from_an_earlier_delivery_finishes_nothing():
    reader = Reader({0: None})
    reader.read(1)
    reader.take(1)
    reader.partition.finish(reader.pages(0, 1)[0].messages)
    assert reader.partition.mark()[0] == 0


@pytest.mark.parametrize("room", [250, 1000, 4000])
@pytest.mark.parametrize(("step", "keys"), [(1, 0), (1, 150), (1000, 150), (10**6, 3000)])
def test_whatever_is_given_out_and_finished_fits_in_the_note(room, step, keys):
    log = {n * step: f"key-{n % keys}" if keys else None for n in range(6000)}
    reader, chance = Reader(log, share=8, lane_bytes=10**6, room=room), random.Random(0)
    for _ in range(6):
        reader.read(2000)
        heads = {}
        for message in reader.partition.take(2000, reader.now):
            heads.setdefault(message.key or message.receipt, message)
            assert message.receipt.offset not in reader.finished
        done = [message for message in heads.values() if chance.random() < 0.5]
        reader.partition.finish(done)
        reader.finished |= {message.receipt.offset for message in done}
        for message in heads.values():
            wait = Wait(999, reader.now, EarlierError(f"{message.receipt}" * 9))
            reader.partition.hand_back(message, message.key, wait, reader.now)
        assert len(reader.partition.mark()[1]) <= room
        reader.restart()
    assert reader.finished


@given(st.sets(st.integers(0, 10**15), min_size=2, max_size=200), st.integers(0, 1500))
def test_a_note_that_is_too_long_for_its_room_forgets_only_finished_work(offsets, room):
    *unfinished, end = sorted(offsets)
    behind = [Behind(offset, "", 1, Wait(2, 5, None)) for offset in unfinished[1::2]]
    note = Note(unfinished[0], Origin(7, 0, end, 9), end, unfinished[::2], behind)
    assert read(note.offset, write(note, 10**6)) == note
    short = read(note.offset, text := write(note, room))
    assert len(text) <= room
    named = {*short.gaps, *(each.offset for each in short.behind)}
    assert {offset for offset in unfinished if offset < short.end} <= named


@pytest.mark.parametrize("keyed", [True, False])
def test_a_note_holds_a_hundred_waiting_keys_and_no_more_are_taken(keyed):
    log = {10**12 + n * 10**6: f"key-{n}" if keyed else None for n in range(101)}
    reader = Reader(log, offset=min(log))
    reader.read(len(log))
    *messages, last = reader.take(len(log))
    for n, message in enumerate([*messages, last]):
        wait = Wait(
            1000, reader.now + 999_999 - n * 9999, EarlierError(f"{n}" * 500, hopeless=True)
        )
        assert bool(reader.partition.hand_back(message, message.key, wait, 0)) == (n < 100)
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


def test_a_batch_may_be_larger_than_a_note_can_list():
    reader = Reader(dict.fromkeys(range(0, 40_000, 2)))
    reader.read(20_000)
    for _ in range(2):
        batch = reader.partition.take(10_000, reader.now)
        assert len(batch) == 10_000
        reader.partition.finish(batch)
        reader.partition.mark()


def test_on_a_broker_that_takes_no_notes_the_repeats_are_bounded():
    reader = Reader(dict.fromkeys(range(20_000)), room=0)
    reader.read(20_000)
    stuck = reader.partition.take(1, reader.now)
    while taken := reader.partition.take(1000, reader.now):
        reader.partition.finish(taken)
        assert reader.partition.mark() == (0, "")
    assert 9_900 < reader.partition.position <= 10_000
    reader.partition.finish(stuck)
    assert reader.partition.mark() == (reader.partition.position, "")
    assert reader.partition.take(1, reader.now)
