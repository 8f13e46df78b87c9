"""What one call leaves behind reaches no other."""

import asyncio
import contextlib
import sys
import threading

import pytest

from headrace import Message, in_processes
from headrace.middlewares import IgnoreErrors, Retry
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
@pytest.mark.parametrize("middlewares", [[], [IgnoreErrors(ValueError)]], ids=["plain", "hidden"])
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


@asyncio_only
async def test_an_error_that_one_middleware_raises_and_another_hides_ends_the_task(
    router, bus, logs
):
    tasks = []

    def audit(handle):
        async def fail(message):
            tasks.append(asyncio.current_task())
            raise ValueError

        return fail

    await run(
        router,
        bus,
        lambda message: None,
        numbered(50),
        middlewares=[IgnoreErrors(ValueError), audit],
    )
    assert len(set(tasks)) == 50


@asyncio_only
async def test_a_retry_stays_in_the_task_of_the_middleware_around_it(router, bus, logs):
    tasks = []

    async def fail_once(_: bytes):
        tasks.append(asyncio.current_task())
        if len(tasks) == 1:
            raise ValueError

    await run(router, bus, fail_once, numbered(1), middlewares=[Retry(backoff=QUICKLY)])
    assert tasks == [tasks[0]] * 2


@asyncio_only
async def test_calls_run_in_tasks_of_the_loops_factory(router, bus):
    made, used = [], []

    def factory(loop, coroutine, **options):
        made.append(asyncio.Task(coroutine, loop=loop, **options))
        return made[-1]

    async def note(_: bytes):
        used.append(asyncio.current_task())

    asyncio.get_running_loop().set_task_factory(factory)
    await run(router, bus, note, numbered(1))
    assert used[0] in made


def test_threads_are_reused_under_run_forever(router, bus):
    threads = set()

    def note(_: bytes):
        threads.add(threading.current_thread())

    with contextlib.closing(asyncio.new_event_loop()) as loop:
        task = loop.create_task(run(router, bus, note, numbered(100), concurrency=4))
        task.add_done_callback(lambda _: loop.stop())
        loop.run_forever()
    assert 1 <= len(threads) <= 4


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


@asyncio_only
async def test_calls_that_never_wait_share_tasks(router, bus):
    tasks = []

    async def note(_: bytes):
        tasks.append(asyncio.current_task())

    await run(router, bus, note, numbered(1000))
    assert len(set(tasks)) < 500


async def test_sys_exit_in_a_thread_is_a_failed_attempt(router, bus, logs):
    def leave(message: Message):
        return b"second time" if message.attempt > 1 else sys.exit(3)

    await run(router, bus, leave, numbered(1))
    assert [message.payload for message in bus.messages("out")] == [b"second time"]
    assert "exit" in lines(logs, "message failed")[0]["error"].lower()


@asyncio_only
async def test_a_worker_process_that_forked_and_was_killed_is_replaced(router, bus, logs):
    await run(router, bus, in_processes(fork_and_die, workers=1), numbered(1))
    assert [message.payload for message in bus.messages("out")] == [b"second time"]
