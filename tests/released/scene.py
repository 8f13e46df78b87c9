"""The names and messages in the stored data, for both the script that makes it and the tests."""

from pathlib import Path

from headrace import Message

REDIS_DATA = Path(__file__).with_name("redis.rdb")
KAFKA_DATA = Path(__file__).with_name("kafka.json")

DECADES = 2e9
"""Seconds. With this as their `ttl` or `per`, the middlewares' keys outlast the tests."""

ORDERS = [
    Message(b'{"n": 0}', uuid="0", key="a"),
    Message(b"\xff\x00", uuid="1", key="b", metadata={"correlation_id": "c", "empty": ""}),
    Message(b"", uuid="2"),
    Message("заказ".encode(), uuid="3", key="ключ", metadata={"имя": "значение"}),
    Message(b"4", uuid="4", key="a"),
    Message(b"5", uuid="5", key="b"),
    Message(b"6", uuid="6", key="c"),
    Message(b"7", uuid="7", key="b"),
    Message(b"8", uuid="8", key="a"),
]
"""The topic `orders`. The groups `stopped` and `crashed` fetched all but the last two."""

FETCHED = 7
ACKED = {"0", "2", "3", "6"}

REFUNDS = [
    Message(b"\xff" + name.encode(), uuid=name, key=name, metadata={"shop": "7"})
    for name in ("dropped", "requeued", "unresolved")
]
"""The topic `refunds`. The group `pay` poisoned each, and each uuid says what became of it."""


def contents(messages):
    return [(m.uuid, m.key, m.payload, m.metadata) for m in messages]
