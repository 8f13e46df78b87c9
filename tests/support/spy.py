"""A memory backend that records what is asked of it, and fails on request."""

import inspect
from contextlib import asynccontextmanager

from headrace.pubsub.memory import MemoryPubSub


class SpyPubSub(MemoryPubSub):
    """`events` lists the calls that succeeded. `before[name]`, if set, runs ahead of each."""

    def __init__(self, **options):
        super().__init__(**options)
        self.events = []
        self.before = {}
        self.fetched = []
        self.limits = []

    @property
    def names(self):
        return [event[0] for event in self.events]

    async def hook(self, name, *args):
        if name in self.before and inspect.isawaitable(result := self.before[name](*args)):
            await result

    async def publish(self, topic, *messages):
        await self.hook("publish", topic, messages)
        await super().publish(topic, *messages)
        self.events.append(("publish", topic, [message.payload for message in messages]))

    @asynccontextmanager
    async def subscribe(self, topic, **options):
        await self.hook("subscribe", topic)
        async with super().subscribe(topic, **options) as subscription:
            self.events.append(("subscribe", topic))
            try:
                yield _SpySubscription(self, topic, subscription)
            finally:
                self.events.append(("unsubscribe", topic))

    async def aclose(self):
        await super().aclose()
        self.events.append(("close",))


class _SpySubscription:
    def __init__(self, spy, topic, inner):
        self._spy, self._topic, self._inner = spy, topic, inner

    async def fetch(self, limit):
        self._spy.events.append(("fetch", self._topic))
        self._spy.limits.append(limit)
        await self._spy.hook("fetch")
        messages = await self._inner.fetch(limit)
        self._spy.fetched += messages
        return messages

    async def commit(self, messages):
        await self._spy.hook("commit", messages)
        await self._inner.commit(messages)
        self._spy.events.append(("commit", self._topic, [message.payload for message in messages]))
