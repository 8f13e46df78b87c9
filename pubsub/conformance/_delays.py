"""Conformance: delayed messages and timers."""

import time
from datetime import UTC, datetime, timedelta
from typing import Any

import pytest

from headrace import Message
from headrace.backend import (
    DelaysMessages,
    ListsDelayed,
)
from headrace.pubsub.conformance._suite import (
    NewTopic,
    Suite,
    require,
)


class DelayTests(Suite):
    async def test_delayed_messages_join_when_due_unless_replaced_or_cancelled(
        self, pubsub: Any, topic: str
    ) -> None:
        if not isinstance(pubsub, DelaysMessages):
            pytest.skip("the backend cannot delay messages")
        backend: Any = pubsub
        tomorrow = datetime.now(UTC) + timedelta(days=1)
        async with backend.subscribe(topic, group="g") as subscription:
            await backend.publish(
                topic,
                Message("replaced", uuid="moved", key="k", deliver_at=tomorrow),
                Message("cancelled", uuid="cancelled", key="k", delay=3600),
                Message("kept", key="k", deliver_at=tomorrow),
                Message("plain", key="k"),
            )
            await subscription.commit(plain := await self._fetch(subscription, 1))
            assert (plain[0].payload, await pubsub.count_delayed(topic)) == (b"plain", 3)
            assert await pubsub.cancel_delayed(topic, "cancelled")
            assert not await pubsub.cancel_delayed(topic, "cancelled")
            began = time.monotonic()
            sooner = Message("due", uuid="moved", key="k", metadata={"a": "b"}, delay=0.5)
            await backend.publish(topic, sooner)
            (due,) = await self._fetch(subscription, 1)
            assert time.monotonic() - began > 0.49
            await subscription.commit([due])
            await self._assert_silent(subscription)
        assert (due.payload, due.uuid, due.key, due.metadata["a"]) == (b"due", "moved", "k", "b")
        assert (due.delay, due.deliver_at) == (None, None)
        assert not await pubsub.cancel_delayed(topic, "moved")
        assert await pubsub.count_delayed(topic) == 1

    async def test_a_timer_replaces_its_waiting_message_and_each_firing_has_its_own_uuid(
        self, pubsub: Any, topic: str
    ) -> None:
        require(pubsub, DelaysMessages)
        async with pubsub.subscribe(topic, group="g") as subscription:
            for round_number in range(2):
                await pubsub.publish(topic, Message("replaced", delay=3600, timer="quiet"))
                await pubsub.publish(topic, Message("replaced", delay=7200, timer="quiet"))
                assert await pubsub.count_delayed(topic) == 1
                last = Message(str(round_number), key="k", delay=0.05, timer="quiet")
                await pubsub.publish(topic, last)
                await subscription.commit(fired := await self._fetch(subscription, 1))
                assert [(m.payload, m.uuid, m.key, m.timer) for m in fired] == [
                    (last.payload, last.uuid, "k", None)
                ]
            await self._assert_silent(subscription)
        assert not await pubsub.cancel_delayed(topic, timer="quiet")

    async def test_timers_and_uuids_are_separate_names(
        self, pubsub: Any, new_topic: NewTopic
    ) -> None:
        require(pubsub, DelaysMessages)
        topic, other = await new_topic(), await new_topic()
        await pubsub.publish(other, Message(delay=3600, timer="a"))
        await pubsub.publish(
            topic,
            Message(uuid="a", delay=3600),
            Message(uuid="b", delay=3600, timer="a"),
            Message(uuid="b", delay=3600, timer="ключ\udcff"),
            Message(uuid="b", delay=3600),
        )
        assert await pubsub.count_delayed(topic) == 4
        assert await pubsub.cancel_delayed(topic, timer="a")
        assert not await pubsub.cancel_delayed(topic, timer="b")
        assert await pubsub.count_delayed(topic) == 3
        assert await pubsub.cancel_delayed(topic, "b")
        assert [await pubsub.count_delayed(each) for each in (topic, other)] == [1, 1]

    async def test_delayed_messages_are_listed_soonest_first_in_pages(
        self, pubsub: Any, topic: str
    ) -> None:
        require(pubsub, ListsDelayed)
        assert await pubsub.list_delayed(topic) == []
        soon = datetime.now(UTC).replace(microsecond=0) + timedelta(hours=1)
        later = soon + timedelta(hours=1)
        await pubsub.publish(
            topic,
            Message("c", deliver_at=later),
            Message("a", uuid="first", key="k", metadata={"m": "1"}, deliver_at=soon, timer="t"),
            Message("b", deliver_at=soon),
        )
        [first] = await pubsub.list_delayed(topic, limit=1)
        assert (first.payload, first.uuid, first.key, first.timer) == (b"a", "first", "k", "t")
        assert (first.metadata["m"], first.deliver_at) == ("1", soon)
        await pubsub.cancel_delayed(topic, timer="t")
        rest = await pubsub.list_delayed(topic, after=first.receipt)
        assert [(m.payload, m.deliver_at) for m in rest] == [(b"b", soon), (b"c", later)]
        assert await pubsub.list_delayed(topic, after=rest[-1].receipt) == []
