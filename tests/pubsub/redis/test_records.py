"""Writes of many records at once, as a spool makes them."""

import anyio
import pytest
import redis

from headrace.backend import Change
from headrace.pubsub import from_url

pytestmark = pytest.mark.anyio


def records(name, count):
    return {f"{name}{number}": b"%d" % number for number in range(count)}


@pytest.mark.parametrize("count", [500, 501, 9000])
async def test_a_write_may_have_more_records_than_fit_one_command(redis_url, topic, count):
    async with from_url(redis_url) as store:
        for name in "ab":
            new = records(name, count)
            assert await store.write_records(topic, Change(expect=dict.fromkeys(new), put=new))
            assert (await store.read_records(topic, prefix=name)).values == new
        assert await store.write_records(topic, Change(expect=new))
        assert not await store.write_records(topic, Change(expect=new | {f"b{count - 1}": None}))


async def test_large_writes_delete_expired_records_faster_than_they_add_others(redis_url, topic):
    async with from_url(redis_url) as store:
        await store.write_records(topic, Change(put={"lasting": b""}))
        await store.write_records(topic, Change(put=records("old", 3000), ttl=0.01))
        await anyio.sleep(0.02)
        for name in "abcde":
            await store.write_records(topic, Change(put=records(name, 100)))
    with redis.from_url(redis_url) as client:
        [index] = client.keys(f"headrace:store:*{topic}:index")
        assert client.zcard(index) == client.hlen(index.removesuffix(b":index")) < 2500
