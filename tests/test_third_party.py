"""A backend from another package, once installed, serves wherever a built-in one does."""

import shutil
import subprocess
import sys
from datetime import datetime, timedelta
from itertools import pairwise
from pathlib import Path

import pytest

from headrace import ArgumentError, Limited, Message, RetryLater, Router
from headrace.middlewares import Deduplicate, Throttle
from headrace.pubsub import from_url
from headrace.pubsub.conformance import PubSubConformance
from headrace.pubsub.cron import Cron
from headrace.pubsub.telegram import TelegramSubscriber
from headrace.pubsub.telegram.testing import FakeTelegram
from tests.cli.command import HEADRACE, Command
from tests.support.waiting import drained, until

pytestmark = pytest.mark.anyio


@pytest.fixture(scope="session")
def site(tmp_path_factory):
    """Where the package is installed. It is built from a copy, since a build leaves files."""
    scratch = tmp_path_factory.mktemp("third-party")
    source = shutil.copytree(Path(__file__).with_name("third_party"), scratch / "source")
    options = ["--quiet", "--no-deps", "--python", sys.executable, "--target", "site"]
    uv = [sys.executable, "-m", "uv"]
    subprocess.run([*uv, "pip", "install", *options, source], cwd=scratch, check=True)
    return scratch / "site"


@pytest.fixture
def url(tmp_path):
    return f"filebus://{tmp_path}/bus.db"


@pytest.fixture
async def pubsub(site, url, monkeypatch):
    monkeypatch.syspath_prepend(site)
    async with from_url(url) as bus:
        yield bus


@pytest.fixture
def headrace(site, tmp_path):
    started = []

    def start(*arguments):
        started.append(Command(HEADRACE, *arguments, cwd=tmp_path, env={"PYTHONPATH": str(site)}))
        return started[-1]

    yield start
    for command in started:
        command.process.kill()
        command.process.wait()


def test_from_url_finds_the_scheme_once_the_package_is_on_the_path(site, url, monkeypatch):
    with pytest.raises(ArgumentError, match="must begin with"):
        from_url(url)
    monkeypatch.syspath_prepend(site)
    assert Path(sys.modules[type(from_url(url)).__module__].__file__).parent == site
    with pytest.raises(ArgumentError, match="filebus://"):
        from_url("misspelt://")


class TestFileBus(PubSubConformance):
    quiet = 0.1


async def test_tail_shows_what_another_process_publishes(headrace, pubsub, url):
    await pubsub.publish("orders", Message("before"))
    command = headrace("tail", url, "orders", "--count", 1, "--json")
    await command.said("Following")
    await pubsub.publish("orders", message := Message("after", key="k"))

    [shown] = (await command.ended()).objects
    assert (shown["uuid"], shown["key"], shown["payload"]) == (message.uuid, "k", "after")


async def test_stats_shows_what_each_group_has_left(headrace, pubsub, url):
    await pubsub.publish("orders", *(Message(str(n)) for n in range(10)))
    await pubsub.publish("unread", Message())
    async with pubsub.subscribe("orders", group="billing") as subscription:
        await subscription.commit((await subscription.fetch(3))[:1])
        rows = (await headrace("stats", url, "--json").ended()).objects

    assert [(row["topic"], row["group"], row["waiting"], row["pending"]) for row in rows] == [
        ("orders", "billing", 7, 2),
        ("unread", None, None, None),
    ]


async def test_it_keeps_a_schedule_for_two_replicas(pubsub, url, logs):
    ticks = []

    async def note(tick: datetime):
        ticks.append(tick)

    def replica():
        router = Router("app", Cron(from_url(url), missed="all"))
        router.add_handler("h", note, topic="* * * * * *")
        return router

    async with replica(), replica():
        await until(lambda: len(ticks) >= 3)
    assert {later - earlier for earlier, later in pairwise(ticks)} == {timedelta(seconds=1)}


async def test_two_throttles_share_a_limit_in_it(pubsub, url):
    one, other = (Throttle(10, 3600, burst=10, store=store) for store in (pubsub, url))
    grant = await one.acquire(8)
    with pytest.raises(Limited):
        await other.acquire(3, max_wait=0)
    await grant.settle(7)
    await other.acquire(3, max_wait=0)


async def test_deduplicate_remembers_in_it_across_a_restart(pubsub, url, logs):
    handled = []

    async def note(text: str):
        handled.append(text)

    for texts in ("ab", "abc"):
        router = Router("app", from_url(url))
        router.add_handler("h", note, topic="t", middlewares=[Deduplicate(store=url)])
        await pubsub.publish("t", *(Message(text, uuid=text) for text in texts))
        async with router:
            await drained(pubsub, "t", "app.h")
    assert sorted(handled) == list("abc")


async def test_it_is_a_spool_that_keeps_an_unfinished_update_over_a_restart(pubsub, url, logs):
    texts = []

    async def put_off(update: dict):
        raise RetryLater(60)

    async def note(update: dict):
        texts.append(update["message"]["text"])

    with FakeTelegram() as telegram:
        for text, function in [("first", put_off), ("second", note)]:
            router = Router(
                "bot", TelegramSubscriber(telegram.token, spool=url, api_url=telegram.url)
            )
            router.add_handler("h", function, topic="message")
            telegram.say(7, text)
            async with router:
                await until(lambda: not telegram.unconfirmed)
                if function is note:
                    await until(lambda: len(texts) == 2)
    assert texts == ["first", "second"]
