"""A whole backend. It passes the conformance suite: see tests/examples/test_tiny_backend.py."""

from collections import defaultdict
from contextlib import asynccontextmanager

import anyio

from headrace import Message


class TinyPubSub:
    """Each topic is a list. Each group has a list of the positions that no member holds."""

    def __init__(self):
        self.logs = defaultdict(list)
        self.groups = defaultdict(dict)
        self.closed = False
        self.changed = anyio.Event()

    async def publish(self, topic, *messages):
        log = self.logs[topic]
        for unread in self.groups[topic].values():
            unread.extend(range(len(log), len(log) + len(messages)))
        log.extend(message.copy() for message in messages)
        self.wake_readers()

    @asynccontextmanager
    async def subscribe(self, topic, *, group=None, start=None):
        log, name = self.logs[topic], group or object()
        from_earliest = start == "earliest" or (start is None and group is not None)
        history = list(range(len(log))) if from_earliest else []
        subscription = TinySubscription(self, log, self.groups[topic].setdefault(name, history))
        try:
            yield subscription
        finally:
            subscription.unread[:] = sorted([*subscription.held, *subscription.unread])
            if group is None:
                del self.groups[topic][name]
            self.wake_readers()

    async def aclose(self):
        self.closed = True
        self.wake_readers()

    def wake_readers(self):
        self.changed.set()
        self.changed = anyio.Event()


class TinySubscription:
    def __init__(self, bus, log, unread):
        self.bus, self.log, self.unread = bus, log, unread
        self.held = set()

    async def fetch(self, limit):
        while not self.unread and not self.bus.closed:
            await self.bus.changed.wait()
        if self.bus.closed:
            raise anyio.EndOfStream
        # Nothing is awaited from here on, so a cancelled fetch takes nothing.
        positions, self.unread[:limit] = self.unread[:limit], []
        self.held.update(positions)
        return [self.read(position) for position in positions]

    async def commit(self, messages):
        self.held.difference_update(message.receipt for message in messages)

    def read(self, position):
        copy = self.log[position].copy()
        fields = {"uuid": copy.uuid, "metadata": copy.metadata, "key": copy.key or None}
        return Message.received(copy.payload, receipt=position, **fields)
