"""Tests that any backend must pass. They need pytest.

Subclass `PubSubConformance` in a test module, and supply a `pubsub` fixture:

    class TestMyPubSub(PubSubConformance):
        @pytest.fixture
        async def pubsub(self):
            async with contextlib.aclosing(MyPubSub()) as backend:
                yield backend
"""

import inspect
import secrets
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Sequence
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import Any

import anyio
import pytest

from headrace import Backoff, LifecycleError, Message, Router, Subscription, consume
from headrace.backend import (
    DelaysMessages,
    ListsStuckKeys,
    ListsTopics,
    ReadsHistory,
    ReportsBacklog,
    SeekResult,
    SeeksGroups,
    SharesKeys,
)
from headrace.lowlevel import background, task_group

__all__ = ["PubSubConformance"]

_QUICKLY = Backoff(initial=0.01, maximum=0.05)

_NewTopic = Callable[[], Awaitable[str]]


def _numbered(count: int, start: int = 0, *, keys: int = 0) -> list[Message]:
    numbers = range(start, start + count)
    return [Message(str(n), key=f"key-{n % keys}" if keys else None) for n in numbers]


def _numbers(messages: Iterable[Message]) -> list[int]:
    return sorted(int(message.payload) for message in messages)


def _require(pubsub: object, *abilities: type) -> None:
    for ability in abilities:
        if not isinstance(pubsub, ability):
            pytest.skip(f"the backend lacks {ability.__name__}")


async def _history(pubsub: Any, topic: str, **period: datetime) -> list[Message]:
    return [message async for batch in pubsub.history(topic, **period) for message in batch]


