"""Whatever a call publishes carries its correlation id and its trace."""

import sqlite3
from contextlib import closing

import pytest
from opentelemetry.sdk.trace import TracerProvider

from headrace import Message, Router, blocking
from headrace.jobs import JobQueue
from headrace.middlewares import CorrelationId
from headrace.plugins import OpenTelemetry
from headrace.pubsub import from_url
from tests.support.waiting import until

pytestmark = pytest.mark.anyio

TRACE = "4bf92f3577b34da6a3ce929d0e0e4736"


@pytest.mark.parametrize("backend", ["memory", "sqlite"])
async def test_publish_publish_in_and_submit_carry_both(backend, sqlite_url, tmp_path):
    bus, seen = from_url(sqlite_url if backend == "sqlite" else "memory://"), {}
    router, jobs = Router("app", bus), JobQueue("jobs", bus)
    router.add_plugin(OpenTelemetry(TracerProvider()))
    router.add_middleware(CorrelationId())

    def note(way: str, message: Message):
        trace = message.metadata["traceparent"].split("-")[1]
        seen[way] = message.metadata["correlation_id"], trace

    @router.handler("async", topic="in")
    async def on_the_loop(_: bytes):
        await bus.publish("side", Message("publish"))
        await jobs.submit("submit")
        await jobs.submit_many(["submit_many"])

    @router.handler("plain", topic="in")
    def in_a_thread(_: bytes):
        blocking(bus).publish("side", Message("blocking"))
        with closing(sqlite3.connect(tmp_path / "bus.db", timeout=30)) as db, db:
            db.execute("BEGIN IMMEDIATE")
            blocking(bus).publish_in(db, "side", Message("publish_in"))

    router.add_handler("side", note, topic="side")
    jobs.worker(router)(note)
    metadata = {"correlation_id": "chain", "traceparent": f"00-{TRACE}-00f067aa0ba902b7-01"}
    async with router:
        await bus.publish("in", Message(metadata=metadata))
        await until(lambda: len(seen) == 5)

    assert set(seen.values()) == {("chain", TRACE)}
