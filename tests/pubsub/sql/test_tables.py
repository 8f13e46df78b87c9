"""Making the tables, and reading those that an earlier release made."""

import re
import subprocess
import sys
from contextlib import closing
from functools import partial
from pathlib import Path

import pytest

from headrace import Message, blocking
from headrace.jobs import JobQueue
from headrace.pubsub import from_url
from tests.support.databases import connect, stored
from tests.support.messages import numbers
from tests.support.waiting import drained

pytestmark = pytest.mark.anyio

DOCS = Path(__file__).parents[3] / "docs"

STARTER = """
import sys
from headrace import Message, blocking
from headrace.pubsub import from_url

bus = blocking(from_url(sys.argv[1], timeout=60))
print(flush=True)
sys.stdin.read()
bus.publish("t", Message(sys.argv[2]))
"""


def run_script(url, script):
    with closing(connect(url)) as connection:
        getattr(connection, "executescript", connection.execute)(script)


def by_hand(url):
    return (DOCS / ("sqlite.sql" if url.startswith("sqlite") else "postgres.sql")).read_text()


def version_1(url):
    return by_hand(url).partition("-- From version 1")[0]


async def test_ten_processes_that_start_at_once_make_the_tables_once(bus, url, query):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    commands = [[sys.executable, "-c", STARTER, url, str(number)] for number in range(10)]
    processes = [subprocess.Popen(command, **pipes) for command in commands]
    for process in processes:
        process.stdout.readline()
    for process in processes:
        process.stdin.close()
    assert [process.wait() for process in processes] == [0] * 10
    assert query("SELECT * FROM {}version") == [(2,)]
    assert sorted(numbers(await stored(bus, "t"))) == list(range(10))


def test_the_documented_statements_make_the_same_tables(url, query):
    def described():
        if url.startswith("sqlite"):
            return query("SELECT name, sql FROM sqlite_master ORDER BY name")
        return query(
            """SELECT table_name, column_name, concat(data_type, column_default, is_nullable)
            FROM information_schema.columns WHERE table_schema = 'headrace' UNION SELECT
            tablename, indexname, indexdef FROM pg_indexes WHERE schemaname = 'headrace'
            ORDER BY 1, 2"""
        )

    with blocking(from_url(url)) as bus:
        bus.create_tables()
    made = described()
    for kind, name in reversed(re.findall(r"CREATE (TABLE|VIEW) (\S+)", by_hand(url))):
        query(f"DROP {kind} IF EXISTS {name}")
    run_script(url, by_hand(url))
    assert described() == made


async def test_rows_in_version_1_are_read_and_carried_on(bus, url, service):
    rows = Path(__file__).with_name("version_1.sql").read_text()
    if url.startswith("postgres"):
        rows = rows.replace("headrace_", "headrace.")
    run_script(url, version_1(url) + re.sub(r"\b([bh])'([^']*)'", partial(_bytes, url), rows))
    seen = []
    await stored(bus, "t")
    await bus.publish("t", Message("6", key="k"))
    async with service(bus, lambda message: seen.append(message)):
        await drained(bus, "t", "g")
    assert numbers(seen) == [2, 3, 4, 5, 6]
    first = seen[0]
    assert (first.uuid, first.key, first.metadata) == ("u2", "k", {"a": "é"})
    assert (first.attempt, first.deliveries, str(first.last_error)) == (3, 2, "Reject: no")
    status = await JobQueue("q", bus).status("j")
    assert (status.state, status.result, status.attempts) == ("done", {"words": 7}, 2)


def _bytes(url, found):
    value = found[2].encode() if found[1] == "b" else bytes.fromhex(found[2])
    return f"X'{value.hex()}'" if url.startswith("sqlite") else f"'\\x{value.hex()}'"
