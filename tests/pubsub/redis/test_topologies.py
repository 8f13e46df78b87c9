"""A three-node Cluster, and a Sentinel failover."""

from contextlib import ExitStack

import anyio
import pytest
import redis
import redis.asyncio
from redis.crc import key_slot

from headrace import Message, Router
from headrace.jobs import JobQueue
from headrace.pubsub.redis import RedisPubSub
from tests.support.availability import or_skip
from tests.support.messages import numbered
from tests.support.redis_cluster import client_of, redis_cluster, wait_until
from tests.support.redis_server import RedisServer
from tests.support.waiting import drained, until

pytestmark = pytest.mark.anyio


@pytest.fixture(scope="module")
def cluster():
    with or_skip(), redis_cluster() as nodes:
        yield nodes


def collecting(seen):
    async def collect(number: int):
        seen.append(number)

    return collect


@pytest.mark.parametrize("given", ["url", "client"])
async def test_one_node_leads_to_the_topics_on_all_three(cluster, topic, given):
    entry = (
        cluster[0].url if given == "url" else redis.asyncio.RedisCluster.from_url(cluster[0].url)
    )
    topics = [f"{{{n}}}{topic}" for n in range(12)]
    async with RedisPubSub(entry) as bus:
        router, seen = Router("r", bus), []
        for name in topics:
            router.add_handler(name, collecting(seen), topic=name)
            await bus.publish(name, Message("1"))
        async with router:
            await until(lambda: len(seen) == 12)
            assert set(topics) <= set(await bus.topics())
    assert all(client_of(node).keys(f"*{topic}") for node in cluster)


async def test_a_topic_moves_between_nodes_under_a_running_handler(cluster, topic, service):
    slot, seen = key_slot(topic.encode()), []
    clients = [client_of(node) for node in cluster]
    async with RedisPubSub(cluster[0].url) as bus, service(bus, collecting(seen)):
        await bus.publish(topic, *numbered(100, keys=1))
        source = next(client for client in clients if client.keys(topic))
        target = next(client for client in clients if client is not source)
        source_id, target_id = (c.execute_command("CLUSTER MYID") for c in (source, target))
        target.execute_command("CLUSTER SETSLOT", slot, "IMPORTING", source_id)
        source.execute_command("CLUSTER SETSLOT", slot, "MIGRATING", target_id)
        keys = source.execute_command("CLUSTER GETKEYSINSLOT", slot, 100)
        source.migrate("127.0.0.1", target.get_connection_kwargs()["port"], keys, 0, 5000)
        await bus.publish(topic, *numbered(100, 100, keys=1))
        for client in (target, source):
            client.execute_command("CLUSTER SETSLOT", slot, "NODE", target_id)
        await bus.publish(topic, *numbered(100, 200, keys=1))
        await drained(bus, topic, "g")
    assert seen == list(range(300))


async def test_on_a_cluster_atomic_needs_one_hash_tag_and_says_so(cluster, topic):
    errors = []

    async def relay(message):
        errors.append(str(message.last_error))
        return message.payload

    async with RedisPubSub(cluster[0].url) as bus:
        router, source = Router("r", bus), f"{{a}}{topic}"
        for tag in "ab":
            router.add_handler(tag, relay, topic=source, publish_to=f"{{{tag}}}out", atomic=True)
        async with router:
            await bus.publish(source, Message())
            await drained(bus, source, "r.a")
            await until(lambda: any("one hash tag" in error for error in errors))


async def test_jobs_run_on_a_cluster(cluster, topic):
    router = Router("r", bus := RedisPubSub(cluster[1].url))
    jobs = JobQueue(topic, bus)
    jobs.worker(router)(lambda number: number + 1)
    async with router:
        assert await jobs.result(await jobs.submit(1)) == 2


async def test_a_sentinel_failover_loses_nothing_that_the_replica_had(topic, service, tmp_path):
    with or_skip(), ExitStack() as servers:
        primary = servers.enter_context(RedisServer("--repl-diskless-sync-delay", 0))
        servers.enter_context(RedisServer("--replicaof", "127.0.0.1", primary.port))
        old = client_of(primary)
        wait_until(lambda: old.info("replication").get("slave0", {}).get("state") == "online")
        (config := tmp_path / "sentinel.conf").write_text(
            f"sentinel monitor main 127.0.0.1 {primary.port} 1\n"
            "sentinel down-after-milliseconds main 1000\n"
            "sentinel failover-timeout main 3000\n"
        )
        sentinel = servers.enter_context(RedisServer(sentinel_config=config))
        watcher = client_of(sentinel)
        wait_until(
            lambda: [r["master-link-status"] for r in watcher.sentinel_slaves("main")] == ["ok"]
        )

        client = redis.asyncio.Sentinel([("127.0.0.1", sentinel.port)]).master_for("main")
        seen, failed_over = [], anyio.Event()

        async def func(number: int):
            if number == 50:
                await failed_over.wait()
            seen.append(number)

        async with RedisPubSub(client) as bus, service(bus, func) as router:
            await bus.publish(topic, *numbered(200, keys=1))
            await until(lambda: len(seen) == 50)
            old.set("marker", 1)
            assert old.wait(1, 20_000) == 1
            primary.kill()
            failed_over.set()
            await until(lambda: router.handlers["h"].state == "reconnecting")
            await until(lambda: router.handlers["h"].state == "running", timeout=60)
            await bus.publish(topic, *numbered(100, 200, keys=1))
            await drained(bus, topic, "g")
    assert sorted(set(seen)) == list(range(300))
