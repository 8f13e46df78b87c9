import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from redis.asyncio import Redis

from headrace import Message, consume
from headrace.pubsub import from_url
from tests.support.waiting import drained, until

pytestmark = pytest.mark.anyio


class Replicas:
    def __init__(self, url, topic, bus, client):
        self.url, self.topic, self.bus, self.client = url, topic, bus, client
        self.processes = []

    def spawn(self, role):
        program = Path(__file__).with_name("replica.py")
        self.processes.append(
            subprocess.Popen([sys.executable, program, self.url, self.topic, role])
        )
        return self.processes[-1]

    async def start(self, *roles):
        for role in roles:
            self.spawn(role)

        async def started():
            return await self.client.llen(f"{self.topic}:started") == len(self.processes)

        await until(started, 60)

    async def send(self, role, texts):
        messages = (text if isinstance(text, Message) else Message(text) for text in texts)
        await self.bus.publish(f"{self.topic}:{role}", *messages)

    async def drained(self, role):
        await drained(self.bus, f"{self.topic}:{role}", f"app.{role}", 60)

    async def calls(self):
        rows = map(str.split, await self.client.lrange(f"{self.topic}:calls", 0, -1))
        return [(text, float(moment)) for text, moment in rows]


@pytest.fixture
async def replicas(redis_url, topic):
    async with (
        from_url(redis_url) as bus,
        Redis.from_url(redis_url, decode_responses=True) as client,
    ):
        replicas = Replicas(redis_url, topic, bus, client)
        yield replicas
    for process in replicas.processes:
        process.kill()
        process.wait()


async def test_three_processes_handle_each_of_many_copies_once(replicas):
    await replicas.start(*["deduplicate"] * 3)
    names = [str(number) for number in range(30)]
    await replicas.send("deduplicate", [Message(n, uuid=n) for n in names for _ in range(10)])
    await replicas.drained("deduplicate")
    assert sorted(text for text, _ in await replicas.calls()) == sorted(names)


async def test_three_processes_keep_to_one_rate(replicas):
    await replicas.start(*["live"] * 3)
    began = time.time()
    await replicas.send("live", ["x"] * 41)
    await replicas.drained("live")
    moments = sorted(moment for _, moment in await replicas.calls())
    assert moments[20] - began >= 1
    assert moments[40] - began >= 2


async def test_a_bulk_job_gives_way_to_live_users_in_another_process(replicas):
    await replicas.start("bulk", "bulk", "live")
    await replicas.send("bulk", ["bulk"] * 2000)
    await until(replicas.calls)
    await replicas.send("live", ["live"] * 30)
    await replicas.drained("live")
    texts = "".join(text[0] for text, _ in await replicas.calls())
    # An even contest would give the two bulk processes sixty turns meanwhile.
    assert texts.strip("b").count("b") <= 10


async def test_a_message_that_kills_the_process_is_poisoned_and_its_neighbours_are_not(replicas):
    texts = ["a", "b", "killer", "c", "d", "e"]
    await replicas.send("fragile", texts)
    await replicas.send("neighbour", list("uvwxyz"))
    for _ in range(2):
        process = replicas.spawn("fragile")
        assert await until(process.poll, 60) == -signal.SIGKILL
    replicas.spawn("fragile")
    await replicas.drained("fragile")
    await replicas.drained("neighbour")

    poison = f"{replicas.topic}:poison"
    assert await replicas.client.xlen(poison) == 1
    async with consume(replicas.bus, poison, start="earliest") as entries:
        entry = await anext(entries)
    assert entry.payload == b"killer"
    assert "delivered 3 times" in entry.metadata["reason_poisoned"]
    assert {text for text, _ in await replicas.calls()} == set("abcdeuvwxyz")


async def test_a_suspect_that_survived_its_turn_is_not_charged_with_a_later_crash(replicas):
    stream = f"{replicas.topic}:fragile"

    async def deliveries():
        pending = await replicas.client.xpending_range(stream, "app.fragile", "-", "+", 1)
        return pending[0]["consumer"], pending[0]["times_delivered"]

    await replicas.send("fragile", ["unlucky", "killer"])
    for _ in range(2):
        await until(replicas.spawn("fragile").poll, 60)
    await replicas.client.xack(stream, "app.fragile", (await replicas.client.xrange(stream))[1][0])
    dead, _ = await deliveries()

    async def survived():
        consumer, count = await deliveries()
        return consumer != dead and count == 1

    process = replicas.spawn("fragile")
    await until(survived)
    await replicas.send("fragile", ["killer"])
    await until(process.poll, 60)
    assert (await deliveries())[1] == 1
