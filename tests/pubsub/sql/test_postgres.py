"""What goes wrong around a Postgres, and must not stop or skip a message."""

import asyncio
import secrets
import subprocess
import time
from contextlib import AsyncExitStack, closing
from urllib.parse import urlsplit

import anyio
import pytest

from headrace import Backoff, BrokerError, Message, PublishError, RetryLater
from headrace.jobs import JobQueue
from headrace.pubsub import from_url
from tests.support import Proxy, or_skip
from tests.support.databases import connect, stored
from tests.support.messages import numbered, numbers
from tests.support.postgres_server import PgBouncer, new_database, program
from tests.support.waiting import drained, until, wait_until

pytestmark = pytest.mark.anyio

OURS = "pg_stat_activity WHERE datname = current_catalog AND application_name = 'headrace'"
LISTENERS = f"{OURS} AND query LIKE 'LISTEN%'"


@pytest.fixture
def url(postgres_url):
    return postgres_url


@pytest.fixture
def seen():
    return []


@pytest.fixture
def note(seen):
    async def note(number: int):
        seen.append(number)

    return note


@pytest.fixture
def proxied(url):
    parts = urlsplit(url)
    with Proxy(parts.port) as proxy:
        proxy.url = url.replace(f":{parts.port}", f":{proxy.port}")
        yield proxy


async def test_a_row_that_commits_late_is_delivered_and_the_others_flow_meanwhile(
    bus, url, service, seen, note
):
    with closing(connect(url)) as late, closing(connect(url)) as prompt:
        late.execute("BEGIN ISOLATION LEVEL REPEATABLE READ")
        await bus.publish_in(late, "t", Message("-1"))
        async with service(bus, note):
            with prompt.transaction():
                await bus.publish_in(prompt, "t", *numbered(100, keys=1))
            await bus.publish("t", *numbered(100, 100, keys=1))
            await until(lambda: len(seen) == 200)
            late.execute("COMMIT")
            await until(lambda: len(seen) == 201)
    assert seen == [*range(200), -1]


async def test_writers_that_take_turns_on_a_row_are_delivered_in_that_order(
    bus, url, query, service, seen, note
):
    import psycopg

    query("CREATE TABLE account AS SELECT 0 AS version")

    async def write():
        async with await psycopg.AsyncConnection.connect(url) as connection:
            for round_number in range(25):
                await connection.execute("SELECT pg_current_xact_id()")  # ids out of commit order
                cursor = await connection.execute(
                    "UPDATE account SET version = version + 1 RETURNING version"
                )
                [version] = await cursor.fetchone()
                await bus.publish_in(connection, "t", Message(str(version), key="account"))
                await (connection.commit() if round_number % 5 else connection.rollback())

    async with service(bus, note), service(bus, note):
        async with anyio.create_task_group() as writers:
            for _ in range(6):
                writers.start_soon(write)
        await drained(bus, "t", "g")
    assert seen == list(range(1, 121))


async def test_delivery_goes_on_after_a_dump_and_a_restore(bus, url, postgres, service, seen, note):
    await bus.publish("t", *numbered(10, keys=1))
    async with bus.subscribe("t", group="g") as member:
        await member.commit((await member.fetch(6))[:3])
    with closing(connect(url)) as connection, connection.transaction():
        await bus.publish_in(connection, "t", *numbered(5, 10, keys=1))
    dump = subprocess.check_output([program("pg_dump"), "--format=custom", url])
    with new_database(postgres) as copy:
        subprocess.run([program("pg_restore"), "--dbname", copy], input=dump, check=True)
        async with from_url(copy) as restored:
            await restored.publish("t", *numbered(5, 15, keys=1))
            async with service(restored, note):
                await drained(restored, "t", "g")
    assert seen == list(range(3, 20))


async def test_dropped_connections_are_restored_the_listening_one_too(
    bus, query, service, seen, note
):
    async with service(bus, note):
        first = await until(lambda: query(f"SELECT pid FROM {LISTENERS}"))
        query(f"SELECT pg_terminate_backend(pid, 5000) FROM {OURS}")
        await bus.publish("t", Message("1"))
        await until(lambda: seen and query(f"SELECT pid FROM {LISTENERS}") not in ([], first))


async def test_behind_pgbouncer_polling_works_alone_and_no_session_is_changed(
    url, service, seen, note
):
    with or_skip(), PgBouncer(url) as pooler:
        async with from_url(pooler.url) as bus, from_url(pooler.url) as other, service(bus, note):
            for number in range(10):
                await other.publish("t", Message(str(number)))
                await until(lambda: number in seen)  # noqa: B023
        with closing(connect(pooler.url)) as connection:
            traces = """SELECT current_setting('enable_sort'), (SELECT count(*) FROM
                pg_prepared_statements), (SELECT count(*) FROM pg_listening_channels())"""
            for _ in range(3):
                assert connection.execute(traces).fetchone() == ("on", 0, 0)


