"""The same at-least-once worker on Go's Watermill. Its settings are in tests/go/watermill."""

import asyncio
import os

from benchmarks.redis_contenders import GROUP, INPUT
from benchmarks.sql_contenders import Queue


async def watermill(
    program: str, url: str, topic: str = INPUT, group: str = GROUP, **flags: object
) -> None:
    """The trial's process becomes the Go program."""
    options = [f"-{name}={value}" for name, value in {"group": group, **flags}.items()]
    os.execv(program, [program, "consume", url, topic, *options])


def watermill_queue(program: str) -> Queue:
    async def fill(url: str, count: int) -> None:
        filling = await asyncio.create_subprocess_exec(
            program, "fill", url, INPUT, f"-count={count}"
        )
        if await filling.wait():
            raise RuntimeError("the Go program could not fill its tables")

    # A reader locks its group's row before its first batch, and the lock shows in xmax.
    offsets = f"watermill_offsets_{INPUT}"
    return Queue(
        fill,
        f"SELECT count(*) FROM {offsets} WHERE xmax::text <> '0' OR offset_acked > 0",
        f"SELECT offset_acked = last_value FROM {offsets}, watermill_{INPUT}_offset_seq",
    )
