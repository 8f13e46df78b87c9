"""A group's scripts, under any series of steps and faults, against a simple model.

The model is a list of entries, each with what has been promised about it. The members are the real
ones, on a real Redis, and `Replica` uses one as the core would. Only time is made up, so that a run
repeats exactly and waits for nothing: members and scripts read the test's clock, and a lease runs
out when the test makes its entries look idle.
"""

import asyncio
import secrets
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, partial

import redis
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from headrace import BrokerError, EarlierError
from headrace.backend import HandBack, _lease
from headrace.lowlevel import Log
from headrace.pubsub.redis import RedisPubSub, _group, _holdings, _member
from headrace.pubsub.redis._group import Group, lane_of
from headrace.pubsub.redis._scripts import lua

LEASE = 100_000  # seconds: more than a run lets pass
LONG_WAIT = 60
NOBODY = "headrace:waiting"
FOREIGNER = "another-program"
REDIS_TIME = "time[1] * 1000 + math.floor(time[2] / 1000)"

replicas = st.integers(0, 2)
limits = st.sampled_from([4, 1, 2, 8])
waits = st.sampled_from([0, 1, LONG_WAIT])
choices = st.integers(0, 5)
rarely = st.sampled_from([False, False, False, True])
keys = st.lists(st.sampled_from(["a", "a", "a", "b", "c", None]), min_size=1, max_size=6)


class Clock:
    now = 1000

    def __call__(self):
        return self.now


@dataclass
class Entry:
    """What the model knows of a published message.

    Attributes:
        crashes: How often a member has died with it in hand. Each must count as a delivery.
        lapses: The expired leases of members that had it, crashes included. Each may count.
    """

    id: bytes
    key: str | None
    acked: bool = False
    due: int = 0
    attempt: int = 1
    error: str | None = None
    crashes: int = 0
    lapses: set[tuple[str, int]] = field(default_factory=set)


class LostReplyError(BrokerError):
    pass


@cache
def by_the_tests_clock(name):
    assert REDIS_TIME in lua(name)
    return lua(name).replace(REDIS_TIME, "1000 * redis.call('GET', stream .. ':now')")


class FaultyGroup(Group):
    """Can lose the next reply."""

    loses_reply = False

    async def run(self, *arguments):
        reply = await super().run(*arguments)
        if self.loses_reply:
            self.loses_reply = False
            raise LostReplyError("the reply was lost")
        return reply


class Holding:
    """A fetched message, as the core holds it."""

    def __init__(self, message):
        self.fetched = message
        self.handled = False
        self.leaving = None
        message._delivery = self

    def withdraw(self, unless_started, cancel):
        if not (unless_started and self.handled):
            self.fetched._withdrawn = True
        return self.fetched.withdrawn


class Replica:
    """A member, and what it holds.

    Attributes:
        lapsed: Whether its lease has run out, so that what it holds may be another's by now.
        fetching: A fetch that has read from the stream, and waits to run its script.
    """

    def __init__(self, bus, topic, share):
        self.group = FaultyGroup(bus._server, topic, "g", LEASE)
        self.member = _member.GroupMember(self.group, bus._retention, bus._writer, Log())
        self.member.order_by(lambda message: message.key, lambda: share)
        self.name = self.group.consumer
        self.held = self.member._holdings
        self.lapsed = self.had_late_read = False
        self.fetching = None
        self._holdings = []
        self._ask, self.member._ask = self.member._ask, self._ask_when_told

    @property
    def holdings(self):
        self._holdings = [each for each in self._holdings if not each.fetched.withdrawn]
        return self._holdings

    @property
    def startable(self):
        """The first unhandled message of each key, unless it is being handed back."""
        firsts = {}
        for each in self.holdings:
            if not each.handled:
                firsts.setdefault(each.fetched.key or each, each)
        return [each for each in firsts.values() if not each.leaving]

    def behind(self, message):
        held = [each.fetched for each in self.holdings]
        later = held[held.index(message) + 1 :]
        return [each for each in later if message.key and each.key == message.key]

    async def begin_fetch(self, limit):
        self._has_read, self._may_ask = asyncio.Event(), asyncio.Event()
        self.fetching = asyncio.create_task(self.member._read(limit, wait=False))
        self.fetching.add_done_callback(lambda _, event=self._has_read: event.set())
        await self._has_read.wait()

    async def end_fetch(self):
        fetching, self.fetching = self.fetching, None
        self._may_ask.set()
        with suppress(LostReplyError):
            messages = await fetching
            self._holdings += map(Holding, messages)
            return messages
        return []

    async def drop_fetch(self):
        """As when the reply to its read is lost."""
        if (fetching := self.fetching) is not None:
            self.fetching = None
            fetching.cancel()
            await asyncio.gather(fetching, return_exceptions=True)

    async def read_another_page(self, limit):
        self._read += await self.member._read_stream(limit, 0)

    async def _ask_when_told(self, read, limit):
        self._read = read
        if read:
            self._has_read.set()
            await self._may_ask.wait()
        return await self._ask(read, limit)


