"""A database that cannot be used gives a clear error, and loses nothing."""

import os
import secrets
import subprocess
import sys
import tempfile
from contextlib import closing
from functools import partial
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from headrace import ArgumentError, BrokerError, Message, PublishError, Router, blocking
from headrace.middlewares import Deduplicate, Throttle
from headrace.pubsub import from_url
from headrace.pubsub.sql import PostgresPubSub, SqlitePubSub
from tests.support.databases import connect, stored
from tests.support.messages import numbered, numbers
from tests.support.postgres_server import new_database
from tests.support.waiting import drained, lines, until

pytestmark = pytest.mark.anyio

on_sqlite = pytest.mark.parametrize("url", ["sqlite"], indirect=True)
on_postgres = pytest.mark.parametrize("url", ["postgres"], indirect=True)

FILLER = """
import itertools, os, resource, signal, sys
from headrace import Message, PublishError, blocking
from headrace.pubsub import from_url

bus = blocking(from_url(sys.argv[1]))
blocking(from_url(sys.argv[1] + "-imports")).publish("t", Message())
if sys.argv[2] == "full":
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, 2**20))
elif os.geteuid() == 0:
    os.setuid(65534)
for number in itertools.count():
    try:
        bus.publish("t", Message(str(number).ljust(50_000)))
    except PublishError as error:
        print(number, error)
        break
"""


def fill(url, how):
    output = subprocess.check_output([sys.executable, "-c", FILLER, url, how], text=True)
    count, reason = output.split(" ", 1)
    return int(count), reason


@on_sqlite
async def test_a_file_that_cannot_grow_keeps_all_that_was_confirmed(bus, url):
    confirmed, reason = fill(url, "full")
    assert "bus.db" in reason
    assert "space" in reason
    await bus.publish("t", Message(str(confirmed)))
    assert numbers(await stored(bus, "t")) == list(range(confirmed + 1)) != [0]


def test_a_read_only_file_is_named():
    with tempfile.TemporaryDirectory() as folder:
        Path(folder).chmod(0o777)
        with blocking(SqlitePubSub(path := Path(folder, "bus.db"))) as bus:
            bus.publish("t", Message())
        path.chmod(0o444)
        confirmed, reason = fill(f"sqlite:///{path}", "read-only")
    assert confirmed == 0
    assert f"{os.path.realpath(path)}'" in reason
    assert "must be able to write" in reason


async def test_a_missing_folder_is_named(tmp_path):
    async with SqlitePubSub(tmp_path / "no" / "bus.db") as bus:
        with pytest.raises(BrokerError, match="folder must exist"):
            await bus.check_connection()


async def test_a_file_that_is_no_database_is_left_alone(tmp_path):
    (path := tmp_path / "notes.txt").write_text(text := "Not a database.\n" * 100)
    async with SqlitePubSub(path) as bus:
        with pytest.raises(PublishError, match=r"notes\.txt.*not a database"):
            await bus.publish("t", Message())
    assert (path.read_text(), list(tmp_path.iterdir())) == (text, [path])


@pytest.mark.parametrize("table", ["messages", "version"])
async def test_tables_that_are_not_ours_are_left_alone(bus, url, query, table):
    if url.startswith("postgres"):
        query("CREATE SCHEMA headrace")
    query(f"CREATE TABLE {{}}{table} (note text)")
    query(f"INSERT INTO {{}}{table} VALUES ('mine')")
    with pytest.raises(BrokerError, match="did not make"):
        await bus.create_tables()
    assert query(f"SELECT * FROM {{}}{table}") == [("mine",)]


async def test_tables_of_a_later_version_fail_the_start(bus, url, query, service):
    await bus.publish("t", Message())
    query("UPDATE {}version SET version = 3")
    async with from_url(url) as older:
        with pytest.raises(BrokerError, match=r"version 3.*upgrade headrace"):
            await service(older, lambda _: None).run()
    assert query("SELECT count(*) FROM {}groups") == [(0,)]


