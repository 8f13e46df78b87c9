"""What is sent arrives equal, or is refused."""

import codecs
import math
from contextlib import suppress
from dataclasses import dataclass, make_dataclass
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from enum import Enum
from functools import cache
from pathlib import Path
from typing import Annotated, Any
from uuid import UUID

import msgspec
import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel, Field, PositiveInt, SecretStr
from redis.asyncio import Redis

from headrace import ArgumentError, ArgumentTypeError, Message, Reject, Router, event
from headrace.pubsub import from_url
from tests.support.waiting import until


class Colour(Enum):
    RED = "red"


class Inner(BaseModel):
    blob: bytes = b""


class Wider(Inner):
    more: int = 1


@dataclass
class Parcel:
    grams: PositiveInt
    label: bytes = b""


# For each annotation, values that every library must carry.
SOUND = {
    int: st.integers(-(2**63), 2**63 - 1),
    float: st.floats(allow_nan=False, allow_infinity=False),
    str: st.text(),
    bytes: st.text().map(str.encode),
    bool | None: st.none() | st.booleans(),
    datetime: st.datetimes(timezones=st.none() | st.just(UTC)),
    date: st.dates(),
    timedelta: st.timedeltas(timedelta(days=-999), timedelta(days=999)),
    Decimal: st.decimals(allow_nan=False, allow_infinity=False),
    UUID: st.uuids(),
    Colour: st.just(Colour.RED),
    tuple[int, ...]: st.lists(st.integers(0, 9)).map(tuple),
    frozenset[int]: st.frozensets(st.integers(0, 9)),
    dict[int, str]: st.dictionaries(st.integers(0, 9), st.text()),
}
ANYTHING = st.one_of(
    *SOUND.values(),
    st.sampled_from([math.inf, math.nan, 2**70, b"\xff\xfe", "\udcff", Inner(), Wider()]),
    st.sampled_from([Path("a"), SecretStr("s"), Parcel(1, b"\xfb\xff"), Parcel(-1), {1: (2,)}]),
)
ANNOTATIONS = [*SOUND, Any, Inner, Parcel, Path, SecretStr]
LIBRARIES = {
    "dataclass": lambda kind: make_dataclass("Value", [("it", kind)]),
    "constrained dataclass": lambda kind: make_dataclass(
        "Value", [("it", kind), ("count", PositiveInt, 1)]
    ),
    "msgspec": lambda kind: msgspec.defstruct("Value", [("it", kind)]),
    "pydantic": lambda kind: pydantic.create_model("Value", it=(kind, ...)),
    "pydantic dataclass": lambda kind: pydantic.dataclasses.dataclass(
        type("Value", (), {"__annotations__": {"it": kind}})
    ),
}
each_library = pytest.mark.parametrize("library", LIBRARIES)
quickly = settings(max_examples=100)
pytestmark = pytest.mark.filterwarnings("ignore:Pydantic serializer warnings")


@cache
def class_of(library, annotation, is_event):
    kind = LIBRARIES[library](annotation)
    return event("value")(kind) if is_event else kind


def holding(kind, value):
    """An instance whose field was assigned without validation, as any program may do."""
    if issubclass(kind, BaseModel):
        return kind.model_construct(it=value)
    if not hasattr(kind, "__pydantic_validator__"):
        return kind(value)
    instance = object.__new__(kind)
    instance.it = value
    return instance


def as_released(value):
    """How version 0.1.0 wrote every value."""
    return msgspec.json.encode(
        value, enc_hook=lambda model: msgspec.Raw(model.model_dump_json(by_alias=True))
    )


sound_fields = st.one_of(st.tuples(st.just(kind), values) for kind, values in SOUND.items())
any_fields = st.tuples(st.sampled_from(ANNOTATIONS), ANYTHING) | sound_fields


@each_library
@quickly
@given(field=any_fields)
def test_an_event_arrives_equal_or_is_refused(library, field):
    sent = holding(kind := class_of(library, field[0], True), field[1])
    try:
        message = Message.of(sent)
    except (ArgumentError, ArgumentTypeError):
        return
    assert message.json(kind) == sent


@each_library
@quickly
@given(field=sound_fields)
def test_an_event_of_ordinary_values_is_never_refused(library, field):
    sent = (kind := class_of(library, field[0], True))(it=field[1])
    assert Message.of(sent).json(kind) == sent


@each_library
@quickly
@given(field=any_fields, in_list=st.booleans())
def test_any_record_arrives_equal_or_is_refused(library, field, in_list):
    sent = holding(kind := class_of(library, field[0], False), field[1])
    sent, kind = ([sent], list[kind]) if in_list else (sent, kind)
    try:
        arrived = Message.of(sent).json(kind)
    except (ArgumentError, ArgumentTypeError):  # refused, or of a class that no handler can take
        return
    assert arrived == sent


@quickly
@given(st.recursive(ANYTHING, lambda v: st.lists(v) | st.dictionaries(st.text(), v), max_leaves=4))
def test_plain_values_keep_their_bytes_unless_refused(value):
    try:
        before = as_released(value)
    except (AttributeError, TypeError, ValueError):
        return
    with suppress(ArgumentError):
        assert Message.of(value).payload == before