@pytest.mark.parametrize("skew", [-86400, 86400])
async def test_a_message_comes_when_due_in_any_time_zone_and_by_any_clock(
    url, query, service, monkeypatch, skew
):
    database, times, true_time = urlsplit(url).path[1:], [], time.time
    query(f"ALTER DATABASE {database} SET timezone = 'Pacific/Chatham'")
    query(f"ALTER DATABASE {database} SET default_transaction_isolation = 'serializable'")
    monkeypatch.setattr(time, "time", lambda: true_time() + skew)

    async def fail_once(message: Message):
        times.append(time.monotonic())
        assert abs(message.published_at - true_time()) < 60
        assert message.attempt == 2

    async with from_url(url) as bus, service(bus, fail_once, redelivery=Backoff(1, 1, jitter=0)):
        await bus.publish("t", Message())
        await drained(bus, "t", "g")
    assert times[1] - times[0] > 0.99


async def test_a_hundred_handlers_share_seven_connections(bus, query, service, seen, note):
    async with AsyncExitStack() as routers:
        for number in range(100):
            await routers.enter_async_context(service(bus, note, group=f"g{number}"))
        await bus.publish("t", *numbered(10))
        await until(lambda: len(seen) == 1000)
        assert query(f"SELECT count(*) FROM {OURS}")[0][0] <= 7
    await bus.aclose()
    await until(lambda: not query(f"SELECT pid FROM {OURS}"))


async def test_a_server_that_does_not_answer_is_given_up_on_and_returned_to(
    proxied, service, seen, note
):
    async with from_url(proxied.url, timeout=1) as bus, service(bus, note) as router:
        proxied.stall()
        with pytest.raises(PublishError, match="no answer"):
            await bus.publish("t", Message("0"))
        await until(lambda: router.work.state == "reconnecting")
        proxied.resume()
        await until(lambda: router.work.state == "running")
        await bus.publish("t", Message("1"))
        await until(lambda: seen == [1])


@pytest.mark.parametrize("lost", ["claim", "ack"])
async def test_a_commit_whose_reply_is_lost_repeats_no_output_and_keeps_order(
    bus, proxied, service, lost
):
    dropped = []

    async def relay(number: int):
        if number == 5 and lost == "ack" and not dropped:
            dropped.append(proxied.drop_reply_to(b"NOTIFY"))
        return number

    await bus.publish("t", *numbered(20, keys=1))
    async with from_url(proxied.url) as shaky:
        async with service(shaky, relay, publish_to="out", atomic=True) as router:
            if lost == "claim":  # The member has joined, and has yet to fetch.
                router.work.pause()
                dropped.append(proxied.drop_reply_to(b"COMMIT\0"))
                router.work.resume()
            await drained(bus, "t", "g")
    assert dropped[0].is_set()
    assert numbers(await stored(bus, "out")) == list(range(20))


async def test_a_client_that_freezes_with_a_lock_loses_it(url):
    async with from_url(url, lease=1.5) as frozen, from_url(url) as other:
        has_lock, thawed = anyio.Event(), []

        def freeze(sql):
            sql("SELECT 1")
            loop.call_soon_threadsafe(has_lock.set)
            wait_until(lambda: thawed)

        async def fail():
            with pytest.raises(BrokerError):
                await frozen.run_transaction(freeze, lock="x")

        loop = asyncio.get_running_loop()
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(fail)
            await has_lock.wait()
            await other.run_transaction(lambda sql: thawed.append(sql("SELECT 1")), lock="x")


@pytest.mark.parametrize("beside", ["a long transaction", "a key that waits"])
async def test_the_work_for_a_message_does_not_grow(url, query, service, seen, beside):
    async def work(number: int, message: Message):
        if message.key == "stuck":
            raise RetryLater(3600)
        seen.append(number)

    async with from_url(url) as bus:
        await bus.create_tables()
    query("VACUUM ANALYZE")  # Plans are now made for empty tables, and kept.
    for table in ("messages", "pending"):
        query(f"ALTER TABLE headrace.{table} SET (autovacuum_enabled = off)")
    with closing(connect(url)) as other:
        async with from_url(url) as bus, service(bus, work, prefetch=100, concurrency=4):
            if beside == "a long transaction":
                other.execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1")
            else:
                await bus.publish("t", *[Message("0", key="stuck") for _ in range(5000)])
            await bus.publish("t", *numbered(5000, keys=50))
            await until(lambda: len(seen) == 5000, 60)
    await until(lambda: not query(f"SELECT pid FROM {OURS}"))
    read = "SELECT indexrelname, idx_tup_read / 5000 FROM pg_stat_user_indexes"
    assert [(index, each) for index, each in query(read) if each > 30] == []


