"""Conformance: the store."""

import random
import time
from typing import Any

import anyio
import pytest

from headrace import Message
from headrace.backend import Change, DelaysMessages, Reservation, Store, Use
from headrace.lowlevel import task_group
from headrace.pubsub.conformance._suite import NewTopic, Suite, numbered, numbers, require


class StoreTests(Suite):
    @pytest.fixture
    def store(self, pubsub: Any) -> Any:
        """The backend, if it has a store."""
        require(pubsub, Store)
        return pubsub

    @pytest.mark.parametrize("others", [0, 200])
    async def test_records_are_read_by_key_or_by_prefix(
        self, store: Store, new_topic: NewTopic, others: int
    ) -> None:
        space, other = await new_topic(), await new_topic()
        wanted = {"a*": b"", "a*\0": bytes(range(256)), "a*ключ\udcff": b"3"}
        records = {"": b"1", "a": b"2", "a_": b"4", "b" * 1000: b"5", **wanted}
        records |= {f"other {n}": b"" for n in range(others)}
        assert await store.write_records(space, Change(put=records))
        found = await store.read_records(space, ["a", "missing", "", "a*"])
        assert found.values == {"a": b"2", "": b"1", "a*": b""}
        assert abs(found.now - time.time()) < 300
        assert (await store.read_records(space, prefix="a*")).values == wanted
        assert (await store.read_records(space)).values == records
        assert (await store.read_records(space, [])).values == {}
        assert (await store.read_records(other)).values == {}
        assert await store.write_records(space, Change(delete=[*records, "missing"]))
        assert (await store.read_records(space)).values == {}

    async def test_a_write_does_all_or_nothing(self, store: Any, topic: str) -> None:
        await store.write_records(topic, Change(put={"a": b"1", "empty": b""}))

        async def write(number: int, **expect: bytes | None) -> Any:
            messages = numbered(2, start=number)
            change = Change(expect=expect, put={"b": b"2"}, delete=["a"], publish=messages)
            return await store.write_records(topic, change)

        assert not await write(10, a=b"2")
        assert not await write(20, a=b"1", empty=None)
        assert not await write(30, b=b"")
        assert (await store.read_records(topic)).values == {"a": b"1", "empty": b""}
        assert await write(0, a=b"1", empty=b"", b=None)
        assert (await store.read_records(topic)).values == {"b": b"2", "empty": b""}
        async with store.subscribe(topic, group="g") as subscription:
            assert numbers(await self._fetch(subscription, 2)) == [0, 1]
            await self._assert_silent(subscription)

    async def test_a_write_can_publish_a_delayed_message(self, store: Any, topic: str) -> None:
        require(store, DelaysMessages)
        messages = [Message("0", delay=0.05), Message("1", delay=3600), Message("2")]
        assert await store.write_records(topic, Change(publish=messages))
        assert numbers(await self._drain(store, topic, 2)) == [0, 2]
        assert await store.count_delayed(topic) == 1

    async def test_each_record_expires_by_its_own_ttl(self, store: Store, topic: str) -> None:
        await store.write_records(topic, Change(put={"long": b"", "brief": b""}, ttl=3600))
        await store.write_records(topic, Change(put={"for ever": b""}))
        await store.write_records(topic, Change(put={"brief": b""}, ttl=0.05))
        await anyio.sleep(0.06)
        assert (await store.read_records(topic)).values.keys() == {"long", "for ever"}
        assert (await store.read_records(topic, ["brief"])).values == {}
        assert await store.write_records(topic, Change(expect={"brief": None}))

    async def test_concurrent_writers_lose_no_update(
        self, store: Store, new_topic: NewTopic
    ) -> None:
        async def increment(space: str) -> None:
            while True:
                old = (await store.read_records(space, ["n"])).values.get("n")
                change = Change(expect={"n": old}, put={"n": b"%d" % (int(old or 0) + 1)})
                if await store.write_records(space, change):
                    return

        spaces = [await new_topic() for _ in range(5)]
        async with task_group() as tasks:
            for space in spaces * 10:
                tasks.start_soon(increment, space)
        assert [(await store.read_records(s)).values for s in spaces] == [{"n": b"10"}] * 5

    async def test_concurrent_reservations_keep_to_the_limit(
        self, store: Store, topic: str
    ) -> None:
        waits = []

        async def reserve() -> None:
            uses = [Use("wide", 1000, 3600, 1, 3600), Use("narrow", 20, 3600, 2, 3600)]
            waits.append((await store.reserve(topic, Reservation(uses))).wait)

        async with task_group() as tasks:
            for _ in range(50):
                tasks.start_soon(reserve)
        assert [round(wait / 3600) for wait in sorted(waits)] == [0] * 10 + [1] * 40
        rest = Reservation([Use("wide", 1000, 3600, 990, 3600)])
        assert not (await store.reserve(topic, rest)).wait

    @pytest.mark.parametrize("period", [0.05, 3600])
    async def test_a_reservation_does_what_apply_does(
        self, store: Store, topic: str, period: float
    ) -> None:
        rng, values, granted = random.Random(1), dict[str, bytes](), list[Use]()
        for _ in range(200):
            uses = [_random_use(rng, key, period) for key in rng.sample("abc", rng.randint(1, 2))]
            if granted and rng.random() < 0.4:
                use = granted.pop(rng.randrange(len(granted)))
                uses = [use._replace(limit=None, amount=-use.amount, spacing=-use.spacing)]
            rank = rng.choice([0, 1.5, 1.5, 1.5])
            reservation = Reservation(uses, rank, rank, rng.choice([0, 0, 1e6]))
            verdict = await store.reserve(topic, reservation)
            expected, changed = reservation.apply(values, verdict.now)
            assert verdict.key == expected.key
            assert verdict.wait == pytest.approx(expected.wait)
            values |= {key: value for key, (value, _) in changed.items()}
            if not verdict.wait:
                granted += [use._replace(since=verdict.now) for use in uses if use.amount > 0]


def _random_use(rng: random.Random, key: str, period: float) -> Use:
    amount, lasts = rng.randint(1, 4), period * rng.choice([1, 1, 2])
    spacing, ahead = rng.choice([0, period / 10]), rng.choice([0, period / 7])
    return Use(key, 10, period, amount, lasts, None, rng.randint(0, 1), spacing, ahead)
