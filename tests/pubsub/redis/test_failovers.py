"""The primary changes: behind one address, or under Sentinel."""

import asyncio
import traceback
from contextlib import suppress
from itertools import count

import anyio
import pytest
import redis.asyncio

from headrace import BrokerError, Message, PublishError, Router
from headrace.jobs import JobQueue
from headrace.pubsub.redis import RedisPubSub
from tests.support.availability import or_skip
from tests.support.messages import numbered
from tests.support.proxy import Proxy
from tests.support.redis_cluster import client_of
from tests.support.redis_sentinel import replicated, sentinel_for, wait_for_replicas
from tests.support.redis_server import RedisServer
from tests.support.waiting import drained, until

pytestmark = pytest.mark.anyio


@pytest.fixture
def one_address():
    """A URL, and a function that swaps the roles behind it but leaves connections open."""
    with or_skip(), replicated() as (old, new), Proxy(old.port) as proxy:

        def fail_over():
            wait_for_replicas(old)
            client_of(new).replicaof("NO", "ONE")
            proxy.lead_to(new.port)
            client_of(old).replicaof("127.0.0.1", new.port)
            return client_of(new)

        yield f"redis://127.0.0.1:{proxy.port}", fail_over


def primary_of(sentinel, name="main", **options):
    return redis.asyncio.Sentinel([("127.0.0.1", sentinel.port)], **options).master_for(name)


async def test_a_publish_that_meets_a_former_primary_reconnects(one_address, topic):
    url, fail_over = one_address
    async with RedisPubSub(url) as bus:
        await bus.publish(topic, Message())
        new = fail_over()
        await bus.publish(topic, Message())
    assert new.xlen(topic) == 2


async def test_a_handler_and_a_job_queue_follow_a_failover_behind_one_address(one_address, topic):
    url, fail_over = one_address
    router, jobs = Router("r", bus := RedisPubSub(url)), JobQueue(topic, bus, redis=url)
    jobs.worker(router)(lambda number: number + 1)
    async with router:
        assert await jobs.result(await jobs.submit(1)) == 2
        await drained(bus, topic, f"{topic}.workers")
        fail_over()
        with anyio.fail_after(60):
            assert await jobs.result(await jobs.submit(2)) == 3
    await jobs.aclose()


async def test_an_address_that_leads_only_to_a_replica_is_a_clear_error(topic):
    with or_skip(), replicated() as (_, replica):
        async with RedisPubSub(replica.url) as bus:
            with pytest.raises(PublishError, match="READONLY"):
                await bus.publish(topic, Message())


async def test_a_planned_sentinel_failover_is_followed_at_once(topic, service):
    confirmed, seen = [], set()

    async def func(number: int):
        seen.add(number)

    async def keep_publishing():
        for number in count():
            with suppress(PublishError):
                await bus.publish(topic, Message(str(number)))
                confirmed.append(number)
            await anyio.sleep(0.005)

    def stored_on(node):
        return {int(fields[b"payload"]) for _, fields in client_of(node).xrange(topic)}

    with or_skip(), replicated(2) as nodes, sentinel_for(nodes, 30_000) as sentinel:
        admin = client_of(sentinel)
        async with RedisPubSub(primary_of(sentinel)) as bus, service(bus, func):
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(keep_publishing)
                await until(lambda: seen and any(c["sub"] != "0" for c in admin.client_list()))
                admin.execute_command("SENTINEL", "FAILOVER", "main")
                await until(lambda: admin.sentinel_master("main")["port"] != nodes[0].port)
                [new] = [n for n in nodes if n.port == admin.sentinel_master("main")["port"]]
                so_far = len(confirmed)
                await until(lambda: len(confirmed) > so_far + 20)
                tasks.cancel_scope.cancel()
            # If this process stalls, a publish may get ahead of Sentinel's warning.
            assert len(set(confirmed) - stored_on(new)) <= 1
            await until(lambda: seen >= stored_on(new))


async def test_a_sentinel_failover_loses_nothing_that_the_replica_had(topic, service):
    seen, failed_over = [], anyio.Event()

    async def func(number: int):
        if number == 50:
            await failed_over.wait()
        seen.append(number)

    with or_skip(), replicated() as nodes, sentinel_for(nodes, 1000) as sentinel:
        async with RedisPubSub(primary_of(sentinel)) as bus, service(bus, func) as router:
            await bus.publish(topic, *numbered(200, keys=1))
            await until(lambda: len(seen) == 50)
            wait_for_replicas(nodes[0])
            nodes[0].kill()
            failed_over.set()
            await until(lambda: router.handlers["h"].state == "reconnecting")
            await until(lambda: router.handlers["h"].state == "running", timeout=60)
            await bus.publish(topic, *numbered(100, 200, keys=1))
            await drained(bus, topic, "g", timeout=60)
    assert sorted(set(seen)) == list(range(300))


def test_a_sentinel_client_serves_one_event_loop_after_another(topic):
    with or_skip(), replicated(0) as nodes, sentinel_for(nodes, 30_000) as sentinel:
        bus = RedisPubSub(primary_of(sentinel))
        for _ in range(2):
            asyncio.run(bus.publish(topic, Message()))
        assert client_of(nodes[0]).xlen(topic) == 2


@pytest.mark.parametrize(
    ("password", "fault"), [("hunter2", "no Sentinel"), ("hunter2x", "refused the login")]
)
async def test_a_sentinel_that_names_no_primary_does_not_leak_its_password(
    tmp_path, password, fault
):
    config = tmp_path / "sentinel.conf"
    with or_skip(), RedisServer() as primary:
        config.write_text(f"sentinel monitor main 127.0.0.1 {primary.port} 1\n")
        with RedisServer(sentinel_config=config, password="hunter2") as sentinel:
            client = primary_of(sentinel, "other", sentinel_kwargs={"password": password})
            async with RedisPubSub(client) as bus:
                with pytest.raises(BrokerError, match=fault) as caught:
                    await bus.check_connection()
    assert "hunter2" not in "".join(traceback.format_exception(caught.value))