class GroupMachine(RuleBasedStateMachine):
    def __init__(self, run, bus, client, clock):
        super().__init__()
        self.run, self.bus, self.client, self.clock = run, bus, client, clock
        self.topic = f"model-{secrets.token_hex(6)}"
        self.state = Group(bus._server, self.topic, "g", LEASE).state
        self.entries = {}
        self.replicas = []
        self.expiries = Counter()
        self.unordered = set()  # the keys, and the ids, that another program has touched
        self.set_clock(1000)

    @initialize(share=st.sampled_from([2, 1, 4]), shared=rarely, keys=keys)
    def start(self, share, shared, keys):
        self.share, self.is_shared = share, shared
        self.replicas = [self.join() for _ in range(3)]
        self.publish(keys)

    # What a healthy group does

    @rule(keys=keys)
    def publish(self, keys):
        for key in keys:
            # Both parts of the id gain a digit on the way, and so do not sort as text.
            milliseconds, sequence = divmod(len(self.entries), 4)
            fields = {"payload": ""} | ({"key": key} if key else {})
            entry_id = self.client.xadd(self.topic, fields, f"{8 + milliseconds}-{8 + sequence}")
            self.entries[entry_id] = Entry(entry_id, key)

    @rule(who=replicas, limit=limits, loses_reply=rarely)
    def fetch(self, who, limit, loses_reply=False):
        """Fetch until something comes, as a member takes turns between new and due entries."""
        replica = self.replicas[who]
        replica.group.loses_reply = loses_reply
        for _ in range(1 if loses_reply else 3):
            if replica.fetching is None:
                self.begin_fetch(replica, limit)
            if self.end_fetch(replica):
                break
        replica.group.loses_reply = False

    @rule(who=replicas, limit=limits, keys=keys)
    def read_and_ask_later(self, who, limit, keys):
        """Any steps may come between this member's XREADGROUP and its script."""
        replica = self.replicas[who]
        self.publish(keys)
        for _ in range(2):
            if replica.fetching is None:
                self.begin_fetch(replica, limit)
                if replica.fetching.done():
                    self.end_fetch(replica)

    @rule(who=replicas, picks=st.lists(choices, min_size=1, max_size=4), commits=st.booleans())
    def handle(self, who, picks, commits):
        self.find_work(who)
        for pick in picks:
            if holding := self.begin_call(self.replicas[who], pick):
                holding.handled = True
        if commits:
            self.commit(who)

    @rule(who=replicas, pick=choices, wait=waits, fails=st.booleans(), later=rarely)
    def hand_back(self, who, pick, wait, fails, later):
        self.find_work(who)
        if holding := self.begin_call(self.replicas[who], pick):
            message = holding.fetched
            error = EarlierError(f"error {message.attempt}") if fails else message.last_error
            due = self.clock.now + wait
            behind = partial(self.replicas[who].behind, message)
            attempt = message.attempt + fails
            holding.leaving = HandBack(message, message.key, due, attempt, error, behind)
            if not later:
                self.commit(who)

    @rule(who=replicas, pick=choices)
    def hand_back_all_but_the_first(self, who, pick):
        """As when a message must stay, since its outputs could not be stored."""
        self.find_work(who)
        replica = self.replicas[who]
        if (first := self.begin_call(replica, pick)) and (key := first.fetched.key):
            lane = [each for each in replica.holdings if each.fetched.key == key]
            if rest := lane[lane.index(first) + 1 :]:
                behind = partial(replica.behind, rest[0].fetched)
                rest[0].leaving = HandBack(rest[0].fetched, key, 0.0, 1, None, behind)
                self.commit(who)

    @rule(who=replicas, loses_reply=st.booleans())
    def commit(self, who, loses_reply=False):
        """Commit, and then hand back. What fails is sent again the next time."""
        replica = self.replicas[who]
        replica.group.loses_reply = loses_reply
        with suppress(LostReplyError):
            self.send_acks(replica)
            self.send_hand_backs(replica)
        replica.group.loses_reply = False

    @rule(who=replicas)
    def renew(self, who):
        replica = self.replicas[who]
        self.run(replica.held.lease._renew(replica.held.renew))
        replica.lapsed = replica.lapsed and replica.name in self.expired().values()

    @rule(seconds=st.sampled_from([1, 3, LONG_WAIT]))
    def let_time_pass(self, seconds):
        self.set_clock(self.clock.now + seconds)

    @rule(who=replicas)
    def leave(self, who):
        replica = self.replicas[who]
        self.run(replica.drop_fetch())
        self.commit(who)
        self.run(replica.held.leave())
        consumers = self.client.xinfo_consumers(self.topic, "g")
        assert replica.name.encode() not in [consumer["name"] for consumer in consumers]
        self.replicas[who] = self.join()

    # Faults

    @rule(who=replicas)
    def lose_the_reply_to_a_read(self, who):
        self.run(self.replicas[who].drop_fetch())

    @rule(who=replicas, count=limits, limit=limits, keys=keys, between=st.booleans())
    def a_read_arrives_late(self, who, count, limit, keys, between):
        """Nobody sees its reply. It may come between two pages of another read."""
        replica = self.replicas[who]
        if between:
            self.read_and_ask_later(who, limit, keys)
        self.publish(keys)
        self.client.xreadgroup("g", replica.name, {self.topic: ">"}, count=count)
        replica.had_late_read = True
        if between and replica.fetching is not None:
            self.publish(keys)
            self.run(replica.read_another_page(limit))
            self.end_fetch(replica)

    @rule(
        who=replicas, owes=st.sampled_from([None, "ack", "hand-back"]), limit=limits, then=choices
    )
    def freeze(self, who, owes, limit, then):
        """Its later steps are those of a process that wakes after its lease."""
        replica, rival = self.replicas[who], (who + 1) % len(self.replicas)
        self.find_work(who)
        if owes == "ack":
            self.handle(who, [0, 0], commits=False)
        elif owes == "hand-back":
            self.hand_back(who, 0, LONG_WAIT, fails=True, later=True)
        replica.lapsed, replica.held.lease._trusted_until = True, 0.0
        self.expire(replica.name)
        if then == 1:  # It fetches before anybody has noticed.
            self.publish(["a", "b"])
            self.fetch(who, limit)
        if then >= 1:
            self.let_time_pass(3)
            self.fetch(rival, limit)
        if then >= 3:
            self.commit(who)

    @rule(who=replicas, expires=st.booleans())
    def crash(self, who, expires):
        """Unless its lease expires now, it lasts until the end of the run."""
        replica, owners = self.replicas[who], self.owners()
        self.run(replica.drop_fetch())
        for each in () if replica.lapsed else replica.holdings:
            if owners.get(each.fetched.receipt) == replica.name:
                self.entries[each.fetched.receipt].crashes += 1
        if expires:
            self.expire(replica.name)
        self.replicas[who] = self.join()

    @precondition(lambda self: self.is_shared)
    @rule(pick=choices, reads=st.booleans(), acks=st.booleans())
    def another_program_takes_an_entry(self, pick, reads, acks):
        """It reads a new one or claims an idle one, and then acks it or dies."""
        idle = [i for i, owner in self.owners().items() if owner == NOBODY] + [*self.expired()]
        if reads or not idle:
            reply = self.client.xreadgroup("g", FOREIGNER, {self.topic: ">"}, count=1)
            taken = [entry_id for _, entries in reply for entry_id, _ in entries]
        else:
            taken = [idle[pick % len(idle)]]
            self.client.xclaim(self.topic, "g", FOREIGNER, 0, taken)
        for entry_id in taken:
            self.unordered.add(self.entries[entry_id].key or entry_id)
            if acks:
                self.entries[entry_id].acked = bool(self.client.xack(self.topic, "g", entry_id))
        self.expire(FOREIGNER)

    # What must hold

    @invariant()
    def check(self):
        owners, due = self.owners(), self.due()
        self.check_that_nothing_is_lost(owners)
        self.check_that_each_key_is_acked_in_order()
        self.check_that_a_key_can_start_at_one_member_only()
        self.check_that_a_free_key_is_due_with_its_first_entry(owners, due)
        self.check_that_members_know_what_is_due_or_would_be_woken(due)

    def check_that_nothing_is_lost(self, owners):
        [group] = self.client.xinfo_groups(self.topic)
        ids, last_read = list(self.entries), group["last-delivered-id"]
        unread = ids[ids.index(last_read) + 1 :] if last_read in ids else ids
        assert [*owners, *unread] == [entry.id for entry in self.unacked()]

    def check_that_each_key_is_acked_in_order(self):
        unfinished = set()
        for entry in filter(self.is_ordered, self.entries.values()):
            if entry.acked:
                assert entry.key not in unfinished
            else:
                unfinished.add(entry.key)

    def check_that_a_key_can_start_at_one_member_only(self):
        startable = [
            each.fetched.key
            for replica in self.replicas
            for each in replica.startable
            if not replica.lapsed and self.is_ordered(self.entries[each.fetched.receipt])
        ]
        assert len(startable) == len(set(startable))

    def check_that_a_free_key_is_due_with_its_first_entry(self, owners, due):
        for key in {entry.key for entry in self.unacked() if self.is_ordered(entry)}:
            entries = [entry for entry in self.unacked() if entry.key == key]
            if {owners[entry.id] for entry in entries if entry.id in owners} == {NOBODY}:
                assert due[lane_of(key)] <= max(entries[0].due, self.clock.now)

    def check_that_members_know_what_is_due_or_would_be_woken(self, due):
        if due:
            first = max(min(due.values()), self.clock.now)
            wakes = [entry_id for entry_id, _ in self.client.xrange(self.state["wake"])]
            for member in (replica.member for replica in self.replicas):
                assert member._due_at <= first or wakes not in ([], [member._woken_by])

    def check_given(self, replica, message, owners):
        entry = self.entries[message.receipt]
        if replica.lapsed and not entry.key:
            return  # It needs no script, so the read may be as old as the lease.
        assert not entry.acked
        assert owners[entry.id] == replica.name
        if (entry.key or entry.id) in self.unordered:
            return
        assert self.clock.now >= entry.due
        assert message.attempt == entry.attempt
        assert (message.last_error and str(message.last_error)) == entry.error
        assert entry.crashes <= message.deliveries - 1 <= len(entry.lapses)
        if entry.key:
            assert {owners[earlier] for earlier in self.unacked_before(entry)} <= {replica.name}

    def check_call(self, replica, message):
        entry = self.entries[message.receipt]
        if self.is_ordered(entry) and not replica.lapsed:
            handled = {each.fetched.receipt for each in replica.holdings if each.handled}
            assert self.owners().get(entry.id) == replica.name
            assert set(self.unacked_before(entry)) <= handled

    def teardown(self):
        try:
            if self.replicas:
                self.check_that_it_drains_and_leaves_no_state()
        finally:
            for replica in self.replicas:
                self.run(replica.drop_fetch())
            self.run(self.bus.delete_group(self.topic, "g"))
            self.client.delete(self.topic, f"{self.topic}:now")

    def check_that_it_drains_and_leaves_no_state(self):
        """No live member's lease has to run out for that, except on what a late read took."""
        for replica in self.replicas:
            replica.held.has_unheld |= replica.had_late_read
        for dead in set(self.owners().values()) - {NOBODY, *(r.name for r in self.replicas)}:
            self.expire(dead)
        state = self.state.values()
        for _ in range(len(self.entries) + 5):
            self.let_time_pass(LONG_WAIT)
            for who, replica in enumerate(self.replicas):
                self.renew(who)
                self.fetch(who, 8)
                self.handle(who, [0] * len(replica.holdings), commits=True)
            if not self.unacked() and not self.client.exists(*state):
                break
        assert self.unacked() == []
        assert [name for name in state if self.client.exists(name)] == []
        consumers = self.client.xinfo_consumers(self.topic, "g")
        assert NOBODY.encode() not in [consumer["name"] for consumer in consumers]

    # The parts of the steps

    def join(self):
        replica = Replica(self.bus, self.topic, self.share)
        self.run(replica.member._join(b"0-0"))
        return replica

    def begin_fetch(self, replica, limit):
        # A member with one expired entry may lose all, also those that it has fetched since.
        if lapsed := set(self.expired().values()):
            for entry_id, owner in self.owners().items():
                if owner in lapsed:
                    self.entries[entry_id].lapses.add((owner, self.expiries[owner]))
        self.run(replica.begin_fetch(limit))

    def end_fetch(self, replica):
        messages = self.run(replica.end_fetch())
        owners = self.owners() if messages else {}
        for message in messages:
            self.check_given(replica, message, owners)
        return messages

    def find_work(self, who):
        """Without it, most steps would find nothing to act on."""
        if not self.replicas[who].holdings:
            self.fetch(who, 4)

    def begin_call(self, replica, pick):
        replica.member.withdraw_expired()
        if not (startable := replica.startable):
            return None
        holding = startable[pick % len(startable)]
        self.check_call(replica, holding.fetched)
        return holding

    def send_acks(self, replica):
        """An ack counts if the entry is still the member's. With no key it may count anyway."""
        if not (handled := [each.fetched for each in replica.holdings if each.handled]):
            return
        before = self.owners()
        try:
            self.run(replica.member.commit(handled))
        finally:
            after = self.owners()
            for entry in (self.entries[message.receipt] for message in handled):
                if before.get(entry.id) == replica.name:
                    entry.acked = True
                elif not self.is_ordered(entry):
                    entry.acked = entry.id not in after
        for message in handled:
            message.withdraw()

    def send_hand_backs(self, replica):
        """A hand-back counts if the entry is still the member's. Otherwise it changes nothing."""
        if not (leaving := [each.leaving for each in replica.holdings if each.leaving]):
            return
        owners, before = self.owners(), self.stored()
        ours = [each for each in leaving if owners.get(each.message.receipt) == replica.name]
        for each in filter(lambda each: each.due, ours):
            entry = self.entries[each.message.receipt]
            entry.due, entry.attempt = each.due, each.attempt
            entry.error = each.last_error and str(each.last_error)
        self.run(replica.held.hand_back(leaving))
        assert all(each.message.withdrawn for each in leaving)
        if not ours:
            assert self.stored() == before

    def expire(self, consumer):
        if ids := [entry_id for entry_id, owner in self.owners().items() if owner == consumer]:
            self.client.xclaim(self.topic, "g", consumer, 0, ids, idle=2000 * LEASE, justid=True)
        self.expiries[consumer] += 1

    def set_clock(self, seconds):
        self.clock.now = seconds
        self.client.set(f"{self.topic}:now", seconds)

    def is_ordered(self, entry):
        return entry.key is not None and entry.key not in self.unordered

    def unacked(self):
        return [entry for entry in self.entries.values() if not entry.acked]

    def unacked_before(self, entry):
        ids = [other.id for other in self.entries.values() if other.key == entry.key]
        return [i for i in ids[: ids.index(entry.id)] if not self.entries[i].acked]

    def owners(self, idle=None):
        """The consumer of each pending entry, in order."""
        pending = self.client.xpending_range(self.topic, "g", "-", "+", 10_000, idle=idle)
        return {each["message_id"]: each["consumer"].decode() for each in pending}

    def expired(self):
        return self.owners(idle=1000 * LEASE)

    def due(self):
        lanes = self.client.zrange(self.state["due"], 0, -1, withscores=True)
        return {lane: milliseconds / 1000 for lane, milliseconds in lanes}

    def stored(self):
        return self.owners(), self.due(), self.client.hgetall(self.state["failures"])


def test_a_group_keeps_its_promises_through_any_steps(redis_url, monkeypatch, logs):
    clock = Clock()
    for module in (_member, _holdings, _lease):
        monkeypatch.setattr(module, "monotonic", clock)
    monkeypatch.setattr(_group, "lua", by_the_tests_clock)
    with asyncio.Runner() as runner, redis.from_url(redis_url) as client:
        bus = RedisPubSub(redis_url)
        try:
            run_state_machine_as_test(
                lambda: GroupMachine(runner.run, bus, client, clock),
                settings=settings(
                    max_examples=50, stateful_step_count=50, suppress_health_check=list(HealthCheck)
                ),
            )
        finally:
            runner.run(bus.aclose())
