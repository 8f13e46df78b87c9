"""Redis Streams: typed events, for a handler with a session and a price list as dependencies"""

from collections.abc import AsyncIterator, Iterator
from functools import partial

import msgspec

from benchmarks.redis_backlog import race, redis_backlog
from benchmarks.redis_contenders import faststream, headrace
from benchmarks.rounds import Comparison, against_peers
from benchmarks.suites.redis_typed import Line, Order

PACKAGES = ["headrace", "faststream", "fast-depends", "msgspec", "redis", "hiredis", "redis-server"]

_NAME = "order.placed"
_PRICES = {"currency": "GBP"}


async def session() -> AsyncIterator[list[int]]:
    orders: list[int] = []
    yield orders
    orders.clear()


async def prices() -> dict[str, str]:
    return _PRICES


async def ours(url: str) -> None:
    from headrace import Depends, event

    event(_NAME, key="id")(Order)

    async def take(order: Order, db=Depends(session), price_list=Depends(prices)) -> None:
        db.append(order.id)

    await headrace(url, work=take)


async def theirs(url: str) -> None:
    """It gets our decoder, casts no types, and does not look at the event's name."""
    from faststream import Depends

    db, price_list = Depends(session, cast=False), Depends(prices, cast=False)

    async def take(order: Order, db=db, price_list=price_list) -> None:
        db.append(order.id)

    await faststream(url, work=take, decode=msgspec.json.Decoder(Order).decode, inject=True)


def run(rounds: int) -> Iterator[Comparison]:
    lines = [Line(f"sku-{number:08}", number, 19.99) for number in (1, 2, 3)]
    order = Order(1_000_001, "Ada Lovelace", "12 St James's Square, London", lines)
    metadata = msgspec.msgpack.encode({"name": _NAME})
    events = partial(
        redis_backlog, payload=msgspec.json.encode(order), keys=1000, metadata=metadata
    )
    rates = race(rounds, {"headrace": (ours, 60_000), "FastStream": (theirs, 4_000)}, events)
    return against_peers("Redis, events, two dependencies", "msg/s", rates, {"FastStream": 12})
