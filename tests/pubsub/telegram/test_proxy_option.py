import logging
import sys

import pytest

from headrace import BrokerError, Router
from headrace.pubsub.telegram import reply
from tests.support import free_port

pytestmark = pytest.mark.anyio


async def test_a_bot_works_through_a_proxy(telegram, subscriber, publisher):
    # The fake takes a whole URL as a request's target, and so can play the proxy too.
    options = {"api_url": f"http://127.0.0.1:{free_port()}", "proxy": telegram.url}
    router = Router("bot", subscriber(**options))
    router.add_handler("echo", lambda m: reply(m, "hi"), topic="*", publisher=publisher(**options))
    async with router:
        telegram.say(1, "hello")
        assert await telegram.wait_for(1) == "hi"


async def test_a_proxy_that_is_down_is_named_without_its_password(publisher, caplog):
    caplog.set_level(logging.DEBUG)
    address = f"127.0.0.1:{free_port()}"
    async with publisher(proxy=f"http://me:hunter2@{address}") as api:
        with pytest.raises(BrokerError, match=f"proxy at {address}") as failure:
            await api.check_connection()
    assert "hunter2" not in f"{failure.value} {api!r} {caplog.text}"


def test_a_socks_proxy_says_at_once_what_it_needs(publisher, monkeypatch):
    monkeypatch.setitem(sys.modules, "socksio", None)
    with pytest.raises(ImportError, match=r"httpx\[socks\]"):
        publisher(proxy=f"socks5://127.0.0.1:{free_port()}")
