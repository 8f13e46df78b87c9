"""A URL means what it means to SQLAlchemy."""

import pytest
from sqlalchemy import URL, make_url

from headrace import ArgumentError
from headrace.pubsub import from_url
from headrace.pubsub.sql import SqlitePubSub
from headrace.pubsub.sql._postgres import Postgres


def options_of(url):
    return Postgres(url, "headrace", 10, 5).options


@pytest.mark.parametrize(
    "url",
    [
        "postgresql://me:pw@host/db?options=-c+timezone%3DUTC",
        "postgresql+psycopg://me:pw@/db?host=a:1&host=b:2",
        "postgresql+psycopg://me@/db?host=a,b&port=1,2&application_name=my+shop",
        "postgresql+psycopg://me@/db?host=/var/run/postgresql",
        "postgresql://me:hun/ter?2#@[::1]:5433/db",
        "postgresql://me:12/34@host/db",
        "postgresql://me@server:100%@host/db?sslmode=require",
        URL.create("postgresql", "m e", "p@:/ +%", "host", 1, "db").render_as_string(False),
    ],
)
def test_libpq_gets_what_sqlalchemy_would_give_it(url):
    theirs = make_url(url).set(drivername="postgresql+psycopg")
    _, expected = theirs.get_dialect()().create_connect_args(theirs)
    expected.pop("context", None)
    assert {n: str(v) for n, v in expected.items()}.items() <= options_of(url).items()


@pytest.mark.parametrize("option", ["autocommit=true", "prepare_threshold=0"])
def test_an_option_for_the_users_own_driver_is_ignored(option):
    url = "postgresql+psycopg://me@host/db"
    assert options_of(f"{url}?{option}") == options_of(url)


def test_a_url_that_only_libpq_reads_rightly_keeps_its_meaning():
    options = options_of("postgresql://a:1,b:2/db?user=me@server&password=a+b")
    wanted = {"host": "a,b", "port": "1,2", "user": "me@server", "password": "a+b"}
    assert wanted.items() <= options.items()


@pytest.mark.parametrize(
    ("url", "option"),
    [
        ("postgresql://me:hunter2@host/db?pgbouncer=true", "pgbouncer"),
        ("postgresql://host/db?sslmode=require&schema=public", "schema"),
        ("sqlite:///file.db?mode=ro", "mode"),
    ],
)
def test_an_unknown_option_is_named(url, option):
    with pytest.raises(ArgumentError, match=f"option '{option}'"):
        from_url(url)


@pytest.mark.parametrize("rest", ["a.db?timeout=30&check_same_thread=false", "file:a.db?uri=true"])
def test_the_options_of_sqlalchemys_own_sqlite_driver_are_passed_over(rest):
    assert repr(from_url(f"sqlite:///{rest}")) == repr(SqlitePubSub("a.db"))
