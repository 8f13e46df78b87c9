"""Plain connections to either SQL database, and what a topic holds."""

import sqlite3


def connect(url):
    """A connection that commits each statement, until it is told to BEGIN."""
    if url.startswith("sqlite:///"):
        path = url.removeprefix("sqlite:///")
        return sqlite3.connect(path, 30, isolation_level=None, check_same_thread=False)
    import psycopg

    return psycopg.connect(url, autocommit=True)


async def stored(bus, topic):
    return [message async for batch in bus.history(topic) for message in batch]
