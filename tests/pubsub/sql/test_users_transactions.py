"""`publish_in` among sessions, savepoints, poolers and snapshots."""

import sqlite3
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import anyio
import pytest
from sqlalchemy import NullPool, create_engine, event, text
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column

from headrace import ArgumentError, Message, blocking
from headrace.pubsub import from_url
from headrace.pubsub.sql._postgres import Postgres
from tests.pubsub.sql import transactions
from tests.support import or_skip
from tests.support.databases import connect, stored
from tests.support.messages import numbered, numbers
from tests.support.postgres_server import PgBouncer
from tests.support.waiting import until

pytestmark = pytest.mark.anyio

on_sqlite = pytest.mark.parametrize("url", ["sqlite"], indirect=True)
on_postgres = pytest.mark.parametrize("url", ["postgres"], indirect=True)


class Base(DeclarativeBase):
    pass


class Order(Base):
    __tablename__ = "orders"
    id: Mapped[int] = mapped_column(primary_key=True)
    status: Mapped[int]


class RollBack(Exception):
    pass


@pytest.fixture
def engine(url):
    engine = create_engine(url.replace("postgresql:", "postgresql+psycopg:"), poolclass=NullPool)
    Base.metadata.create_all(engine)
    return engine


@pytest.mark.parametrize("autoflush", [True, False])
async def test_events_end_in_the_order_of_their_row(bus, engine, query, autoflush):
    query("INSERT INTO orders VALUES (1, 0)")
    await bus.create_tables()

    def change(status):
        with Session(engine, autoflush=autoflush) as session, session.begin():
            session.get(Order, 1).status = status
            blocking(bus).publish_in(session, "t", Message(str(status), key="1"))
            if status == 1:  # Unless the row is locked by now, the second change overtakes.
                second.start()
                second.join(0.3)

    second = threading.Thread(target=change, args=[2])
    change(1)
    second.join()
    assert numbers(await stored(bus, "t"))[-1:] == [*query("SELECT status FROM orders")[0]] == [2]


@pytest.mark.parametrize("moment", ["before_flush", "after_flush", "before_commit"])
async def test_a_listener_of_a_session_can_publish(bus, engine, moment):
    with Session(engine) as session, session.begin():
        publish = blocking(bus).publish_in
        event.listen(session, moment, lambda *_: publish(session, "t", Message("1")), once=True)
        session.add(Order(id=1, status=0))
    assert numbers(await stored(bus, "t")) == [1]


async def test_a_session_with_several_engines_is_told_to_pass_a_connection(bus, engine):
    with Session(binds={Base: engine}) as session, session.begin():
        with pytest.raises(ArgumentError, match="pass a connection"):
            await bus.publish_in(session, "t", Message("0"))
        connection = session.connection(bind_arguments={"mapper": Order})
        await bus.publish_in(connection, "t", Message("1"))
    assert numbers(await stored(bus, "t")) == [1]


@pytest.mark.parametrize("kind", ["session", "connection"])
@pytest.mark.parametrize("undone", [None, "savepoint", "transaction"])
@pytest.mark.parametrize("is_async", [False, True])
@on_sqlite
async def test_a_savepoint_before_any_write_commits_nothing(bus, url, kind, undone, is_async):
    def end(what):
        if undone == what:
            raise RollBack

    with suppress(RollBack):
        if is_async:
            async with transactions.async_alchemy("aiosqlite", kind, url) as given:
                with suppress(RollBack):
                    async with given.begin_nested(), given.begin_nested():
                        await bus.publish_in(given, "t", Message("1"))
                        end("savepoint")
                end("transaction")
        else:
            with transactions.alchemy("pysqlite", kind, url) as given:
                with suppress(RollBack), given.begin_nested():
                    await bus.publish_in(given, "t", Message("1"))
                    end("savepoint")
                end("transaction")
    assert numbers(await stored(bus, "t")) == ([] if undone else [1])


@on_sqlite
async def test_sqlite3s_own_autocommit_is_refused(bus, url):
    class Before312(sqlite3.Connection):
        autocommit = True

    options = {"autocommit": True} if sys.version_info >= (3, 12) else {"factory": Before312}
    with transactions.alchemy("pysqlite", "session", url, connect_args=options) as session:
        with pytest.raises(ArgumentError, match="autocommit=True"):
            await bus.publish_in(session, "t", Message())


