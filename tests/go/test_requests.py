from dataclasses import dataclass

import pytest

from headrace import Reject, RemoteError, Requester, Router, event
from headrace.middlewares import Reply

pytestmark = pytest.mark.anyio


@event("main.CheckStock")
@dataclass
class CheckStock:
    sku: str


@event("main.ListShelves")
@dataclass
class ListShelves:
    sku: str


@dataclass
class Stock:
    sku: str
    left: int


async def check_stock(query: CheckStock):
    if query.sku == "unknown":
        raise Reject("no such article")
    return Stock(query.sku, len(query.sku)) if query.sku else None


async def list_shelves(query: ListShelves):
    if query.sku == "unknown":
        raise Reject("no such article")
    return list(range(len(query.sku)))


@pytest.fixture
def ask_from_go(bus, go, topic):
    async def ask(kind, *skus):
        router = Router("python", bus)
        for function in (check_stock, list_shelves):
            router.add_handler(function.__name__, function, topic=topic, middlewares=[Reply()])
        async with router:
            return await go("ask", topic, inputs=[{kind: {"sku": sku}} for sku in skus]).finished()

    return ask


async def test_go_asks_for_a_struct(ask_from_go):
    assert await ask_from_go("stock", "tea", "unknown", "") == [
        {"result": {"sku": "tea", "left": 3}},
        {"error": "no such article"},
        {"result": {"sku": "", "left": 0}},
    ]


async def test_go_asks_for_a_slice(ask_from_go):
    assert await ask_from_go("shelves", "tea", "unknown", "") == [
        {"result": [0, 1, 2]},
        {"error": "no such article"},
        {"result": None},
    ]


async def test_go_answers(bus, go, topic):
    go("answer", topic)
    async with Requester(bus) as requester:

        async def ask(query, reply):
            return await requester.request(topic, query, reply=reply, timeout=60)

        assert await ask(CheckStock("tea"), Stock) == Stock("tea", 3)
        assert await ask(ListShelves("tea"), list[int]) == [0, 1, 2]
        assert await ask(ListShelves(""), list[int]) == []
        with pytest.raises(RemoteError, match="no such article"):
            await ask(CheckStock("unknown"), Stock)
