"""The headrace command on Redis, from its start to its exit, against a script on redis-py"""

import os
import resource
import subprocess
import sys
import time
from collections.abc import Iterator
from functools import partial

from benchmarks.contender import BY_CPU
from benchmarks.orders import ORDER_JSON
from benchmarks.redis_backlog import redis_backlog
from benchmarks.redis_contenders import INPUT, OUTPUT
from benchmarks.rounds import Comparison, against_peers, paired, sized

PACKAGES = ["click", "redis", "hiredis", "redis-server"]

_PUBLISH = f"""
import sys, uuid, redis
pipeline = redis.from_url(sys.argv[1]).pipeline(transaction=False)
for line in sys.stdin.buffer:
    pipeline.xadd("{OUTPUT}", {{"uuid": str(uuid.uuid4()), "metadata": "", "payload": line}})
    if len(pipeline) == 1000:
        pipeline.execute()
pipeline.execute()
"""
_TAIL = f"""
import sys, redis
client, start = redis.from_url(sys.argv[1]), b"-"
while entries := client.xrange("{INPUT}", start, count=1000):
    for position, fields in entries:
        print(position.decode(), fields[b"payload"].decode())
    start = b"(" + position
"""


def run(rounds: int) -> Iterator[Comparison]:
    count, line = sized(20_000), ORDER_JSON + b"\n"
    with redis_backlog(count, ORDER_JSON) as backlog:
        publish = ["publish", backlog.url, OUTPUT, "--file", "-"]
        tail = ["tail", backlog.url, INPUT, "--since", "1h", "--no-follow"]
        for title, arguments, script, lines in [
            ("Start, and `publish` one", publish, _PUBLISH, line),
            (f"`publish --file`, {count:,} lines", publish, _PUBLISH, line * count),
            (f"`tail`, {count:,} messages", tail, _TAIL, b""),
        ]:
            trials = {
                "headrace": partial(_seconds, ["-m", "headrace.cli", *arguments], lines),
                "a script": partial(_seconds, ["-c", script, backlog.url], lines),
            }
            yield from against_peers(title, "s", paired(rounds, trials))


def _seconds(arguments: list[str], lines: bytes) -> float:
    def now() -> float:
        children = resource.getrusage(resource.RUSAGE_CHILDREN)
        return sum(children[:2]) if BY_CPU in os.environ else time.perf_counter()

    as_installed = os.environ | {"PYTHONDONTWRITEBYTECODE": "", "PYTHONUNBUFFERED": ""}
    command, began = [sys.executable, *arguments], now()
    subprocess.run(command, input=lines, stdout=subprocess.DEVNULL, env=as_installed, check=True)
    return now() - began
