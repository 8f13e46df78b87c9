"""Writes the files jobs_2.* by running commit 2ba05db. Run it as make.py says.

Each has a job in every state, as a worker's crash would leave them. A job's id is its request.
"""

import shutil
import sqlite3
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import anyio
import redis

from headrace import Backoff, CloseTimeoutError, Message, Reject, Router
from headrace.jobs import Job, JobQueue
from headrace.pubsub import from_url
from tests.released.scene import DECADES
from tests.support.postgres_server import PostgresServer, program
from tests.support.redis_server import RedisServer
from tests.support.waiting import until

DATA = Path(__file__).with_name("jobs_2")


async def store(url, save):
    bus = from_url(url, lease=1)
    jobs, router = JobQueue("reports", bus, keep_for=DECADES), Router("shop", bus)

    @jobs.worker(router, concurrency=1, backoff=Backoff(DECADES, DECADES))
    async def work(name: str, job: Job) -> dict:
        await job.progress("читаю")
        if name == "running":
            await anyio.sleep_forever()
        if name in ("failed", "waiting"):
            raise (Reject if name == "failed" else OSError)("the bank is down")
        return {"by": "the release"}

    async def submit(name, **options):
        await jobs.submit(name, job_id=name, **options)

    async def is_running():
        return (await jobs.status("running")).stage

    async with router:
        for name in ("done", "failed", "waiting", "running"):
            await submit(name, key="k" if name == "running" else None, owner="ann")
        await until(is_running)
        await anyio.sleep(1.5)
        await submit("key-1", key="k")
        await submit("key-2", key="k", priority=5)
        await submit("binary-key", key="\udcff", owner="bob")
        await submit("delayed", key="later", delay=DECADES)
        await submit("cancelled")
        await jobs.cancel("cancelled")
        await bus.publish("reports", Message('"foreign"', uuid="foreign"))
        await jobs.pause_intake("repairs")
        save()
        await router.close(timeout=0)


def run(url, save):
    with suppress(CloseTimeoutError):
        anyio.run(store, url, save)


def save_redis():
    redis.from_url(server.url).save()
    shutil.copy(server.directory / "dump.rdb", f"{DATA}.rdb")


def save_sqlite():
    lines = sqlite3.connect(f"{folder}/bus.db").iterdump()
    Path(f"{DATA}.sqlite.sql").write_text("\n".join(lines) + "\n")


def save_postgres():
    command = [program("pg_dump"), "--inserts", "--no-owner", server.url]
    lines = subprocess.check_output(command, text=True).splitlines(keepends=True)
    kept = [line for line in lines if line.strip() and not line.startswith(("--", "\\", "SET "))]
    Path(f"{DATA}.postgres.sql").write_text("".join(kept))


if __name__ == "__main__":
    if hasattr(JobQueue, "submit_many"):
        sys.exit("this is not commit 2ba05db: see the top of make.py")
    with RedisServer() as server:
        run(server.url, save_redis)
    with tempfile.TemporaryDirectory() as folder:
        run(f"sqlite:///{folder}/bus.db", save_sqlite)
    with PostgresServer() as server:
        run(server.url, save_postgres)
