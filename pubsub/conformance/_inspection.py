"""Conformance: backlogs, listings, history and seeks."""

from datetime import UTC, datetime, timedelta
from typing import Any

import anyio
import pytest

from headrace import LifecycleError
from headrace.backend import (
    ListsTopics,
    ReadsHistory,
    ReportsBacklog,
    SeekResult,
    SeeksGroups,
)
from headrace.pubsub.conformance._suite import (
    Suite,
    numbered,
    numbers,
    read_history,
    require,
)


class InspectionTests(Suite):
    async def test_backlog_counts_what_a_group_has_left(self, pubsub: Any, topic: str) -> None:
        if not isinstance(pubsub, ReportsBacklog):
            pytest.skip("the backend does not report backlogs")
        backend: Any = pubsub
        await backend.publish(topic, *numbered(10, keys=1))
        assert await pubsub.backlog(topic, "nobody") is None
        await self._drain(pubsub, topic, 4)
        backlog = await pubsub.backlog(topic, "g")
        assert backlog is not None
        assert backlog.waiting + backlog.pending == 6
        await self._drain(pubsub, topic, 6)
        backlog = await pubsub.backlog(topic, "g")
        assert backlog is not None
        assert (backlog.waiting, backlog.pending, backlog.oldest_age) == (0, 0, None)

    async def test_topics_are_listed_with_their_groups(self, pubsub: Any, topic: str) -> None:
        require(pubsub, ListsTopics)
        assert await pubsub.written(topic) == 0
        await pubsub.publish(topic, *numbered(3))
        for group in ("two", "one"):
            await self._drain(pubsub, topic, 3, group)
        topics = await pubsub.topics()
        assert (topics[topic], await pubsub.written(topic)) == (["one", "two"], 3)
        assert list(topics) == sorted(topics)

    async def _publish_in_three_periods(self, pubsub: Any, topic: str) -> list[datetime]:
        """Publish 0 to 119, and return the times before 40 and 80, by the broker's clock."""
        for start in (0, 40, 80):
            await pubsub.publish(topic, *numbered(40, start, keys=4))
            await anyio.sleep(0.02)
        times = {int(m.payload): m.published_at or 0 for m in await read_history(pubsub, topic)}
        firsts = [min(times[n] for n in range(start, start + 40)) for start in (40, 80)]
        return [datetime.fromtimestamp(first - 0.005, UTC) for first in firsts]

    async def test_history_gives_a_period_with_each_messages_position(
        self, pubsub: Any, topic: str
    ) -> None:
        require(pubsub, ReadsHistory)
        assert await read_history(pubsub, topic) == []
        second, third = await self._publish_in_three_periods(pubsub, topic)
        everything = await read_history(pubsub, topic)
        positions = {pubsub.position_of(message): message.uuid for message in everything}
        assert (numbers(everything), len(positions)) == (list(range(120)), 120)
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
            found = await read_history(pubsub, topic, **period)
            assert numbers(found) == list(expected)
            assert all(positions[pubsub.position_of(each)] == each.uuid for each in found)

    async def test_a_reader_from_a_time_goes_on_to_what_is_new(
        self, pubsub: Any, topic: str
    ) -> None:
        require(pubsub, ReadsHistory)
        _, third = await self._publish_in_three_periods(pubsub, topic)
        async with (
            pubsub.subscribe_since(topic, third) as recent,
            pubsub.subscribe_since(topic, third + timedelta(days=1)) as ahead,
        ):
            await pubsub.publish(topic, *numbered(1, start=120))
            assert numbers(await self._fetch(recent, 41)) == list(range(80, 121))
            assert numbers(await self._fetch(ahead, 1)) == [120]

    async def test_a_seek_counts_what_it_repeats_and_skips(self, pubsub: Any, topic: str) -> None:
        require(pubsub, SeeksGroups, ReadsHistory)
        second, third = await self._publish_in_three_periods(pubsub, topic)
        assert await pubsub.seek(topic, "g", third) == SeekResult(repeated=0, skipped=80)
        assert numbers(await self._drain(pubsub, topic, 40)) == list(range(80, 120))
        assert await pubsub.seek(topic, "g", "earliest", dry_run=True) == SeekResult(120, 0)
        assert await pubsub.seek(topic, "g", second) == SeekResult(80, 0)
        async with pubsub.subscribe(topic, group="g") as subscription:
            fetched = await self._fetch(subscription, 80)
            assert numbers(fetched) == list(range(40, 120))
            await subscription.commit([m for m in fetched if int(m.payload) % 4 == 0])
        assert await pubsub.seek(topic, "g", third, dry_run=True) == SeekResult(10, 30)
        assert await pubsub.seek(topic, "g", third + timedelta(days=1)) == SeekResult(0, 60)
        await pubsub.publish(topic, *numbered(1, start=120))
        assert numbers(await self._drain(pubsub, topic, 1)) == [120]

    async def test_a_group_with_a_member_is_not_moved(self, pubsub: Any, topic: str) -> None:
        require(pubsub, SeeksGroups)
        async with pubsub.subscribe(topic, group="busy") as subscription:
            with pytest.raises(LifecycleError):
                await pubsub.seek(topic, "busy", "latest")
            await pubsub.publish(topic, *numbered(3))
            assert await pubsub.seek(topic, "busy", "latest", dry_run=True) == SeekResult(0, 3)
            assert numbers(await self._fetch(subscription, 3)) == [0, 1, 2]

    async def test_a_deleted_group_starts_afresh(self, pubsub: Any, topic: str) -> None:
        if not hasattr(pubsub, "delete_group"):
            pytest.skip("the backend cannot delete groups")
        await pubsub.delete_group(topic, "never-made")
        await pubsub.publish(topic, *numbered(3))
        await self._drain(pubsub, topic, 3)
        await pubsub.delete_group(topic, "g")
        assert numbers(await self._drain(pubsub, topic, 3)) == [0, 1, 2]
