"""A three-node Cluster."""

from contextlib import ExitStack

import anyio
import pytest
import redis
import redis.asyncio

from headrace import Message, PublishError, Router
from headrace.jobs import JobQueue
from headrace.middlewares import Deduplicate, Throttle
from headrace.pubsub.memory import MemoryPubSub
from headrace.pubsub.redis import RedisPubSub
from tests.support.availability import or_skip
from tests.support.messages import numbered
from tests.support.proxy import Proxy
from tests.support.redis_cluster import Migration, client_of, redis_cluster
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
    seen = []
    async with RedisPubSub(cluster[0].url) as bus, service(bus, collecting(seen)):
        await bus.publish(topic, *numbered(100, keys=1))
        move = Migration(cluster, topic)
        move.carry()
        await bus.publish(topic, *numbered(100, 100, keys=1))
        move.finish()
        await bus.publish(topic, *numbered(100, 200, keys=1))
        await drained(bus, topic, "g")
    assert seen == list(range(300))


async def test_on_a_cluster_atomic_needs_one_hash_tag_and_says_so(cluster, topic, logs):
    async def relay(message):
        return message.payload

    async with RedisPubSub(cluster[0].url) as bus:
        router, source = Router("r", bus), f"{{a}}{topic}"
        for tag in "ab":
            router.add_handler(tag, relay, topic=source, publish_to=f"{{{tag}}}out", atomic=True)
        async with router:
            await bus.publish(source, Message())
            await drained(bus, source, "r.a")
            await until(lambda: any("one hash tag" in line.get("error", "") for line in logs))


async def test_jobs_run_on_a_cluster(cluster, topic):
    router = Router("r", bus := RedisPubSub(cluster[1].url))
    jobs = JobQueue(topic, bus)
    jobs.worker(router)(lambda number: number + 1)
    async with router:
        assert await jobs.result(await jobs.submit(1)) == 2


async def test_a_job_queue_moves_between_nodes_in_the_middle_of_its_use(cluster, topic):
    router, jobs = Router("r", bus := RedisPubSub(cluster[0].url, timeout=60)), JobQueue(topic, bus)
    jobs.worker(router)(lambda number: number + 1)
    ids = [await jobs.submit(number) for number in range(10)]
    await bus.publish(topic, Message("0"))  # A migration finds the slot by this key.

    async def use():
        assert (await jobs.status(ids[0])).state == "queued"
        ids.append(await jobs.submit(10))

    move = Migration(cluster, topic)
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(use)
        for _ in range(2):  # once with every key at the source, and once with half of them
            refusals = move.refusals()
            await until(lambda: move.refusals() > refusals)  # noqa: B023
            move.carry(7)
        move.carry()
        move.finish()
    async with router:
        assert [await jobs.result(job_id) for job_id in ids] == list(range(1, 12))


async def test_middlewares_keep_their_state_on_a_cluster(cluster, topic):
    seen, url = [], cluster[0].url
    middlewares = [Deduplicate(redis=url), Throttle(1000, redis=url, name=topic)]
    router = Router("r", bus := MemoryPubSub())
    router.add_handler("h", collecting(seen), topic=topic, middlewares=middlewares)
    async with router:
        await bus.publish(topic, *[Message(str(n), uuid=str(n)) for n in [*range(60)] * 2])
        await bus.join()
    assert sorted(seen) == list(range(60))
    assert any(client_of(node).keys("headrace:store:*") for node in cluster)


async def test_address_remap_is_honoured_also_in_a_redirection(cluster, topic):
    with ExitStack() as stack:
        proxies = {node.port: stack.enter_context(Proxy(node.port)) for node in cluster}
        client = redis.asyncio.RedisCluster(
            "127.0.0.1",
            proxies[cluster[0].port].port,
            address_remap=lambda address: (address[0], proxies[address[1]].port),
        )
        async with RedisPubSub(client) as bus:

            async def goes_through_the_proxy_of(node):
                proxies[node.get_connection_kwargs()["port"]].drop_reply_to(b"marked")
                with pytest.raises(PublishError, match="cannot be reached"):
                    await bus.publish(topic, Message("marked"))

            await bus.publish(topic, Message())
            move = Migration(cluster, topic)
            await goes_through_the_proxy_of(move.source)
            move.carry()
            await bus.publish(topic, Message())
            await goes_through_the_proxy_of(move.target)
            move.finish()
            await goes_through_the_proxy_of(move.target)
    assert move.target.xlen(topic) == 5