@pytest.mark.slow
async def test_a_close_at_any_moment_of_starting_to_listen_is_quiet(postgres_url, caplog):
    for turns in range(60):
        async with from_url(postgres_url) as bus, bus.subscribe("t"):
            await anyio.sleep(turns * 0.0003)
    assert [record.message for record in caplog.records if "psycopg" in record.name] == []


@pytest.mark.parametrize("limit", [1, 3])
async def test_calls_queue_on_the_open_connections_when_no_more_are_allowed(url, query, limit):
    role, parts = f"limited_{secrets.token_hex(4)}", urlsplit(url)
    query(f"CREATE ROLE {role} LOGIN PASSWORD 'x' CONNECTION LIMIT {limit}")
    query(f"GRANT CREATE ON DATABASE {parts.path[1:]} TO {role}")

    async def use(topic):
        for number in range(20):
            await bus.publish(topic, Message(str(number)))
            assert await bus.written(topic) == number + 1

    login = f"{role}:x@{parts.hostname}:{parts.port}"
    async with from_url(parts._replace(netloc=login).geturl()) as bus:
        await bus.create_tables()
        await asyncio.gather(*map(use, "abcdef"))
    query(f"DROP OWNED BY {role}; DROP ROLE {role}")


@pytest.mark.parametrize("encoding", ["SQL_ASCII", "LATIN1"])
async def test_a_database_of_any_encoding_works(postgres, service, encoding):
    seen = []
    with new_database(postgres, f"ENCODING {encoding} TEMPLATE template0") as url:
        for _ in ("makes the tables", "finds them"):
            async with from_url(url) as bus, service(bus, lambda message: seen.append(message)):
                with connect(url) as connection, connection.transaction():
                    await bus.publish_in(connection, "t", Message(key="🌊"), Message(key="🌊"))
                await drained(bus, "t", "g")
    assert [message.key for message in seen] == ["🌊"] * 4


async def test_a_publish_notifies_in_a_transaction_of_its_own(bus, query):
    """That transaction takes the next id."""
    await bus.publish("t", Message())
    query("ALTER TABLE {}messages ADD written_in bigint DEFAULT txid_current()")
    await bus.publish("t", Message())
    [(written_in, next_id)] = query("SELECT max(written_in), txid_current() FROM {}messages")
    assert next_id - written_in >= 2


@pytest.fixture
def trips(monkeypatch):
    """The statements of each round trip."""
    from headrace.pubsub.sql._postgres_pipeline import Pipeline

    trips, run = [], Pipeline.run

    def counted(pipeline, statements):
        trips.append([text for text, _ in statements])
        return run(pipeline, statements)

    monkeypatch.setattr(Pipeline, "run", counted)
    return trips


async def test_a_read_takes_one_round_trip_and_a_write_two(url, trips):
    async def count(call):
        trips.clear()
        await call
        return len(trips)

    async with from_url(url) as bus, JobQueue("q", bus) as jobs:
        await bus.publish("t", Message())
        await jobs.submit_many(range(9))
        assert await count(bus.publish("t", Message())) == 2
        assert await count(bus.read_records("s", ["k"])) == 1
        assert await count(jobs.pause_intake("full")) == 2
        await jobs.counts()
        assert not any("advisory" in text for trip in trips[2:] for text in trip)


async def test_deleting_by_key_reads_no_other_rows(url, query):
    def delete(sql):
        read = "SELECT pg_stat_get_xact_tuples_returned(CAST('headrace.job_sets_pkey' AS regclass))"
        [(before,)] = sql(read)
        sql.delete("job_sets", "name, sort", [(b"set", str(number)) for number in range(30)])
        return sql(read)[0][0] - before

    async with from_url(url) as bus:
        assert await bus.run_transaction(delete, lock="x") == 0  # Its plan is for an empty table.
        query("INSERT INTO {}job_sets SELECT 'set', n, 'id' FROM generate_series(0, 5000) AS n")
        assert await bus.run_transaction(delete, lock="x") == 30


async def test_more_than_a_socket_holds_is_sent_and_unprepared_statements_run(url):
    def step(sql):
        [(size,)] = sql("SELECT length(:data)", data=bytes(20_000_000))
        return size, [sql(f"SELECT {number} % 7")[0][0] for number in range(400)]

    async with from_url(url) as bus:
        assert await bus.run_transaction(step) == (20_000_000, [n % 7 for n in range(400)])


async def test_one_poll_serves_any_number_of_private_readers(url, trips):
    async with from_url(url) as bus, AsyncExitStack() as stack:
        for number in range(30):
            reader = await stack.enter_async_context(bus.subscribe(f"t{number}"))
            await bus.publish(f"t{number}", Message())
            await reader.fetch(1)
            with anyio.move_on_after(0.02):
                await reader.fetch(1)
        trips.clear()
        await until(lambda: len(trips) >= 10)
        polls = sum('FROM "headrace".version' in text for trip in trips for text in trip)
        assert sum(map(len, trips)) <= 2 * polls + 3
