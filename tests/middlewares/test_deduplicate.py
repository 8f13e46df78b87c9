import anyio
import pytest
from redis.asyncio import Redis

from headrace import Message, PublishError, Reject
from headrace.middlewares import Deduplicate, PoisonQueue, Retry, Throttle
from headrace.pubsub.memory import MemoryPubSub
from tests.middlewares.functions import AT_ONCE, Flaky
from tests.middlewares.service import Service
from tests.support.redis_cluster import client_of
from tests.support.waiting import drained, lines, until

pytestmark = pytest.mark.anyio


@pytest.fixture
def message(topic):
    return Message("x", uuid=topic)


async def test_a_redelivery_is_handled_and_only_a_copy_after_success_is_dropped(
    service, state, message
):
    func = Flaky(1)
    handler = service.add(func, Deduplicate(**state))
    async with service.router:
        await service.settle(message)
        await service.settle(message)
    assert [call.attempt for call in func.calls] == [1, 2]
    assert handler.stats().acked == 2


async def test_each_of_two_handlers_handles_the_message_once(service, state, message):
    first, second = Flaky(0), Flaky(0)
    service.router.add_middleware(Deduplicate(**state))
    service.add(first, name="first")
    service.add(second, name="second")
    await service.run(message, message)
    assert (len(first.calls), len(second.calls)) == (1, 1)


@pytest.mark.parametrize("order", [1, -1], ids=["outside PoisonQueue", "inside PoisonQueue"])
async def test_a_poisoned_message_that_is_requeued_is_handled(service, state, message, order):
    func = Flaky(1, Reject())
    handler = service.add(
        func, *[Deduplicate(**state), PoisonQueue("poison", max_attempts=1)][::order]
    )
    async with service.router:
        await service.send(message)
        await until(lambda: handler.stats().acked)
        await service.settle(*service.bus.messages("poison"))
    assert len(func.calls) == 2


async def test_a_copy_in_mid_flight_waits_for_the_outcome(service, state, message):
    calls = []

    async def slow(message):
        calls.append(message)
        await until(lambda: handler.stats().nacked)

    handler = service.add(
        slow, PoisonQueue("poison", max_attempts=1), Deduplicate(**state), concurrency=2
    )
    await service.run(message, message)
    assert len(calls) == 1
    assert not service.payloads("poison")


async def test_a_message_whose_output_was_not_stored_is_handled_again(service, state, message):
    class FailsOnce(MemoryPubSub):
        async def publish(self, topic, *messages):
            self.publish = super().publish
            raise PublishError("down")

    async def answer(message):
        return "answer"

    service.add(answer, Deduplicate(**state), publisher=(out := FailsOnce()))
    await service.run(message)
    assert len(out.messages("out")) == 1


async def test_a_retry_in_place_is_no_copy(service, state, message):
    handler = service.add(Flaky(2), Retry(2, backoff=AT_ONCE), Deduplicate(**state))
    await service.run(message)
    assert handler.stats().nacked == 0


async def test_a_key_of_ones_own_decides_and_none_lets_pass(service):
    func = Flaky(0)
    service.add(func, Deduplicate(key=lambda message: message.payload or None))
    await service.run("a", "b", "a", "", "")
    assert func.payloads == ["a", "b", "", ""]


async def test_a_key_is_forgotten_after_its_ttl(service, state, message):
    func = Flaky(0)
    service.add(func, Deduplicate(0.02, **state))
    async with service.router:
        await service.settle(message)
        await anyio.sleep(0.03)
        await service.settle(message)
    assert len(func.calls) == 2


async def test_its_memory_is_bounded(service, logs, monkeypatch):
    monkeypatch.setattr("headrace.middlewares._ledgers._CAPACITY", 2)
    func = Flaky(0)
    service.add(func, Deduplicate())
    async with service.router:
        for name in "abcca":
            await service.settle(Message(name, uuid=name))
    assert func.payloads == list("abca")
    assert lines(logs, "Deduplicate is full")


@pytest.mark.parametrize(("group", "calls"), [("shared", 1), (None, 2)])
async def test_replicas_share_what_a_group_did_but_not_a_broadcast(
    logs, redis_url, message, group, calls
):
    func, deduplicate = Flaky(0), Deduplicate(redis=redis_url)
    for replica in (Service(), Service()):
        replica.add(func, deduplicate, group=group)
        await replica.run(message)
    assert len(func.calls) == calls


async def test_a_claim_outlives_its_lease_while_the_call_runs(
    service, redis_url, message, monkeypatch
):
    monkeypatch.setattr("headrace.middlewares._ledgers._LEASE", 1.5)
    rival, func, began = Service(), Flaky(0), anyio.Event()

    async def slow(message):
        began.set()
        await anyio.sleep(2)

    service.add(slow, Deduplicate(redis=redis_url))
    rival.add(func, Deduplicate(redis=redis_url))
    async with service.router:
        await service.send(message)
        await began.wait()
        await rival.run(message)
    assert not func.calls


async def test_a_client_of_ones_own_is_used_and_left_open(service, own_redis, message):
    async with Redis.from_url(own_redis.url, decode_responses=True) as client:
        service.add(func := Flaky(0), Deduplicate(redis=client))
        await service.run(message, message)
        [key] = await client.keys()
        assert key.startswith("headrace:store:v1:{headrace:deduplicate:v1:")
        assert (await client.hget(key, "")).endswith("done")
        assert 3000 < await client.ttl(key) <= 3600
    assert len(func.calls) == 1


async def test_while_its_redis_is_down_messages_wait(service, own_redis, logs, message):
    func = Flaky(0)
    handler = service.add(func, Deduplicate(redis=own_redis.url))
    async with service.router:
        await service.settle(message)
        own_redis.kill()
        await service.send(message, "new")
        await until(lambda: lines(logs, "Deduplicate is waiting for its store"))
        assert handler.stats().acked == 1
        await anyio.to_thread.run_sync(own_redis.start)
        await drained(service.bus, "in", "app.work")
    assert func.payloads == ["x", "new"]


async def test_a_close_does_not_wait_for_a_redis_that_is_down(service, own_redis, logs):
    async def cut_off(message):
        own_redis.kill()

    handler = service.add(cut_off, Deduplicate(redis=own_redis.url))
    async with service.router:
        await service.send("handled", "waiting")
        await until(lambda: lines(logs, "waiting for its store"))
    assert handler.stats().acked == 1


async def test_a_full_redis_does_not_stop_a_backlog_from_draining(service, own_redis, message):
    client_of(own_redis).config_set("maxmemory", 1)
    url = own_redis.url
    service.add(func := Flaky(0), Deduplicate(store=url), Throttle(1000, store=url))
    await service.run(message, message)
    assert len(func.calls) == 1
