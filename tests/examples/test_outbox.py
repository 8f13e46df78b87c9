from contextlib import closing
from urllib.parse import urlsplit

import httpx
import pytest

from examples import outbox
from headrace.pubsub import from_url
from tests.support import Proxy
from tests.support.databases import connect
from tests.support.waiting import drained

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize("shop_on", ["postgres", "sqlite"])
async def test_each_order_is_picked_once_though_its_event_is_sent_twice(
    own_redis, postgres_url, sqlite_url, monkeypatch, shop_on
):
    shop_url, warehouse_url = postgres_url, sqlite_url
    if shop_on == "sqlite":
        shop_url, warehouse_url = warehouse_url, shop_url
    with_drivers = shop_url.replace("sqlite:", "sqlite+aiosqlite:").replace("ql:", "ql+asyncpg:")
    monkeypatch.setenv("SHOP_DATABASE", with_drivers)
    monkeypatch.setenv("WAREHOUSE_DATABASE", warehouse_url.replace("ql:", "ql+psycopg:"))

    with Proxy(urlsplit(own_redis.url).port) as proxy:
        monkeypatch.setenv("HEADRACE_URL", f"redis://127.0.0.1:{proxy.port}")
        app = outbox.shop()
        client = httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://test")
        async with app.router.lifespan_context(app), client, from_url(shop_url) as database:
            proxy.drop_reply_to(b'"count":2')
            orders = [{"id": n, "item": "tea", "count": n} for n in (1, 2, 3, 1)]
            replies = [await client.post("/orders", json=order) for order in orders]
            await drained(database, "orders", "shop.forward")
    assert [reply.status_code for reply in replies] == [201, 201, 201, 409]

    monkeypatch.setenv("HEADRACE_URL", own_redis.url)
    async with from_url(own_redis.url) as broker, outbox.warehouse():
        await drained(broker, "orders", "warehouse.pick")
        assert await broker.written("orders") == 4
    with closing(connect(warehouse_url)) as connection:
        assert connection.execute("SELECT count FROM picks").fetchall() == [(1,), (2,), (3,)]
