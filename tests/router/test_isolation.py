"""What one call leaves behind reaches no other."""

import asyncio
import sys

import anyio
import pytest

from headrace import Backoff, Message, in_processes
from headrace.middlewares import IgnoreErrors, Retry, Timeout
from tests.support.forking_function import fork_and_die
from tests.support.messages import QUICKLY, numbered
from tests.support.waiting import lines

pytestmark = pytest.mark.anyio
asyncio_only = pytest.mark.parametrize("anyio_backend", ["asyncio"])


async def run(router, bus, func, messages, **options):
    router.add_handler("h", func, topic="in", publish_to="out", redelivery=QUICKLY, **options)
    await bus.publish("in", *messages)
    async with router:
        await bus.join()


@asyncio_only
@pytest.mark.parametrize("waits", [False, True])
@pytest.mark.parametrize(
    "middlewares",
    [[], [IgnoreErrors(ValueError)], [Retry(backoff=Backoff(0.001, 0.001))]],
    ids=["plain", "hidden", "retried"],
)
async def test_a_session_scoped_by_task_never_commits_a_failed_insert(
    router, bus, logs, waits, middlewares
):
    sessions, committed, failed = {}, [], set()

    async def insert(number: int):
        session = sessions.setdefault(asyncio.current_task(), [])
        if number % 3 == 0 and number not in failed:
            failed.add(number)
            session.append("half done")
            if waits:
                await asyncio.sleep(0)
            raise ValueError
        committed.extend([*session, number])

    await run(router, bus, insert, numbered(60), middlewares=middlewares)
    assert len(failed) == 20
    assert "half done" not in committed


async def test_a_call_that_timed_out_is_retried_in_another_task(router, bus, logs):
    tasks = []

    async def hang_once(_: bytes):
        tasks.append(anyio.get_current_task())
        await anyio.sleep(60 if len(tasks) == 1 else 0)
        return b"done"

    middlewares = [Retry(backoff=QUICKLY), Timeout(0.01)]
    await run(router, bus, hang_once, numbered(1), middlewares=middlewares)
    assert len(set(tasks)) == 2
    assert [message.payload for message in bus.messages("out")] == [b"done"]


@asyncio_only
async def test_a_late_cancel_hits_nobody(router, bus):
    earlier, cancelling = [], []

    async def cancel_the_others(_: bytes):
        for task in earlier:
            task.cancel()
        await asyncio.sleep(0.001)
        cancelling.append(asyncio.current_task().cancelling())
        earlier.append(asyncio.current_task())

    await run(router, bus, cancel_the_others, numbered(20))
    assert cancelling == [0] * 20
    assert router.handlers["h"].stats().nacked == 0


async def test_calls_that_never_wait_share_tasks(router, bus):
    tasks = []

    async def note(_: bytes):
        tasks.append(anyio.get_current_task())

    await run(router, bus, note, numbered(1000))
    assert len(set(tasks)) < 500


async def test_sys_exit_in_a_thread_is_a_failed_attempt(router, bus, logs):
    def leave(message: Message):
        return b"second time" if message.attempt > 1 else sys.exit(3)

    await run(router, bus, leave, numbered(1))
    assert [message.payload for message in bus.messages("out")] == [b"second time"]
    assert "exit" in lines(logs, "message failed")[0]["error"].lower()


async def test_an_outputs_uuid_that_was_read_is_the_one_published(router, bus):
    read = []

    async def relay(_: bytes):
        read.append((output := Message("seen")).uuid)
        return [output, Message("unseen")]

    await run(router, bus, relay, [Message(uuid="input")])
    assert [m.uuid for m in bus.messages("out")] == [*read, "b902c9bb-b756-8f1b-89a4-13b2ae60ea9d"]


@asyncio_only
async def test_a_worker_process_that_forked_and_was_killed_is_replaced(router, bus, logs):
    with anyio.fail_after(20):
        await run(router, bus, in_processes(fork_and_die, workers=1), numbered(1))
    assert [message.payload for message in bus.messages("out")] == [b"second time"]