@on_postgres
@pytest.mark.parametrize("has_tables", [False, True])
@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
async def test_first_calls_that_hold_all_of_a_poolers_sessions_succeed(bus, url, has_tables, host):
    all_taken = threading.Barrier(3)

    def request(number):
        with connect(pooler.url) as connection, connection.transaction():
            if number < 3:
                all_taken.wait()
            pooled.publish_in(connection, "t", Message(str(number)))
            if number == 0:
                connection.execute("SELECT pg_sleep(0.1)")

    if has_tables:
        await bus.create_tables()
    with or_skip(), PgBouncer(url) as pooler, ThreadPoolExecutor(3) as threads:
        with blocking(from_url(pooler.url.replace("127.0.0.1", host))) as pooled:
            list(threads.map(request, range(8)))
    assert sorted(numbers(await stored(bus, "t"))) == list(range(8))


@on_postgres
@pytest.mark.parametrize("level", ["REPEATABLE READ", "SERIALIZABLE"])
async def test_a_snapshot_from_before_the_tables_can_publish_and_mark(bus, url, level):
    with closing(connect(url)) as connection:
        connection.execute(f"BEGIN ISOLATION LEVEL {level}; SELECT 1")
        await bus.publish_in(connection, "t", Message("1"))
        await bus.mark_handled(connection, Message())
        connection.execute("COMMIT")
    assert numbers(await stored(bus, "t")) == [1]


@on_postgres
async def test_a_database_of_the_same_name_on_another_server_is_refused(bus, url, own_postgres):
    await bus.create_tables()
    own_postgres.run(f"CREATE DATABASE {(name := url.rpartition('/')[2])}")
    own = f"{own_postgres.url.rpartition('/')[0]}/{name}"
    async with from_url(own.replace("127.0.0.1", "localhost")) as namesake:
        for _ in ("before a restart", "after"):
            with pytest.raises(ArgumentError, match="of another server"), connect(url) as wrong:
                with wrong.transaction():
                    await namesake.publish_in(wrong, "t", Message())
            with connect(own) as connection, connection.transaction():
                await namesake.publish_in(connection, "t", Message())
            own_postgres.stop()
            own_postgres.start()
        assert (await namesake.written("t"), await bus.written("t")) == (2, 0)


@on_postgres
@pytest.mark.parametrize("opener", [transactions.async_psycopg, transactions.pooled_asyncpg])
async def test_a_commit_wakes_a_consumer_that_does_not_poll(bus, url, query, opener, monkeypatch):
    monkeypatch.setattr(Postgres, "poll_interval", 3600)
    async with from_url(url) as consumer, consumer.subscribe("t", group="g") as member:
        await until(lambda: query("SELECT 1 FROM pg_stat_activity WHERE query LIKE 'LISTEN%'"))
        for number, lasts in enumerate([0, 0.3, 0]):
            with anyio.move_on_after(0.1):
                await member.fetch(1)
            async with opener(url) as connection:
                await bus.publish_in(connection, "t", Message(str(number)))
                await anyio.sleep(lasts)
            with anyio.fail_after(20):
                assert numbers(await member.fetch(1)) == [number]


async def test_a_timer_is_cancelled_if_and_only_if_the_transaction_commits(bus, engine):
    async def waiting():
        return [int(message.payload) for message in await bus.list_delayed("t")]

    await bus.publish("t", *[Message(str(n), delay=60 + n, timer=f"t{n}") for n in range(3)])
    [_, by_uuid, _] = await bus.list_delayed("t")
    for ends, left in (("rollback", [0, 1, 2]), ("commit", [2, 3])):
        with engine.connect() as connection:
            connection.execute(text("SELECT 1"))
            await bus.cancel_delayed_in(connection, "t", timer="t0")
            blocking(bus).cancel_delayed_in(connection, "t", by_uuid.uuid)
            await bus.publish_in(connection, "t", Message("3", delay=70, timer="t1"))
            await bus.publish_in(connection, "t", Message("4", delay=70, timer="t4", uuid="4"))
            await bus.cancel_delayed_in(connection, "t", "4")
            getattr(connection, ends)()
        assert (await waiting(), await bus.count_delayed("t")) == (left, len(left))
    assert await bus.written("t") == 0


async def test_timers_in_one_transaction_replace_each_other_and_keep_their_uuids(bus, engine):
    messages = numbered(3)
    for message in messages:
        message.delay, message.timer = 0, "quiet"
    with engine.begin() as connection:
        await bus.publish_in(connection, "t", *messages)
    [fired] = await stored(bus, "t")
    assert (fired.uuid, fired.timer) == (messages[2].uuid, None)
