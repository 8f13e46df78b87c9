"""Plain connections to either SQL database, and what a topic holds."""

import sqlite3
from contextlib import closing


def connect(url):
    """A connection that commits each statement, until it is told to BEGIN."""
    if url.startswith("sqlite:///"):
        path = url.removeprefix("sqlite:///")
        return sqlite3.connect(path, 30, isolation_level=None, check_same_thread=False)
    import psycopg

    return psycopg.connect(url, autocommit=True)


def backed_up(url):
    """Notes what headrace's tables hold, and returns a function that puts it back in one step."""
    if url.startswith("sqlite:///"):
        with closing(connect(url)) as live:
            live.backup(backup := sqlite3.connect(":memory:", check_same_thread=False))

        def restore_file():
            with closing(connect(url)) as live, closing(backup):
                backup.backup(live)

        return restore_file

    listing = "SELECT tablename FROM pg_tables WHERE schemaname = 'headrace' ORDER BY 1 DESC"
    with connect(url) as live, live.transaction():
        live.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ; CREATE SCHEMA backup")
        for table in (tables := [name for (name,) in live.execute(listing)]):
            live.execute(f"CREATE TABLE backup.{table} AS TABLE headrace.{table}")

    def restore_tables():
        with connect(url) as live, live.transaction():
            live.execute("LOCK headrace.version")  # Every step of headrace begins by reading it.
            for table in tables:
                live.execute(f"DELETE FROM headrace.{table}")
                live.execute(f"INSERT INTO headrace.{table} TABLE backup.{table}")
            live.execute("DROP SCHEMA backup CASCADE")

    return restore_tables


async def stored(bus, topic):
    return [message async for batch in bus.history(topic) for message in batch]
