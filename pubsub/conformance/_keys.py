"""Conformance: keys that a group's members share, and keys that are stuck."""

import time
from collections import defaultdict
from typing import Any

import anyio

from headrace import consume
from headrace.backend import (
    ListsStuckKeys,
    SeekResult,
    SeeksGroups,
)
from headrace.lowlevel import task_group
from headrace.pubsub.conformance._suite import (
    Suite,
    numbered,
    numbers,
    require,
)


class KeyTests(Suite):
    async def test_order_holds_within_each_key_across_members(
        self, pubsub: Any, topic: str
    ) -> None:
        await self._require_shared_keys(pubsub, topic)
        await pubsub.publish(topic, *numbered(600, keys=6))
        by_key = defaultdict(list)

        async def member(pause: float) -> None:
            async with consume(pubsub, topic, group="g", prefetch=20) as messages:
                async for message in messages:
                    await anyio.sleep(pause)
                    by_key[message.key].append(int(message.payload))
                    message.ack()
                    if sum(map(len, by_key.values())) == 600:
                        members.cancel_scope.cancel()

        with anyio.fail_after(self.patience):
            async with task_group() as members:
                for pause in (0.001, 0.002, 0.005):
                    members.start_soon(member, pause)
        assert by_key == {f"key-{k}": list(range(k, 600, 6)) for k in range(6)}

    async def test_a_key_that_waits_holds_up_no_other_and_returns_in_order(
        self, pubsub: Any, topic: str
    ) -> None:
        await self._require_shared_keys(pubsub, topic)
        await pubsub.publish(topic, *numbered(200, keys=2))
        with anyio.fail_after(self.patience):
            async with consume(pubsub, topic, group="g", prefetch=10) as messages:
                first = await anext(messages)
                first.nack(delay=3)
                due = time.monotonic() + 2.9
                (other := await anext(messages)).ack()
            rest = await self._drain(pubsub, topic, 199)
        assert time.monotonic() > due
        waited = [m for m in rest if m.key == first.key]
        assert numbers([other, *rest]) == list(range(200))
        assert [int(m.payload) for m in waited] == numbers(waited)
        assert (waited[0].attempt, waited[0].deliveries in (None, 1)) == (2, True)
        assert rest.index(waited[0]) > 10

    async def _leave_a_key_stuck(self, pubsub: Any, topic: str) -> None:
        """Of ten messages with two keys, those of key-0 wait for an hour and the rest are acked."""
        await self._require_shared_keys(pubsub, topic)
        await pubsub.publish(topic, *numbered(10, keys=2))
        with anyio.fail_after(self.patience):
            async with consume(pubsub, topic, group="g") as messages:
                for _ in range(6):
                    message = await anext(messages)
                    message.nack(delay=3600) if message.key == "key-0" else message.ack()
                while [each.behind for each in await pubsub.stuck(topic, "g")] != [4]:
                    await anyio.sleep(0.05)

    async def test_a_stuck_key_is_listed_and_can_be_retried_at_once(
        self, pubsub: Any, topic: str
    ) -> None:
        require(pubsub, ListsStuckKeys)
        assert await pubsub.stuck(topic, "g") == []
        await self._leave_a_key_stuck(pubsub, topic)
        [stuck] = await pubsub.stuck(topic, "g", key="key-0")
        assert (stuck.key, stuck.attempts, stuck.behind) == ("key-0", 1, 4)
        assert 3000 < stuck.due_in < 3602
        assert await pubsub.stuck(topic, "g", key="key-1") == []
        assert not await pubsub.retry_now(topic, "g", "nowhere")
        assert await pubsub.retry_now(topic, "g", stuck.position)
        returned = await self._drain(pubsub, topic, 5)
        assert ([int(m.payload) for m in returned], returned[0].attempt) == ([0, 2, 4, 6, 8], 2)
        assert await pubsub.stuck(topic, "g") == []

    async def test_a_running_member_retries_a_stuck_key_when_asked(
        self, pubsub: Any, topic: str
    ) -> None:
        require(pubsub, ListsStuckKeys)
        await self._leave_a_key_stuck(pubsub, topic)
        with anyio.fail_after(self.patience):
            async with consume(pubsub, topic, group="g") as messages:
                [stuck] = await pubsub.stuck(topic, "g")
                assert await pubsub.retry_now(topic, "g", stuck.position)
                message = await anext(messages)
                assert (int(message.payload), message.attempt) == (0, 2)
                message.ack()

    async def test_a_seek_forgets_what_was_handed_back(self, pubsub: Any, topic: str) -> None:
        require(pubsub, SeeksGroups, ListsStuckKeys)
        await self._leave_a_key_stuck(pubsub, topic)
        assert await pubsub.seek(topic, "g", "earliest") == SeekResult(5, 0)
        assert await pubsub.stuck(topic, "g") == []
        assert [m.attempt for m in await self._drain(pubsub, topic, 10)] == [1] * 10
