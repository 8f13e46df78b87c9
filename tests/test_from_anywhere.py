"""Publishing from any thread or event loop, after a fork, and with no loop at all."""

import asyncio
import multiprocessing
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import anyio
import pytest
import redis

from headrace import Message, PublishError, Router, blocking
from headrace.jobs import JobQueue
from headrace.pubsub import from_url
from headrace.pubsub.telegram import TelegramPublisher
from headrace.pubsub.telegram.testing import FakeTelegram
from tests.support.messages import numbered, numbers
from tests.support.waiting import until

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork.*:DeprecationWarning")


@dataclass
class Request:
    number: int


@pytest.fixture(params=["memory", "redis", "kafka", "sqlite", "postgres"])
def bus(request):
    if (kind := request.param) == "memory":
        bus = from_url("memory://")
    else:
        options = {"create_topics": True} if kind == "kafka" else {}
        bus = from_url(request.getfixturevalue(f"{kind}_url"), **options)
    with blocking(bus):
        yield bus


def on(*backends):
    return pytest.mark.parametrize("bus", backends, indirect=True)


def in_threads(work):
    with ThreadPoolExecutor(4) as threads:
        return list(threads.map(work, range(4)))


def in_forks(work):
    fork = multiprocessing.get_context("fork")
    children = [fork.Process(target=work, args=[n], daemon=True) for n in range(4)]
    for child in children:
        child.start()
    for child in children:
        child.join(60)
    assert [child.exitcode for child in children] == [0] * 4


def in_new_loops(target, method):
    return lambda *args, **options: asyncio.run(getattr(target, method)(*args, **options))


def without_a_loop(target, method):
    return getattr(blocking(target), method)


ways = pytest.mark.parametrize("way", [in_new_loops, without_a_loop])


def stored(bus, topic):
    return sorted(n for batch in blocking(bus).history(topic) for n in numbers(batch))


@ways
@pytest.mark.anyio
async def test_a_router_gets_all_that_other_threads_publish(bus, topic, way):
    router, seen, publish = Router("test", bus, close_pubsubs=False), [], way(bus, "publish")

    @router.handler("h", topic=topic)
    async def note(number: int):
        seen.append(number)

    def work(thread):
        for message in numbered(10, thread * 10):
            publish(topic, message)

    async with router:
        await anyio.to_thread.run_sync(in_threads, work)
        await until(lambda: len(seen) >= 40)
    assert sorted(seen) == list(range(40))


@ways
@on("redis", "kafka", "sqlite", "postgres")
def test_a_parent_and_its_forked_children_all_publish(bus, topic, way):
    publish = way(bus, "publish")
    publish(topic, Message("4"))
    in_forks(lambda child: publish(topic, Message(str(child))))
    publish(topic, Message("5"))
    assert stored(bus, topic) == list(range(6))


FORKING = """
import os, sys
from headrace import Message, blocking
from headrace.pubsub import from_url

bus = blocking(from_url(sys.argv[1], **eval(sys.argv[3])))
bus.publish(sys.argv[2], Message("0"))
if not os.fork():
    bus.publish(sys.argv[2], Message("1"))
    sys.exit()
os.wait()
bus.publish(sys.argv[2], Message("2"))
"""


@on("redis", "kafka", "sqlite", "postgres")
def test_a_child_that_exits_normally_leaves_its_parents_connections_alone(bus, topic, request):
    kind = request.node.callspec.params["bus"]
    options = {"create_topics": True} if kind == "kafka" else {}
    url = request.getfixturevalue(f"{kind}_url")
    subprocess.run([sys.executable, "-c", FORKING, url, topic, repr(options)], check=True)
    assert stored(bus, topic) == [0, 1, 2]


def test_a_child_finds_no_lock_held_by_its_parents_threads():
    bus, done = from_url("memory://"), threading.Event()

    def keep_publishing():
        while not done.is_set():
            asyncio.run(bus.publish("busy", *numbered(200)))

    blocking(bus).publish("t", Message())
    with ThreadPoolExecutor(2) as threads:
        try:
            publishers = [threads.submit(keep_publishing) for _ in range(2)]
            for _ in range(3):
                in_forks(lambda _: blocking(bus).publish("t", Message()))
        finally:
            done.set()
    assert [publisher.exception() for publisher in publishers] == [None, None]


@on("redis", "sqlite", "postgres")
@pytest.mark.anyio
async def test_a_fork_under_a_running_router_leaves_its_connections_alone(bus, topic, logs):
    router, seen = Router("test", bus, close_pubsubs=False), []

    @router.handler("h", topic=topic)
    async def note(number: int):
        seen.append(number)

    async with router:
        in_forks(lambda child: blocking(bus).publish(topic, Message(str(child))))
        await bus.publish(topic, Message("4"))
        await until(lambda: len(seen) == 5)
    assert [line for line in logs if line["log_level"] != "info"] == []


@ways
def test_connections_do_not_pile_up(own_redis, way):
    with blocking(bus := from_url(own_redis.url)), redis.from_url(own_redis.url) as client:
        for message in numbered(30):
            way(bus, "publish")("t", message)
        assert client.info()["connected_clients"] <= 3
        if way is without_a_loop:
            assert client.info()["total_connections_received"] <= 3


@ways
@pytest.mark.parametrize(
    ("bus", "spread"),
    [
        ("memory", in_threads),
        ("redis", in_threads),
        ("redis", in_forks),
        ("sqlite", in_threads),
        ("sqlite", in_forks),
        ("postgres", in_forks),
    ],
    indirect=["bus"],
)
def test_jobs_are_submitted_from_anywhere(bus, topic, way, spread):
    with blocking(jobs := JobQueue(topic, bus)):
        submit = way(jobs, "submit")
        first = submit(Request(-1))
        spread(lambda number: submit(Request(number)))
        assert blocking(jobs).status(first).state == "queued"
        assert blocking(jobs).stats().queued == 5


@ways
@pytest.mark.parametrize("spread", [in_threads, in_forks])
def test_telegram_is_called_from_anywhere(way, spread):
    with FakeTelegram() as fake, blocking(api := TelegramPublisher(fake.token, api_url=fake.url)):
        call = way(api, "call")
        call("sendMessage", chat_id=9, text="first")
        spread(lambda number: call("sendMessage", chat_id=number + 1, text="hello"))
        assert [fake.texts(chat) for chat in range(1, 5)] == [["hello"]] * 4


def test_a_blocking_call_raises_the_methods_own_error():
    with blocking(from_url("memory://")) as bus:
        pass
    with pytest.raises(PublishError, match="closed"):
        bus.publish("t", Message())


@pytest.mark.parametrize("wrong", ["memory://", Router])
def test_blocking_takes_an_object(wrong):
    with pytest.raises(TypeError, match="takes a backend"):
        blocking(wrong)


def test_every_blocking_caller_shares_one_thread():
    bus = blocking(from_url("memory://"))
    bus.publish("t", Message())
    before = threading.active_count()
    in_threads(lambda _: blocking(from_url("memory://")).publish("t", Message()))
    assert threading.active_count() <= before