def test_a_subclass_in_a_dataclass_is_refused_rather_than_cut_short():
    with pytest.raises(ArgumentError, match="`it` would arrive as Inner"):
        Message.of(class_of("dataclass", Inner, False)(Wider()))


def test_a_validator_that_breaks_fails_no_publish():
    kind = make_dataclass(
        "Value", [("it", Annotated[int, pydantic.AfterValidator({}.__getitem__)])]
    )
    assert Message.of(kind(1)).payload == b'{"it":1}'


@pytest.mark.parametrize(
    ("kind", "wrap"),
    [
        (Parcel, lambda parcel: parcel),
        (Parcel | None, lambda parcel: parcel),
        (list[Parcel], lambda parcel: [parcel]),
        (dict[str, Parcel], lambda parcel: {"a": parcel}),
    ],
)
def test_a_dataclass_that_pydantic_checks_keeps_its_bytes_in_base64(kind, wrap):
    sent = wrap(Parcel(1, b"\xfb\xff"))
    assert Message(as_released(sent)).json(kind) == sent


def test_a_pydantic_dataclass_keeps_a_field_that_has_an_alias():
    @pydantic.dataclasses.dataclass
    class Order:
        order_id: int = Field(default=0, alias="orderId")

    order = Order(orderId=7)
    assert Message.of(order).json(Order).order_id == 7
    assert Message.of([order]).json(list[Order]) == [order]
    assert Message.of({"a": order}).json(dict[str, Order]) == {"a": order}


@each_library
def test_none_is_no_loss_and_does_not_hide_a_later_one(library):
    kind = LIBRARIES[library](float | None)
    assert Message.of([kind(it=None), "null", Path("null")]).json()[1:] == ["null", "null"]
    with pytest.raises(ArgumentError, match="`it` is inf"):
        Message.of(kind(it=math.inf))


@pytest.mark.parametrize("kind", [Parcel, Parcel | None])
def test_pydantics_constraints_hold_in_a_plain_dataclass(kind):
    with pytest.raises(Reject, match=r"greater than 0 - at `\$\.grams`"):
        Message('{"grams": -5}').json(kind)


def test_a_model_of_pydantic_version_1_is_refused_at_start(router):
    v1 = pytest.importorskip("pydantic.v1")

    class Old(v1.BaseModel):
        id: int

    async def handle(orders: list[Old]): ...

    with pytest.raises(ArgumentTypeError, match=r"pydantic\.v1"):
        router.add_handler("h", handle, topic="in")
    with pytest.raises(ArgumentTypeError, match="cannot encode Old"):
        Message.of(Old(id=1))


def test_what_can_be_read_can_be_written():
    kind = make_dataclass("Upload", [("path", Path), ("url", pydantic.HttpUrl | None)])
    payload = b'{"path":"a/b","url":"https://example.com/"}'
    assert Message.of(Message(payload).json(kind)).payload == payload


@pytest.mark.parametrize("kind", [dict, Inner])
def test_one_byte_order_mark_is_ignored(kind):
    assert Message(codecs.BOM_UTF8 + b"{}").json(kind) == kind()
    with pytest.raises(Reject):
        Message(codecs.BOM_UTF8 * 5000 + b"{}").json(kind)


@pytest.mark.parametrize("library", ["dataclass", "pydantic"])
@pytest.mark.parametrize(
    ("payload", "cause"),
    [
        (b'\0\0\0\0\x07{"it":1}', r"x00\\x07.*schema registry"),
        (b'{"it":"hunter2"}', r"valid JSON of another shape.*\$\.it"),
        (b"<xml>hunter2", "begins with b'<xml>'"),
        (b"", "it is empty"),
    ],
)
def test_the_cause_of_an_unreadable_payload_is_named(library, payload, cause):
    with pytest.raises(Reject, match=cause) as caught:
        Message(payload).json(class_of(library, int, False))
    assert "hunter2" not in str(caught.value)
    assert caught.value.__context__ is None


async def first_value(url, topic, kind):
    router, seen = Router(topic, from_url(url)), []

    @router.handler("h", topic=topic)
    async def handle(value: kind):
        seen.append(value)

    async with router:
        return (await until(lambda: seen, 60))[0]


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize("broker", ["kafka"])
async def test_a_kafka_tombstone_is_none(url, topic):
    from aiokafka import AIOKafkaProducer

    async with from_url(url) as bus:
        async with bus.subscribe(topic):  # which creates the topic
            pass
    servers = url.partition("://")[2].partition("?")[0]
    async with AIOKafkaProducer(bootstrap_servers=servers) as producer:
        await producer.send_and_wait(topic, None, key=b"parcel")
    assert await first_value(url, topic, Parcel | None) is None


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_a_foreign_redis_entry_with_a_binary_field_is_read_as_a_dict(redis_url, topic):
    async with Redis.from_url(redis_url) as client:
        await client.xadd(topic, {"name": "logo", "image": b"\x89PNG\xff"})
    value = await first_value(redis_url, topic, dict)
    assert value["image"].encode(errors="surrogateescape") == b"\x89PNG\xff"
