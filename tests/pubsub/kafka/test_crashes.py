"""Worker processes that are killed or frozen."""

import signal
import subprocess
import sys
from contextlib import ExitStack

import pytest

from headrace import consume
from tests.support.kafka_messages import fetch, numbered, numbers
from tests.support.waiting import drained, until

pytestmark = pytest.mark.anyio


@pytest.fixture
def journal(tmp_path):
    (path := tmp_path / "journal").touch()
    return path


@pytest.fixture
def handled(journal):
    return lambda: [int(line) for line in journal.read_text().splitlines()]


@pytest.fixture
def start_worker(kafka_url, topic, group, journal, pytestconfig):
    command = [sys.executable, "-m", "tests.support.kafka_worker", kafka_url, topic, group, journal]
    with ExitStack() as workers:

        def start():
            worker = subprocess.Popen(command, cwd=pytestconfig.rootpath, stdin=subprocess.PIPE)
            workers.enter_context(worker)
            workers.callback(worker.kill)
            return worker

        yield start


async def test_an_unfinished_record_comes_back_after_a_kill(
    bus, start_worker, handled, topic, group
):
    messages = numbered(10)
    messages[5].metadata["hang"] = "yes"
    await bus.publish(topic, *messages)
    worker = start_worker()

    async def is_one_left():
        backlog = await bus.backlog(topic, group)
        return backlog is not None and backlog.waiting == 1

    await until(is_one_left)
    worker.kill()
    assert sorted(handled()) == [0, 1, 2, 3, 4, 6, 7, 8, 9]
    async with bus.subscribe(topic, group=group) as subscription:
        assert numbers(await fetch(subscription, 1)) == [5]


async def test_workers_killed_under_load_lose_nothing(
    bus, others, start_worker, handled, topic, group, record_property
):
    await others.create(topic, 4)
    workers, sent = [start_worker(), start_worker()], 0
    for _ in range(3):
        await bus.publish(topic, *numbered(2000, sent, keys=200))
        sent += 2000
        await until(lambda: len(set(handled())) > sent - 1500, 60)  # noqa: B023
        workers.pop(0).kill()
        workers.append(start_worker())
    await drained(bus, topic, group, 60)
    assert set(handled()) == set(range(sent))
    record_property("duplicates", duplicates := len(handled()) - sent)
    print(f"{duplicates} duplicates among {sent}")
    assert duplicates <= 3 * 1000  # A kill repeats only acks that were on their way.


async def test_a_worker_frozen_past_its_session_starts_nothing_that_it_lost(
    bus, start_worker, handled, topic, group
):
    await bus.publish(topic, *numbered(500, keys=1))
    worker = start_worker()
    await until(handled)
    worker.send_signal(signal.SIGSTOP)
    async with consume(bus, topic, group=group) as messages:
        async for message in messages:
            message.ack()
            if message.payload == b"499":
                break
    before = len(handled())
    worker.send_signal(signal.SIGCONT)
    await bus.publish(topic, *numbered(1, 500, keys=1))
    await until(lambda: 500 in handled())
    assert len(handled()) - before <= 2  # the call that was running, and the new message
    await drained(bus, topic, group)
