"""The same delayed work in three libraries. Each returns how late each message was.

Each stores all its messages before the first is due, and its worker runs meanwhile.
"""

import asyncio
import time
from datetime import UTC, datetime

from benchmarks.contender import starting_line

COUNT, SPAN = 10_000, 10.0
_TIME_TO_PUBLISH = 15.0

late: list[float] = []


def due_times() -> list[float]:
    starting_line()
    first = time.time() + _TIME_TO_PUBLISH
    return [round(first + SPAN * number / COUNT, 3) for number in range(COUNT)]


async def until_all_are_handled(first_due: float) -> None:
    if time.time() > first_due:
        raise RuntimeError("publishing took so long that messages fell due meanwhile")
    while len(late) < COUNT:
        await asyncio.sleep(0.1)


async def headrace(url: str) -> list[float]:
    from headrace import Message, Router
    from headrace.pubsub import from_url

    async def note(due: float) -> None:
        late.append(time.time() - due)

    router = Router("bench", bus := from_url(url))
    router.add_handler("note", note, topic="later")
    async with router:
        for due in (times := due_times()):
            await bus.publish("later", Message.of(due, deliver_at=datetime.fromtimestamp(due, UTC)))
        await until_all_are_handled(times[0])
    return late


async def arq(url: str) -> list[float]:
    """It polls 50 times as often as by default, runs more jobs at once, and keeps no results."""
    from arq import Worker, create_pool, func
    from arq.connections import RedisSettings

    async def note(context: dict, due: float) -> None:
        late.append(time.time() - due)

    pool = await create_pool(RedisSettings.from_dsn(url))
    worker = Worker(
        [func(note, name="note")], redis_pool=pool, poll_delay=0.01, max_jobs=100, keep_result=0
    )
    working = asyncio.create_task(worker.main())
    for due in (times := due_times()):
        await pool.enqueue_job("note", due, _defer_until=datetime.fromtimestamp(due, UTC))
    await until_all_are_handled(times[0])
    working.cancel()
    return late


async def dramatiq(url: str) -> list[float]:
    """It looks for due messages 100 times as often as by default, and has no middleware."""
    from dramatiq import Worker, actor
    from dramatiq.brokers.redis import RedisBroker

    broker = RedisBroker(url=url, middleware=[])

    @actor(broker=broker)
    def note(due: float) -> None:
        late.append(time.time() - due)

    worker = Worker(broker, worker_timeout=10)
    worker.start()
    for due in (times := due_times()):
        note.send_with_options(args=[due], delay=round(1000 * (due - time.time())))
    await until_all_are_handled(times[0])
    worker.stop()
    return late
