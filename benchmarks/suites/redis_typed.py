"""Redis Streams: a handler that takes a decoded order, with 1,000 keys at random"""

from collections.abc import Iterator
from functools import partial

import msgspec

from benchmarks.redis_backlog import race, redis_backlog
from benchmarks.redis_contenders import faststream, headrace
from benchmarks.rounds import Comparison, against_peers

PACKAGES = ["headrace", "faststream", "msgspec", "redis", "hiredis", "redis-server"]

_TARGETS = {"FastStream": 15, "FastStream, 32 workers": 15}


class Line(msgspec.Struct):
    sku: str
    quantity: int
    price: float


class Order(msgspec.Struct):
    id: int
    customer: str
    address: str
    lines: list[Line]


async def take(order: Order) -> None:
    if not order.lines:
        raise ValueError("an order needs a line")


async def typed_faststream(url: str, *, max_workers: int) -> None:
    """It gets our decoder, in place of its slower type casting. Only one worker keeps order."""
    decode = msgspec.json.Decoder(Order).decode
    await faststream(url, work=take, decode=decode, max_workers=max_workers)


def run(rounds: int) -> Iterator[Comparison]:
    lines = [Line(f"sku-{number:08}", number, 19.99) for number in (1, 2, 3)]
    order = Order(1_000_001, "Ada Lovelace", "12 St James's Square, London", lines)
    entrants = {
        "headrace": (partial(headrace, work=take, concurrency=32), 100_000),
        "FastStream": (partial(typed_faststream, max_workers=1), 4_000),
        "FastStream, 32 workers": (partial(typed_faststream, max_workers=32), 3_000),
    }
    orders = partial(redis_backlog, payload=msgspec.json.encode(order), keys=1000)
    title = "Redis, typed handler, 1,000 keys, concurrency=32"
    return against_peers(title, "msg/s", race(rounds, entrants, orders), _TARGETS)
