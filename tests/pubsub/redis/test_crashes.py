"""The orders service, as real processes that are killed in mid-run."""

import json
import random
import signal
import subprocess
import sys
from collections import Counter, defaultdict
from contextlib import contextmanager

import anyio
import pytest
import redis

from examples.orders import Order
from headrace import Message
from headrace.pubsub.redis import RedisPubSub
from tests.support.waiting import drained, until

pytestmark = pytest.mark.anyio

ORDERS = 6000

SERVICE = """
import sys, anyio
from examples.orders import invoice
from headrace import Router
from headrace.plugins import SignalsHandler
from headrace.pubsub import from_url

router = Router("billing", from_url(sys.argv[1], lease=1.5))
router.add_plugin(SignalsHandler())
router.add_handler("invoice", invoice, topic="orders", publish_to="invoices", concurrency=32,
                   atomic=sys.argv[2] == "True")
anyio.run(router.run)
"""


@contextmanager
def worker(server, atomic=False):
    with subprocess.Popen([sys.executable, "-c", SERVICE, server.url, str(atomic)]) as process:
        try:
            yield process
        finally:
            process.kill()


@pytest.fixture
async def bus(own_redis):
    async with RedisPubSub(own_redis.url) as bus:
        orders = [Order(n, f"customer-{n % 200}", 100) for n in range(ORDERS)]
        await bus.publish("orders", *(Message.of(order, key=order.customer) for order in orders))
        yield bus


async def progress(server, count):
    client = redis.from_url(server.url)
    goal = client.xlen("invoices") + count
    await until(lambda: client.xlen("invoices") >= goal)


def invoices(server):
    entries = redis.from_url(server.url).xrange("invoices")
    return [(f[b"_watermill_message_uuid"], json.loads(f[b"payload"])) for _, f in entries]


@pytest.mark.parametrize("atomic", [False, True])
async def test_killing_the_worker_and_redis_loses_nothing(own_redis, bus, atomic):
    dice = random.Random(2)
    for _ in range(6):
        with worker(own_redis, atomic):
            await progress(own_redis, dice.randrange(50, 400))
    with worker(own_redis, atomic):
        await progress(own_redis, 100)
        own_redis.kill()
        await anyio.to_thread.run_sync(own_redis.start)
        await drained(bus, "orders", "billing.invoice", timeout=60)
    stored = invoices(own_redis)
    copies = Counter(invoice["order_id"] for _, invoice in stored)
    print(f"lost: {ORDERS - len(copies)}, duplicates: {len(stored) - len(copies)}")
    assert sorted(copies) == list(range(ORDERS))
    assert len({uuid for uuid, _ in stored}) == ORDERS
    assert not atomic or len(stored) == ORDERS


async def test_graceful_restarts_neither_repeat_nor_reorder(own_redis, bus):
    for _ in range(4):
        with worker(own_redis) as process:
            await progress(own_redis, 300)
            process.send_signal(signal.SIGTERM)
            assert process.wait(30) == 0
    with worker(own_redis):
        await drained(bus, "orders", "billing.invoice", timeout=60)
    by_customer = defaultdict(list)
    for _, invoice in invoices(own_redis):
        by_customer[invoice["customer"]].append(invoice["order_id"])
    assert by_customer == {f"customer-{n}": list(range(n, ORDERS, 200)) for n in range(200)}
