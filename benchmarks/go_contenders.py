"""The same at-least-once worker on Go's Watermill. Its settings are in tests/go/watermill."""

import os
import subprocess
from functools import partial

from benchmarks.redis_contenders import GROUP, INPUT
from benchmarks.sql_contenders import Queue


async def watermill(
    program: str, url: str, topic: str = INPUT, group: str = GROUP, **flags: object
) -> None:
    """The trial's process becomes the Go program."""
    options = [f"-{name}={value}" for name, value in {"group": group, **flags}.items()]
    os.execv(program, [program, "consume", url, topic, *options])


async def watermill_on_kafka(program: str, servers: str, topic: str, group: str) -> None:
    await watermill(program, f"kafka://{servers}", topic, group)


async def _fill(program: str, url: str, count: int) -> None:
    subprocess.run([program, "fill", url, INPUT, f"-count={count}"], check=True)


def watermill_queue(program: str) -> Queue:
    # A reader locks its group's row before its first batch, and the lock shows in xmax.
    offsets = f"watermill_offsets_{INPUT}"
    return Queue(
        partial(_fill, program),
        f"SELECT count(*) FROM {offsets} WHERE xmax::text <> '0' OR offset_acked > 0",
        f"SELECT offset_acked = last_value FROM {offsets}, watermill_{INPUT}_offset_seq",
    )