async def test_a_lock_that_is_held_too_long_is_named_and_ridden_out(url, service):
    seen = []
    async with from_url(url, timeout=1) as bus:
        await bus.publish("t", Message("0"))
        async with service(bus, lambda message: seen.append(message)) as router:
            await drained(bus, "t", "g")
            with closing(connect(url)) as other:
                other.execute("BEGIN")
                if url.startswith("sqlite"):
                    await bus.publish_in(other, "t", Message("1"))
                else:
                    other.execute("LOCK headrace.topics")
                with pytest.raises(PublishError, match=r"lock|timeout") as refusal:
                    await bus.publish("t", *numbered(2, 10))
                assert numbers(refusal.value.unsent) == [10, 11]
                other.execute("ROLLBACK")
            await bus.publish("t", Message("1"))
            await until(lambda: len(seen) == 2 and router.work.state == "running")
    assert numbers(seen) == [0, 1]


@pytest.fixture
def role(url, query):
    """A user with no rights, and its URL."""
    name, parts = f"user_{secrets.token_hex(4)}", urlsplit(url)
    query(f"CREATE ROLE {name} LOGIN PASSWORD 'sesame'")
    yield name, parts._replace(netloc=f"{name}:sesame@{parts.hostname}:{parts.port}").geturl()
    query(f"DROP OWNED BY {name}; DROP ROLE {name}")


@on_postgres
async def test_a_wrong_password_fails_the_start_and_is_not_shown(role, service, logs):
    async with from_url(role[1].replace("sesame", "hunter2")) as bus:
        with pytest.raises(BrokerError, match="password authentication failed") as refusal:
            await service(bus, lambda _: None).run()
    assert "hunter2" not in f"{refusal.value} {bus!r} {logs}"


@on_postgres
@pytest.mark.parametrize("make", [Deduplicate, partial(Throttle, 5)])
@pytest.mark.parametrize(
    ("right", "wrong", "reason"),
    [
        ("sesame", "hunter2", "authentication failed"),
        (":sesame", "", "no password"),
        ("/test_", "/none_", "does not exist"),
        ("", "", "permission denied"),
    ],
)
async def test_a_middleware_whose_store_refuses_it_fails_the_start(
    role, make, right, wrong, reason
):
    router = Router("r", from_url("memory://"))
    middleware = make(store=role[1].replace(right, wrong))
    router.add_handler("h", lambda message: None, topic="t", middlewares=[middleware])
    with pytest.raises(BrokerError, match=reason):
        await router.run()


@on_postgres
async def test_a_store_that_has_had_access_takes_a_refusal_for_an_outage(bus, role, query):
    await bus.create_tables()
    query(f"GRANT USAGE ON SCHEMA headrace TO {role[0]}")
    query(f"GRANT SELECT ON ALL TABLES IN SCHEMA headrace TO {role[0]}")
    async with from_url(role[1]) as limited:
        await limited.read_records("space")
        query(f"REVOKE USAGE ON SCHEMA headrace FROM {role[0]}")
        query(f"REVOKE SELECT ON ALL TABLES IN SCHEMA headrace FROM {role[0]}")
        with pytest.raises(BrokerError, match="permission denied") as refusal:
            await limited.read_records("space")
    assert not refusal.value.permanent


@on_postgres
async def test_missing_privileges_are_named_and_the_documented_ones_are_enough(
    bus, role, query, service
):
    name, url = role
    async with from_url(url) as limited:
        for _ in ("with no tables", "with another's"):
            with pytest.raises(PublishError, match=r"permission denied.*grant this role"):
                await limited.publish("t", Message())
            await bus.create_tables()
        query(f"GRANT USAGE ON SCHEMA headrace TO {name}")
        query(f"GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA headrace TO {name}")
        await limited.publish("t", Message())
        async with service(limited, lambda _: None):
            await drained(limited, "t", "g")


@on_postgres
async def test_a_server_that_reports_a_full_disk_stores_no_part_of_a_batch(bus, query):
    await bus.publish("t", Message("0"))
    query(
        """CREATE FUNCTION refuse() RETURNS trigger LANGUAGE plpgsql
        AS 'BEGIN RAISE disk_full; END';
        CREATE TRIGGER is_full BEFORE INSERT ON {}messages FOR EACH ROW WHEN (new.position = 3)
        EXECUTE FUNCTION refuse()"""
    )
    with pytest.raises(PublishError, match="free some space") as refusal:
        await bus.publish("t", *numbered(2, 1))
    query("DROP FUNCTION refuse CASCADE")
    await bus.publish("t", *refusal.value.unsent)
    assert numbers(await stored(bus, "t")) == [0, 1, 2]


