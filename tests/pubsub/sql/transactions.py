"""Each kind of transaction that a user may have. It commits, unless its block raises."""

import secrets
import sqlite3
from contextlib import asynccontextmanager, closing, contextmanager, nullcontext
from functools import partial
from urllib.parse import urlsplit


def path_of(url):
    return url.removeprefix("sqlite:///")


@contextmanager
def plain_sqlite3(url, begin=True):
    with closing(sqlite3.connect(path_of(url))) as connection, connection:
        connection.row_factory = lambda *_: "the user's own"
        if begin:
            connection.execute("BEGIN")
        yield connection


@asynccontextmanager
async def async_sqlite(url, begin=True):
    import aiosqlite

    async with aiosqlite.connect(path_of(url)) as connection:
        connection.row_factory = lambda *_: "the user's own"
        if begin:
            await connection.execute("BEGIN")
        yield connection
        await connection.commit()


@contextmanager
def plain_psycopg(url, begin=True):
    import psycopg

    options = {"row_factory": psycopg.rows.dict_row, "cursor_factory": psycopg.RawCursor}
    with psycopg.connect(url, autocommit=True, **options) as connection:
        with connection.transaction() if begin else nullcontext():
            yield connection


@asynccontextmanager
async def async_psycopg(url, begin=True):
    import psycopg

    async with await psycopg.AsyncConnection.connect(url) as connection:
        async with connection.transaction() if begin else nullcontext():
            yield connection


@asynccontextmanager
async def pooled_asyncpg(url, begin=True):
    import asyncpg

    async with asyncpg.create_pool(url, min_size=1) as pool, pool.acquire() as connection:
        async with connection.transaction() if begin else nullcontext():
            yield connection


@contextmanager
def alchemy(driver, kind, url, begin=True, **options):
    from sqlalchemy import NullPool, create_engine
    from sqlalchemy.orm import Session, scoped_session, sessionmaker

    engine = create_engine(url.replace(":", f"+{driver}:", 1), poolclass=NullPool, **options)
    scoped = scoped_session(sessionmaker(engine))
    with {"session": partial(Session, engine), "connection": engine.connect, "scoped": scoped}[
        kind
    ]() as given:
        with given.begin() if begin else nullcontext():
            yield scoped if kind == "scoped" else given


@asynccontextmanager
async def async_alchemy(driver, kind, url, begin=True, **options):
    from sqlalchemy import NullPool
    from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine

    engine = create_async_engine(url.replace(":", f"+{driver}:", 1), poolclass=NullPool, **options)
    async with AsyncSession(engine) if kind == "session" else engine.connect() as given:
        async with given.begin() if begin else nullcontext():
            yield given


@contextmanager
def django(url, begin=True):
    from django import setup
    from django.conf import settings
    from django.db import connections, transaction
    from django.utils.connection import ConnectionProxy

    if not settings.configured:
        settings.configure()
        setup()
    parts, alias = urlsplit(url), secrets.token_hex(4)
    database = {
        "ENGINE": f"django.db.backends.{parts.scheme.replace('sqlite', 'sqlite3')}",
        "NAME": parts.path[1:],
        "HOST": parts.hostname,
        "PORT": parts.port,
        "USER": parts.username,
        "PASSWORD": parts.password,
    }
    connections.settings[alias] = connections.configure_settings({"default": database})["default"]
    with closing(connections[alias]), transaction.atomic(alias) if begin else nullcontext():
        yield ConnectionProxy(connections, alias)  # as `django.db.connection` is


def _alchemies(opener, *drivers, kinds=("session", "connection")):
    return {f"sqlalchemy-{d}-{kind}": partial(opener, d, kind) for d in drivers for kind in kinds}


_KINDS = ("session", "connection", "scoped")
PLAIN = {
    "sqlite": {"sqlite3": plain_sqlite3, "django": django}
    | _alchemies(alchemy, "pysqlite", kinds=_KINDS),
    "postgres": {"psycopg": plain_psycopg, "django": django}
    | _alchemies(alchemy, "psycopg", kinds=_KINDS),
}
ASYNC = {
    "sqlite": {"aiosqlite": async_sqlite} | _alchemies(async_alchemy, "aiosqlite"),
    "postgres": {"async-psycopg": async_psycopg, "asyncpg": pooled_asyncpg}
    | _alchemies(async_alchemy, "psycopg_async", "asyncpg"),
}