class PubSubConformance:
    """The backend contract as tests, with those of Go Watermill's suite.

    Attributes:
        patience: Seconds to wait for anything that must happen.
        quiet: Seconds to watch for something that must not.
        members: How many subscriptions share one group in the largest test.
    """

    pytestmark = pytest.mark.anyio

    patience = 30.0
    quiet = 0.2
    members = 50

    @pytest.fixture
    def anyio_backend(self) -> Any:
        """Override it to run on trio too."""
        return "asyncio"

    @pytest.fixture
    def new_topic(self) -> _NewTopic:
        """An async function that gives an unused topic. Override it if topics must be created."""

        async def name() -> str:
            return f"conformance-{secrets.token_hex(6)}"

        return name

    @pytest.fixture
    async def topic(self, new_topic: _NewTopic) -> str:
        """An unused topic."""
        return await new_topic()

    @pytest.fixture
    def restart_broker(self) -> Callable[[], object] | None:
        """Override it with a function that restarts the broker, to test reconnection."""
        return None

    async def _fetch(self, subscription: Subscription, count: int) -> list[Message]:
        messages: list[Message] = []
        with anyio.fail_after(self.patience):
            while len(messages) < count:
                messages += await subscription.fetch(count - len(messages))
        return messages

    async def _drain(self, pubsub: Any, topic: str, count: int, group: str = "g") -> list[Message]:
        """Ack messages until `count` different ones have come."""
        seen: dict[str, Message] = {}
        with anyio.fail_after(self.patience):
            async with consume(pubsub, topic, group=group) as messages:
                while len(seen) < count:
                    message = await anext(messages)
                    seen.setdefault(message.uuid, message)
                    message.ack()
        return list(seen.values())

    async def _assert_silent(self, source: Subscription | AsyncIterator[Message]) -> None:
        with anyio.move_on_after(self.quiet):
            extra = await (anext(source) if isinstance(source, AsyncIterator) else source.fetch(1))
            pytest.fail(f"expected no message, got {extra}")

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
            await pubsub.publish(topic, *_numbered(10))
            fetched: list[Message] = []
            with anyio.fail_after(self.patience):
                while len(fetched) < 10:
                    batch = await subscription.fetch(3)
                    assert 1 <= len(batch) <= 3
                    fetched += batch
        assert _numbers(fetched) == list(range(10))

    async def test_cancelled_fetches_lose_nothing(self, pubsub: Any, topic: str) -> None:
        async with pubsub.subscribe(topic, group="g") as subscription:
            await pubsub.publish(topic, *_numbered(100))
            fetched: list[Message] = []
            for attempt in range(40):
                with anyio.move_on_after(attempt * 0.00005):
                    fetched += await subscription.fetch(2)
            fetched += await self._fetch(subscription, 100 - len(fetched))
        assert _numbers(fetched) == list(range(100))

    async def test_commit_works_while_a_fetch_is_waiting(self, pubsub: Any, topic: str) -> None:
        await pubsub.publish(topic, *_numbered(1))
        async with pubsub.subscribe(topic, group="g") as subscription:
            fetched = await self._fetch(subscription, 1)
            async with background() as tasks:
                tasks.start_soon(subscription.fetch, 1)
                await anyio.sleep(0.05)
                with anyio.fail_after(self.patience):
                    await subscription.commit(fetched)
        await pubsub.publish(topic, *_numbered(1, start=1))
        assert _numbers(await self._drain(pubsub, topic, 1)) == [1]

    async def test_what_is_committed_in_any_order_does_not_return(
        self, pubsub: Any, topic: str
    ) -> None:
        await pubsub.publish(topic, *_numbered(10))
        async with pubsub.subscribe(topic, group="g") as subscription:
            fetched = await self._fetch(subscription, 10)
            await subscription.commit(fetched[::-2])
            await subscription.commit(fetched[::2])
        await pubsub.publish(topic, *_numbered(1, start=10))
        async with pubsub.subscribe(topic, group="g") as subscription:
            assert _numbers(await self._fetch(subscription, 1)) == [10]
            await self._assert_silent(subscription)

    async def test_leaving_hands_back_what_is_uncommitted_in_order(
        self, pubsub: Any, topic: str
    ) -> None:
        await pubsub.publish(topic, *_numbered(10, keys=1))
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
        await pubsub.publish(topic, *_numbered(20))
        with anyio.CancelScope() as scope:
            async with pubsub.subscribe(topic, group="g") as subscription:
                await self._fetch(subscription, 20)
                scope.cancel()
                await anyio.sleep_forever()
        with anyio.fail_after(self.patience / 3):
            assert _numbers(await self._drain(pubsub, topic, 20)) == list(range(20))

    async def test_members_of_a_group_together_get_everything(
        self, pubsub: Any, topic: str
    ) -> None:
        await pubsub.publish(topic, *_numbered(5000))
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

            await pubsub.publish(topic, *_numbered(20))
            tasks.start_soon(collect, one)
            tasks.start_soon(collect, other)
            with anyio.fail_after(self.patience):
                while len(fetched) < 20:
                    await anyio.sleep(0.01)
            await anyio.sleep(self.quiet)
        assert _numbers(fetched) == list(range(20))

    async def test_each_group_gets_everything(self, pubsub: Any, topic: str) -> None:
        await pubsub.publish(topic, *_numbered(50))
        for group in ("one", "two"):
            assert _numbers(await self._drain(pubsub, topic, 50, group)) == list(range(50))

    async def test_parallel_topics_each_deliver_their_own(
        self, pubsub: Any, new_topic: _NewTopic
    ) -> None:
        topics = [await new_topic() for _ in range(20)]

        async def exercise(index: int) -> None:
            await pubsub.publish(topics[index], *_numbered(100, start=index * 100))
            received = await self._drain(pubsub, topics[index], 100, f"g{index}")
            assert _numbers(received) == list(range(index * 100, index * 100 + 100))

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
        await pubsub.publish(topic, *_numbered(1))
        async with pubsub.subscribe(topic, group=group, start=start) as subscription:
            await pubsub.publish(topic, *_numbered(1, start=1))
            assert _numbers(await self._fetch(subscription, len(expected))) == expected
            await self._assert_silent(subscription)

    async def test_a_group_keeps_its_place_while_it_has_no_members(
        self, pubsub: Any, topic: str
    ) -> None:
        async with pubsub.subscribe(topic, group="g", start="latest"):
            pass
        await pubsub.publish(topic, *_numbered(3))
        async with pubsub.subscribe(topic, group="g", start="latest") as subscription:
            assert _numbers(await self._fetch(subscription, 3)) == [0, 1, 2]

    async def test_private_readers_each_get_everything(self, pubsub: Any, topic: str) -> None:
        async with pubsub.subscribe(topic) as one, pubsub.subscribe(topic) as other:
            await pubsub.publish(topic, *_numbered(10))
            for reader in (one, other):
                fetched = await self._fetch(reader, 10)
                await reader.commit(fetched)
                assert _numbers(fetched) == list(range(10))
        assert _numbers(await self._drain(pubsub, topic, 10)) == list(range(10))

    async def test_a_nacked_message_returns_and_its_key_waits_for_the_ack(
        self, pubsub: Any, topic: str
    ) -> None:
        await pubsub.publish(topic, *_numbered(2, keys=1))
        with anyio.fail_after(self.patience):
            async with consume(pubsub, topic, group="g", redelivery=_QUICKLY) as messages:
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
        await pubsub.publish(topic, *_numbered(50))
        for _ in range(3):
            with anyio.fail_after(self.patience):
                async with consume(pubsub, topic, group="g", redelivery=_QUICKLY) as messages:
                    for _ in range(20):
                        (await anext(messages)).nack()
        assert _numbers(await self._drain(pubsub, topic, 50)) == list(range(50))

    async def test_repeated_closing_and_reopening_loses_nothing(
        self, pubsub: Any, topic: str
    ) -> None:
        await pubsub.publish(topic, *_numbered(100, keys=1))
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
        await pubsub.publish(topic, *_numbered(50))
        assert _numbers(await self._drain(pubsub, topic, 50)) == list(range(50))

    async def test_order_holds_within_each_key(self, pubsub: Any, topic: str) -> None:
        await pubsub.publish(topic, *_numbered(1000, keys=16))
        by_key = defaultdict(list)
        for message in await self._drain(pubsub, topic, 1000):
            by_key[message.key].append(int(message.payload))
        assert by_key == {f"key-{k}": list(range(k, 1000, 16)) for k in range(16)}

    async def _require_shared_keys(self, pubsub: Any, topic: str) -> None:
        async with pubsub.subscribe(topic, group="g") as subscription:
            shares_keys = isinstance(subscription, SharesKeys)
        if not shares_keys:
            pytest.skip("the backend does not share keys among a group's members")

    async def test_order_holds_within_each_key_across_members(
        self, pubsub: Any, topic: str
    ) -> None:
        await self._require_shared_keys(pubsub, topic)
        await pubsub.publish(topic, *_numbered(600, keys=6))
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
        await pubsub.publish(topic, *_numbered(200, keys=2))
        with anyio.fail_after(self.patience):
            async with consume(pubsub, topic, group="g", prefetch=10) as messages:
                first = await anext(messages)
                first.nack(delay=3)
                due = time.monotonic() + 2.9
                (other := await anext(messages)).ack()
            rest = await self._drain(pubsub, topic, 199)
        assert time.monotonic() > due
        waited = [m for m in rest if m.key == first.key]
        assert _numbers([other, *rest]) == list(range(200))
        assert [int(m.payload) for m in waited] == _numbers(waited)
        assert (waited[0].attempt, waited[0].deliveries in (None, 1)) == (2, True)
        assert rest.index(waited[0]) > 10

    async def test_parallel_publishes_all_arrive(self, pubsub: Any, topic: str) -> None:
        async def publish_singly(messages: list[Message]) -> None:
            for message in messages:
                await pubsub.publish(topic, message)

        async with task_group() as tasks:
            for start in range(0, 10_000, 20):
                tasks.start_soon(publish_singly, _numbered(20, start))
        assert _numbers(await self._drain(pubsub, topic, 10_000)) == list(range(10_000))

    async def test_a_router_relays_between_topics(self, pubsub: Any, new_topic: _NewTopic) -> None:
        source, target = await new_topic(), await new_topic()
        router = Router("conformance", pubsub, close_pubsubs=False)

        @router.handler("double", topic=source, publish_to=target, concurrency=4)
        async def double(number: int) -> int:
            return 2 * number

        await pubsub.publish(source, *_numbered(100, keys=7))
        async with router:
            assert _numbers(await self._drain(pubsub, target, 100)) == list(range(0, 200, 2))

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

    async def test_backlog_counts_what_a_group_has_left(self, pubsub: Any, topic: str) -> None:
        if not isinstance(pubsub, ReportsBacklog):
            pytest.skip("the backend does not report backlogs")
        backend: Any = pubsub
        await backend.publish(topic, *_numbered(10, keys=1))
        assert await pubsub.backlog(topic, "nobody") is None
        await self._drain(pubsub, topic, 4)
        backlog = await pubsub.backlog(topic, "g")
        assert backlog is not None
        assert backlog.waiting + backlog.pending == 6
        await self._drain(pubsub, topic, 6)
        backlog = await pubsub.backlog(topic, "g")
        assert backlog is not None
        assert (backlog.waiting, backlog.pending, backlog.oldest_age) == (0, 0, None)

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

    async def test_topics_are_listed_with_their_groups(self, pubsub: Any, topic: str) -> None:
        _require(pubsub, ListsTopics)
        assert await pubsub.written(topic) == 0
        await pubsub.publish(topic, *_numbered(3))
        for group in ("two", "one"):
            await self._drain(pubsub, topic, 3, group)
        topics = await pubsub.topics()
        assert (topics[topic], await pubsub.written(topic)) == (["one", "two"], 3)
        assert list(topics) == sorted(topics)

    async def _publish_in_three_periods(self, pubsub: Any, topic: str) -> list[datetime]:
        """Publish 0 to 119, and return the times before 40 and 80, by the broker's clock."""
        for start in (0, 40, 80):
            await pubsub.publish(topic, *_numbered(40, start, keys=4))
            await anyio.sleep(0.02)
        times = {int(m.payload): m.published_at or 0 for m in await _history(pubsub, topic)}
        firsts = [min(times[n] for n in range(start, start + 40)) for start in (40, 80)]
        return [datetime.fromtimestamp(first - 0.005, UTC) for first in firsts]

    async def test_history_gives_a_period_with_each_messages_position(
        self, pubsub: Any, topic: str
    ) -> None:
        _require(pubsub, ReadsHistory)
        assert await _history(pubsub, topic) == []
        second, third = await self._publish_in_three_periods(pubsub, topic)
        everything = await _history(pubsub, topic)
        positions = {pubsub.position_of(message): message.uuid for message in everything}
        assert (_numbers(everything), len(positions)) == (list(range(120)), 120)
        year = timedelta(days=365)
        for period, expected in [
            ({"since": second}, range(40, 120)),
            ({"until": second}, range(40)),
            ({"since": second, "until": third}, range(40, 80)),
            ({"since": second - 100 * year, "until": third + year}, range(120)),
            ({"since": third + year}, range(0)),
            ({"until": second - 100 * year}, range(0)),
            ({"since": third, "until": second}, range(0)),
        ]:
            found = await _history(pubsub, topic, **period)
            assert _numbers(found) == list(expected)
            assert all(positions[pubsub.position_of(each)] == each.uuid for each in found)

    async def test_a_reader_from_a_time_goes_on_to_what_is_new(
        self, pubsub: Any, topic: str
    ) -> None:
        _require(pubsub, ReadsHistory)
        _, third = await self._publish_in_three_periods(pubsub, topic)
        async with (
            pubsub.subscribe_since(topic, third) as recent,
            pubsub.subscribe_since(topic, third + timedelta(days=1)) as ahead,
        ):
            await pubsub.publish(topic, *_numbered(1, start=120))
            assert _numbers(await self._fetch(recent, 41)) == list(range(80, 121))
            assert _numbers(await self._fetch(ahead, 1)) == [120]

    async def test_a_seek_counts_what_it_repeats_and_skips(self, pubsub: Any, topic: str) -> None:
        _require(pubsub, SeeksGroups, ReadsHistory)
        second, third = await self._publish_in_three_periods(pubsub, topic)
        assert await pubsub.seek(topic, "g", third) == SeekResult(repeated=0, skipped=80)
        assert _numbers(await self._drain(pubsub, topic, 40)) == list(range(80, 120))
        assert await pubsub.seek(topic, "g", "earliest", dry_run=True) == SeekResult(120, 0)
        assert await pubsub.seek(topic, "g", second) == SeekResult(80, 0)
        async with pubsub.subscribe(topic, group="g") as subscription:
            fetched = await self._fetch(subscription, 80)
            assert _numbers(fetched) == list(range(40, 120))
            await subscription.commit([m for m in fetched if int(m.payload) % 4 == 0])
        assert await pubsub.seek(topic, "g", third, dry_run=True) == SeekResult(10, 30)
        assert await pubsub.seek(topic, "g", third + timedelta(days=1)) == SeekResult(0, 60)
        await pubsub.publish(topic, *_numbered(1, start=120))
        assert _numbers(await self._drain(pubsub, topic, 1)) == [120]

    async def test_a_group_with_a_member_is_not_moved(self, pubsub: Any, topic: str) -> None:
        _require(pubsub, SeeksGroups)
        async with pubsub.subscribe(topic, group="busy") as subscription:
            with pytest.raises(LifecycleError):
                await pubsub.seek(topic, "busy", "latest")
            await pubsub.publish(topic, *_numbered(3))
            assert await pubsub.seek(topic, "busy", "latest", dry_run=True) == SeekResult(0, 3)
            assert _numbers(await self._fetch(subscription, 3)) == [0, 1, 2]

    async def _leave_a_key_stuck(self, pubsub: Any, topic: str) -> None:
        """Of ten messages with two keys, those of key-0 wait for an hour and the rest are acked."""
        await self._require_shared_keys(pubsub, topic)
        await pubsub.publish(topic, *_numbered(10, keys=2))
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
        _require(pubsub, ListsStuckKeys)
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
        _require(pubsub, ListsStuckKeys)
        await self._leave_a_key_stuck(pubsub, topic)
        with anyio.fail_after(self.patience):
            async with consume(pubsub, topic, group="g") as messages:
                [stuck] = await pubsub.stuck(topic, "g")
                assert await pubsub.retry_now(topic, "g", stuck.position)
                message = await anext(messages)
                assert (int(message.payload), message.attempt) == (0, 2)
                message.ack()

    async def test_a_seek_forgets_what_was_handed_back(self, pubsub: Any, topic: str) -> None:
        _require(pubsub, SeeksGroups, ListsStuckKeys)
        await self._leave_a_key_stuck(pubsub, topic)
        assert await pubsub.seek(topic, "g", "earliest") == SeekResult(5, 0)
        assert await pubsub.stuck(topic, "g") == []
        assert [m.attempt for m in await self._drain(pubsub, topic, 10)] == [1] * 10

    async def test_a_deleted_group_starts_afresh(self, pubsub: Any, topic: str) -> None:
        if not hasattr(pubsub, "delete_group"):
            pytest.skip("the backend cannot delete groups")
        await pubsub.delete_group(topic, "never-made")
        await pubsub.publish(topic, *_numbered(3))
        await self._drain(pubsub, topic, 3)
        await pubsub.delete_group(topic, "g")
        assert _numbers(await self._drain(pubsub, topic, 3)) == [0, 1, 2]

    async def test_two_broker_restarts_lose_nothing(
        self, pubsub: Any, topic: str, restart_broker: Callable[[], object] | None
    ) -> None:
        if restart_broker is None:
            pytest.skip("there is no restart_broker fixture")
        seen: set[int] = set()
        async with consume(pubsub, topic, group="g") as messages:
            for round_number in range(3):
                if round_number and inspect.isawaitable(restarting := restart_broker()):
                    await restarting
                with anyio.fail_after(2 * self.patience):
                    await self._publish_stubbornly(pubsub, topic, _numbered(50, len(seen)))
                    while len(seen) < 50 * (round_number + 1):
                        message = await anext(messages)
                        seen.add(int(message.payload))
                        message.ack()
        assert seen == set(range(150))

    async def _publish_stubbornly(self, pubsub: Any, topic: str, messages: list[Message]) -> None:
        while True:
            with suppress(Exception):
                await pubsub.publish(topic, *messages)
                return
            await anyio.sleep(0.1)