async def test_what_can_never_be_stored_is_refused_whole(bus):
    with pytest.raises(PublishError, match="may have 67,108,864") as refusal:
        await bus.publish("t", Message(), Message(bytes(2**26)))
    with pytest.raises(ArgumentError, match="may have 1,000"):
        await bus.publish("t" * 1001, Message())
    assert (refusal.value.permanent, await bus.topics()) == (True, {})


async def test_a_closed_backend_says_so(bus):
    await bus.aclose()
    with pytest.raises(PublishError, match="is closed"):
        await bus.publish("t", Message())


@pytest.mark.parametrize(
    "url",
    [
        "postgresql://me:hun@ter2@host/db",
        "postgresql://me:hunter2/db",
        "postgresql://host/db?pasword=hunter2",
        "sqlite://",
        "sqlite://file.db",
        "sqlite:///:memory:",
        "sqlite:///file.db?mode=ro",
    ],
)
def test_a_url_that_cannot_work_is_refused_without_its_password(url):
    with pytest.raises(ArgumentError) as refusal:
        from_url(url)
    assert "ter2" not in str(refusal.value)


def test_urls_are_read_as_sqlalchemy_reads_them(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for url in ("sqlite:///a.db", f"sqlite:///{tmp_path}/a.db", "sqlite+aiosqlite:///./a.db"):
        assert repr(from_url(url)) == repr(SqlitePubSub(tmp_path / "a.db"))
    for scheme in ("postgres", "postgresql+asyncpg", "postgresql+psycopg2"):
        assert repr(from_url(f"{scheme}://h/d")) == repr(PostgresPubSub("postgresql://h/d"))
    with pytest.raises(ArgumentError, match="schema"):
        PostgresPubSub("postgresql://h/d", schema='x"; DROP')


@on_postgres
async def test_a_transaction_on_another_database_that_has_the_tables_is_refused(bus, postgres):
    with new_database(postgres) as other_url, closing(connect(other_url)) as connection:
        async with from_url(other_url) as other:
            await other.create_tables()
            with pytest.raises(ArgumentError, match="transaction is on"), connection.transaction():
                await bus.publish_in(connection, "t", Message())
            assert await other.written("t") == 0


@pytest.mark.parametrize("is_replaced", [False, True])
async def test_nothing_is_confirmed_into_a_file_that_is_gone(tmp_path, is_replaced):
    async with SqlitePubSub(path := tmp_path / "bus.db") as bus:
        await bus.publish("t", Message())
        path.unlink()
        if is_replaced:
            path.touch()
        for _ in range(2):
            with pytest.raises(PublishError, match=r"bus\.db.*deleted, moved or replaced"):
                await bus.publish("t", Message())


async def test_tables_that_are_migrated_while_in_use_are_written_to_no_more(bus, url, query):
    with closing(connect(url)) as connection:
        connection.execute("BEGIN")
        await bus.publish_in(connection, "t", Message())
        connection.execute("COMMIT")
        async with bus.subscribe("t", group="g") as subscription:
            query("UPDATE {}version SET version = 3")
            with pytest.raises(PublishError, match="upgrade headrace"):
                await bus.publish("t", Message())
            with pytest.raises(BrokerError, match="upgrade headrace") as refusal:
                await subscription.fetch(1)
        connection.execute("BEGIN")
        with pytest.raises(BrokerError, match="upgrade headrace"):
            await bus.publish_in(connection, "t", Message())
    assert refusal.value.permanent


@on_postgres
async def test_the_options_of_a_url_for_asyncpg_are_understood(url):
    url = url.replace("postgresql:", "postgresql+asyncpg:")
    async with from_url(f"{url}?prepared_statement_cache_size=0&ssl=disable") as bus:
        await bus.check_connection()
    async with from_url(f"{url}?ssl=verify-full") as bus:
        with pytest.raises(BrokerError, match=r"SSL|certificate"):
            await bus.check_connection()


async def test_a_private_reader_logs_what_was_trimmed_ahead_of_it(bus, logs):
    async with bus.subscribe("t") as reader:
        await bus.publish("t", *numbered(2))
        await until(lambda: is_trimmed(bus))
        await bus.publish("t", Message("2"))
        assert numbers(await reader.fetch(10)) == [2]
    async with bus.subscribe("t", start="earliest") as newcomer:
        assert numbers(await newcomer.fetch(10)) == [2]
    assert [line["messages"] for line in lines(logs, "were trimmed")] == [2]


async def is_trimmed(bus):
    await bus.trim("t", 0)
    return not await stored(bus, "t")
