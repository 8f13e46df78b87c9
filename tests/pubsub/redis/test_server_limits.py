"""What some servers cannot do."""

import re
from shutil import which

import anyio
import pytest

from headrace import BrokerError, Router
from headrace.jobs import JobQueue
from headrace.middlewares import Deduplicate, Throttle
from headrace.pubsub.redis import RedisPubSub
from tests.support.availability import or_skip
from tests.support.messages import numbered
from tests.support.redis_cluster import client_of
from tests.support.redis_server import OldRedisServer, RedisServer
from tests.support.waiting import drained

pytestmark = pytest.mark.anyio


async def ignore(message): ...


def length_of(logged):
    """The slow log keeps a command's first 31 words, and counts the rest."""
    more = re.fullmatch(rb"\.\.\. \((\d+) more arguments\)", logged[-1])
    return len(logged) + (int(more[1]) - 1 if more else 0)


async def test_no_command_has_more_than_3999_arguments(topic):
    log_all = ("--slowlog-log-slower-than", 0, "--slowlog-max-len", 1_000_000)
    with or_skip(), RedisServer(*log_all) as server:
        router, jobs = Router("r", bus := RedisPubSub(server.url)), JobQueue("q", bus)
        shared = [Deduplicate(redis=server.url), Throttle(100_000, redis=server.url)]
        router.add_handler("shared", ignore, topic="few", middlewares=shared)
        router.add_handler("copy", lambda m: m.payload, topic=topic, publish_to="out", atomic=True)
        await bus.publish("few", *numbered(10))
        for size in (998, 999, 1000, 2000):
            await bus.publish(topic, *numbered(size, keys=size))
        async with anyio.create_task_group() as tasks:
            for number in range(1000):
                tasks.start_soon(jobs.submit, number)
        async with router:
            await drained(bus, topic, "r.copy", timeout=60)
            await drained(bus, "few", "r.shared")
        log = client_of(server).execute_command("SLOWLOG", "GET", -1)
    assert 100 < max(length_of(entry[3]) for entry in log) <= 3999


@pytest.mark.skipif(not which("micromamba"), reason="Redis 6.2 comes from conda-forge")
async def test_redis_6_is_refused_at_start_by_name(service):
    with or_skip(), OldRedisServer() as server:
        async with RedisPubSub(server.url) as bus:
            with pytest.raises(BrokerError, match=rf"{server.port} .* older than Redis 7"):
                await service(bus, ignore).run()
