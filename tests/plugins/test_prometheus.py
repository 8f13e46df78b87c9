import socket
import time

import anyio
import httpx
import pytest
from prometheus_client import CollectorRegistry
from prometheus_client.parser import text_string_to_metric_families

from headrace import HeadraceError, Message, RetryLater, Router
from headrace.middlewares import PoisonQueue, Retry
from headrace.plugins import Prometheus
from headrace.pubsub import from_url
from tests.middlewares.functions import AT_ONCE, Flaky
from tests.middlewares.service import Service
from tests.support.ports import free_port
from tests.support.waiting import until

pytestmark = pytest.mark.anyio


class Scraper:
    def __init__(self, router):
        self.port = free_port()
        router.add_plugin(Prometheus(self.port, CollectorRegistry(), backlog_interval=0.02))

    async def samples(self):
        async with httpx.AsyncClient(trust_env=False) as client:
            page = await client.get(f"http://127.0.0.1:{self.port}/metrics")
        return [s for family in text_string_to_metric_families(page.text) for s in family.samples]

    async def value(self, name, **labels):
        labels["handler_name"] = "work"
        found = [s.value for s in await self.samples() if (s.name, s.labels) == (name, labels)]
        return found[0] if found else None

    async def reaches(self, name, value):
        async def reached():
            return await self.value(name) == value

        await until(reached)


async def test_watermills_metrics_have_watermills_labels(service):
    async def second_time_lucky(message):
        assert message.attempt == 2
        return "done"

    value = Scraper(service.router).value
    service.add(second_time_lucky)
    async with service.router:
        await service.settle("x")
        assert await value("handler_execution_time_seconds_count", success="true") == 1
        assert await value("handler_execution_time_seconds_count", success="false") == 1
        publishes = {"publisher_name": "MemoryPubSub", "success": "true"}
        assert await value("publish_time_seconds_count", **publishes) == 1
        for outcome in ("acked", "nacked"):
            labels = {"subscriber_name": "MemoryPubSub", "acked": outcome}
            assert await value("subscriber_messages_received_total", **labels) == 1


async def test_retries_and_poisonings_are_counted_from_zero(service):
    service.router.add_middleware(PoisonQueue("poison", max_attempts=2), Retry(2, backoff=AT_ONCE))
    value = Scraper(service.router).value
    service.add(Flaky())
    async with service.router:
        assert await value("headrace_messages_poisoned_total") == 0
        await service.settle("x")
        assert await value("headrace_messages_poisoned_total") == 1
        assert await value("headrace_message_retries_count") == 1
        assert await value("headrace_message_retries_sum") == 5
        assert await value("headrace_queue_time_seconds_count") == 1
        assert await value("handler_execution_time_seconds_count", success="true") == 0


async def test_the_queue_and_the_running_calls_are_shown(service):
    finish = anyio.Event()

    async def slow(message):
        await finish.wait()

    scraper = Scraper(service.router)
    service.add(slow, concurrency=2)
    await service.send(*"abcde")
    await anyio.sleep(0.02)
    async with service.router:
        await scraper.reaches("headrace_calls_running", 2)
        await scraper.reaches("headrace_queue_length", 5)
        assert await scraper.value("headrace_queue_oldest_age_seconds") >= 0.02
        finish.set()
        await scraper.reaches("headrace_queue_length", 0)
        assert await scraper.value("headrace_calls_running") == 0
        assert await scraper.value("headrace_queue_time_seconds_sum") >= 5 * 0.02


async def test_messages_that_wait_in_the_broker_are_shown(service):
    async def put_off(message):
        raise RetryLater(3600)

    scraper = Scraper(service.router)
    service.add(put_off)
    await service.send(*"abc")
    async with service.router:
        await scraper.reaches("headrace_queue_set_aside", 3)
        await service.bus.publish("in", Message(delay=60))
        await scraper.reaches("headrace_delayed_messages", 1)
        assert await scraper.value("headrace_queue_length") == 3
        assert await scraper.value("headrace_handler_blocked") == 0


async def test_a_blocked_loop_shows_as_lag(service):
    async def lag():
        [total] = [s for s in await scraper.samples() if s.name == "headrace_loop_lag_seconds_sum"]
        return total.value >= 0.15

    scraper = Scraper(service.router)
    service.add(Flaky(0))
    async with service.router:
        time.sleep(0.3)
        await until(lag)


async def test_a_queue_length_that_cannot_be_read_is_absent_not_stale(own_redis, logs):
    router = Router("app", from_url(own_redis.url))
    scraper = Scraper(router)
    router.add_handler("work", Flaky(0), topic="in")
    async with router:
        await scraper.reaches("headrace_queue_length", 0)
        own_redis.kill()
        await scraper.reaches("headrace_queue_length", None)
        await anyio.to_thread.run_sync(own_redis.start)
        await scraper.reaches("headrace_queue_length", 0)


async def test_routers_can_share_a_registry(logs):
    registry = CollectorRegistry()
    for service in (Service(), Service()):
        service.router.add_plugin(Prometheus(registry=registry))
        service.add(Flaky(0))
        await service.run("x")
    labels = {"handler_name": "work"}
    assert registry.get_sample_value("headrace_message_retries_count", labels) == 2
    assert registry.get_sample_value("headrace_calls_running", labels) is None


async def test_a_port_in_use_fails_the_start(service):
    with (
        socket.create_server(("127.0.0.1", Scraper(service.router).port)),
        pytest.raises(HeadraceError, match="Prometheus cannot listen"),
    ):
        await service.router.run()


async def test_a_closed_router_leaves_no_gauge(service):
    service.router.add_plugin(Prometheus(registry=(registry := CollectorRegistry())))
    service.add(Flaky(0))

    def gauges():
        return [s.name for f in registry.collect() if f.type == "gauge" for s in f.samples]

    async with service.router:
        await until(lambda: "headrace_queue_length" in gauges())
    assert gauges() == []
