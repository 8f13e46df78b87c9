"""Conformance: the five methods that every backend has."""

import time
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import anyio
import pytest

from headrace import Message, Router, Subscription, consume
from headrace.lowlevel import background, task_group
from headrace.pubsub.conformance._suite import (
    QUICKLY,
    NewTopic,
    Suite,
    numbered,
    numbers,
)


class ContractTests(Suite):
    async def test_messages_published_before_subscribing_arrive_intact(
        self, pubsub: Any, topic: str
    ) -> None:
        sent = [Message(f"payload {n}", metadata={"n": str(n)}, key=f"k{n}") for n in range(100)]
        sent += [
            Message(b""),
            Message(bytes(range(256)), uuid="any text", metadata={"empty": ""}),
            Message("Київ 🌊", metadata={"город": "🌊", "raw": "\udcff\udcfe"}, key="ключ\udcff"),
        ]
        await pubsub.publish(topic, *sent)

        def contents(messages: Sequence[Message]) -> dict[str, object]:
            return {m.uuid: (m.payload, m.metadata, m.key) for m in messages}

        assert contents(await self._drain(pubsub, topic, len(sent))) == contents(sent)

    async def test_a_message_is_stored_as_it_was_when_published(
        self, pubsub: Any, topic: str
    ) -> None:
        message = Message("body", metadata={"state": "sent"}, key="", to="elsewhere")
        await pubsub.publish(topic)
        await pubsub.publish(topic, message)
        message.metadata["state"] = "changed"
        (first,) = await self._drain(pubsub, topic, 1, "first")
        first.metadata["state"] = "changed"
        (second,) = await self._drain(pubsub, topic, 1, "second")
        assert (second.metadata, second.key, second.to) == ({"state": "sent"}, None, None)
        assert second.published_at is None or abs(second.published_at - time.time()) < 300

    async def test_fetch_waits_for_a_message_and_keeps_to_its_limit(
        self, pubsub: Any, topic: str
    ) -> None:
        async with pubsub.subscribe(topic, group="g") as subscription:
            await self._assert_silent(subscription)
            await pubsub.publish(topic, *numbered(10))
            fetched: list[Message] = []
            with anyio.fail_after(self.patience):
                while len(fetched) < 10:
                    batch = await subscription.fetch(3)
                    assert 1 <= len(batch) <= 3
                    fetched += batch
        assert numbers(fetched) == list(range(10))

    async def test_cancelled_fetches_lose_nothing(self, pubsub: Any, topic: str) -> None:
        async with pubsub.subscribe(topic, group="g") as subscription:
            await pubsub.publish(topic, *numbered(100))
            fetched: list[Message] = []
            for attempt in range(40):
                with anyio.move_on_after(attempt * 0.00005):
                    fetched += await subscription.fetch(2)
            fetched += await self._fetch(subscription, 100 - len(fetched))
        assert numbers(fetched) == list(range(100))

    async def test_commit_works_while_a_fetch_is_waiting(self, pubsub: Any, topic: str) -> None:
        await pubsub.publish(topic, *numbered(1))
        async with pubsub.subscribe(topic, group="g") as subscription:
            fetched = await self._fetch(subscription, 1)
            async with background() as tasks:
                tasks.start_soon(subscription.fetch, 1)
                await anyio.sleep(0.05)
                with anyio.fail_after(self.patience):
                    await subscription.commit(fetched)
        await pubsub.publish(topic, *numbered(1, start=1))
        assert numbers(await self._drain(pubsub, topic, 1)) == [1]

    async def test_what_is_committed_in_any_order_does_not_return(
        self, pubsub: Any, topic: str
    ) -> None:
        await pubsub.publish(topic, *numbered(10))
        async with pubsub.subscribe(topic, group="g") as subscription:
            fetched = await self._fetch(subscription, 10)
            await subscription.commit(fetched[::-2])
            await subscription.commit(fetched[::2])
        await pubsub.publish(topic, *numbered(1, start=10))
        async with pubsub.subscribe(topic, group="g") as subscription:
            assert numbers(await self._fetch(subscription, 1)) == [10]
            await self._assert_silent(subscription)

    async def test_leaving_hands_back_what_is_uncommitted_in_order(
        self, pubsub: Any, topic: str
    ) -> None:
        await pubsub.publish(topic, *numbered(10, keys=1))
        async with pubsub.subscribe(topic, group="g") as subscription:
            first = await self._fetch(subscription, 6)
            await subscription.commit(first[:3])
        async with pubsub.subscribe(topic, group="g") as subscription:
            with anyio.fail_after(self.patience / 3):
                second = await self._fetch(subscription, 7)
        assert [int(message.payload) for message in second] == list(range(3, 10))
        assert second[0].deliveries in (None, 1)

    async def test_a_cancelled_subscriber_hands_everything_back(
        self, pubsub: Any, topic: str
    ) -> None:
        await pubsub.publish(topic, *numbered(20))
        with anyio.CancelScope() as scope:
            async with pubsub.subscribe(topic, group="g") as subscription:
                await self._fetch(subscription, 20)
                scope.cancel()
                await anyio.sleep_forever()
        with anyio.fail_after(self.patience / 3):
            assert numbers(await self._drain(pubsub, topic, 20)) == list(range(20))

    async def test_members_of_a_group_together_get_everything(
        self, pubsub: Any, topic: str
    ) -> None:
        await pubsub.publish(topic, *numbered(5000))
        seen: set[int] = set()

        async def member() -> None:
            async with consume(pubsub, topic, group="g", prefetch=100) as messages:
                async for message in messages:
                    seen.add(int(message.payload))
                    message.ack()
                    if len(seen) == 5000:
                        members.cancel_scope.cancel()

        with anyio.fail_after(self.patience):
            async with task_group() as members:
                for _ in range(self.members):
                    members.start_soon(member)
        assert seen == set(range(5000))

    async def test_a_held_message_goes_to_no_other_member(self, pubsub: Any, topic: str) -> None:
        async with (
            pubsub.subscribe(topic, group="g") as one,
            pubsub.subscribe(topic, group="g") as other,
            background() as tasks,
        ):
            fetched: list[Message] = []

            async def collect(subscription: Subscription) -> None:
                while True:
                    fetched.extend(await subscription.fetch(5))

            await pubsub.publish(topic, *numbered(20))
            tasks.start_soon(collect, one)
            tasks.start_soon(collect, other)
            with anyio.fail_after(self.patience):
                while len(fetched) < 20:
                    await anyio.sleep(0.01)
            await anyio.sleep(self.quiet)
        assert numbers(fetched) == list(range(20))

    async def test_each_group_gets_everything(self, pubsub: Any, topic: str) -> None:
        await pubsub.publish(topic, *numbered(50))
        for group in ("one", "two"):
            assert numbers(await self._drain(pubsub, topic, 50, group)) == list(range(50))

    async def test_parallel_topics_each_deliver_their_own(
        self, pubsub: Any, new_topic: NewTopic
    ) -> None:
        topics = [await new_topic() for _ in range(20)]

        async def exercise(index: int) -> None:
            await pubsub.publish(topics[index], *numbered(100, start=index * 100))
            received = await self._drain(pubsub, topics[index], 100, f"g{index}")
            assert numbers(received) == list(range(index * 100, index * 100 + 100))

        async with task_group() as tasks:
            for index in range(20):
                tasks.start_soon(exercise, index)

    @pytest.mark.parametrize(
        ("group", "start", "expected"),
        [
            ("g", None, [0, 1]),
            ("g", "latest", [1]),
            (None, None, [1]),
            (None, "earliest", [0, 1]),
        ],
    )
    async def test_start_says_where_a_new_reader_begins(
        self, pubsub: Any, topic: str, group: str | None, start: str | None, expected: list[int]
    ) -> None:
        await pubsub.publish(topic, *numbered(1))
        async with pubsub.subscribe(topic, group=group, start=start) as subscription:
            await pubsub.publish(topic, *numbered(1, start=1))
            assert numbers(await self._fetch(subscription, len(expected))) == expected
            await self._assert_silent(subscription)

    async def test_a_group_keeps_its_place_while_it_has_no_members(
        self, pubsub: Any, topic: str
    ) -> None:
        async with pubsub.subscribe(topic, group="g", start="latest"):
            pass
        await pubsub.publish(topic, *numbered(3))
        async with pubsub.subscribe(topic, group="g", start="latest") as subscription:
            assert numbers(await self._fetch(subscription, 3)) == [0, 1, 2]

    async def test_private_readers_each_get_everything(self, pubsub: Any, topic: str) -> None:
        async with pubsub.subscribe(topic) as one, pubsub.subscribe(topic) as other:
            await pubsub.publish(topic, *numbered(10))
            for reader in (one, other):
                fetched = await self._fetch(reader, 10)
                await reader.commit(fetched)
                assert numbers(fetched) == list(range(10))
        assert numbers(await self._drain(pubsub, topic, 10)) == list(range(10))

    async def test_a_nacked_message_returns_and_its_key_waits_for_the_ack(
        self, pubsub: Any, topic: str
    ) -> None:
        await pubsub.publish(topic, *numbered(2, keys=1))
        with anyio.fail_after(self.patience):
            async with consume(pubsub, topic, group="g", redelivery=QUICKLY) as messages:
                for attempt in (1, 2):
                    message = await anext(messages)
                    assert (message.payload, message.attempt) == (b"0", attempt)
                    message.nack()
                message = await anext(messages)
                await self._assert_silent(messages)
                message.ack()
                assert (await anext(messages)).payload == b"1"

    async def test_messages_survive_subscribers_that_only_nack(
        self, pubsub: Any, topic: str
    ) -> None:
        await pubsub.publish(topic, *numbered(50))
        for _ in range(3):
            with anyio.fail_after(self.patience):
                async with consume(pubsub, topic, group="g", redelivery=QUICKLY) as messages:
                    for _ in range(20):
                        (await anext(messages)).nack()
        assert numbers(await self._drain(pubsub, topic, 50)) == list(range(50))

    async def test_repeated_closing_and_reopening_loses_nothing(
        self, pubsub: Any, topic: str
    ) -> None:
        await pubsub.publish(topic, *numbered(100, keys=1))
        received = [m for _ in range(5) for m in await self._drain(pubsub, topic, 20)]
        assert [int(message.payload) for message in received] == list(range(100))

    async def test_delivery_works_after_parallel_subscribes_and_closes(
        self, pubsub: Any, topic: str
    ) -> None:
        async def come_and_go() -> None:
            async with pubsub.subscribe(topic, group="g"):
                pass

        async with task_group() as tasks:
            for _ in range(10):
                tasks.start_soon(come_and_go)
        await pubsub.publish(topic, *numbered(50))
        assert numbers(await self._drain(pubsub, topic, 50)) == list(range(50))

    async def test_order_holds_within_each_key(self, pubsub: Any, topic: str) -> None:
        await pubsub.publish(topic, *numbered(1000, keys=16))
        by_key = defaultdict(list)
        for message in await self._drain(pubsub, topic, 1000):
            by_key[message.key].append(int(message.payload))
        assert by_key == {f"key-{k}": list(range(k, 1000, 16)) for k in range(16)}

    async def test_parallel_publishes_all_arrive(self, pubsub: Any, topic: str) -> None:
        async def publish_singly(messages: list[Message]) -> None:
            for message in messages:
                await pubsub.publish(topic, message)

        async with task_group() as tasks:
            for start in range(0, 10_000, 20):
                tasks.start_soon(publish_singly, numbered(20, start))
        assert numbers(await self._drain(pubsub, topic, 10_000)) == list(range(10_000))

    async def test_a_router_relays_between_topics(self, pubsub: Any, new_topic: NewTopic) -> None:
        source, target = await new_topic(), await new_topic()
        router = Router("conformance", pubsub, close_pubsubs=False)

        @router.handler("double", topic=source, publish_to=target, concurrency=4)
        async def double(number: int) -> int:
            return 2 * number

        await pubsub.publish(source, *numbered(100, keys=7))
        async with router:
            assert numbers(await self._drain(pubsub, target, 100)) == list(range(0, 200, 2))

    async def test_closing_twice_is_safe_and_ends_a_waiting_fetch(
        self, pubsub: Any, topic: str
    ) -> None:
        async def close_soon() -> None:
            await anyio.sleep(0.05)
            await pubsub.aclose()
            await pubsub.aclose()

        async with pubsub.subscribe(topic) as subscription, task_group() as tasks:
            tasks.start_soon(close_soon)
            with anyio.fail_after(self.patience), pytest.raises(anyio.EndOfStream):
                await subscription.fetch(1)
