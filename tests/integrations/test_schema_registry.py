import json
import logging
from dataclasses import dataclass, field, make_dataclass
from datetime import UTC, date, datetime
from decimal import Decimal
from enum import Enum
from typing import Any, Literal
from uuid import UUID

import anyio
import msgspec
import pydantic
import pytest
from confluent_kafka.schema_registry import SchemaRegistryClient, header_schema_id_serializer
from confluent_kafka.schema_registry.avro import AvroDeserializer, AvroSerializer
from confluent_kafka.schema_registry.json_schema import JSONDeserializer, JSONSerializer
from confluent_kafka.schema_registry.protobuf import ProtobufDeserializer, ProtobufSerializer
from confluent_kafka.serialization import SerializationContext

from headrace import (
    ArgumentError,
    ArgumentTypeError,
    BrokerError,
    Message,
    Reject,
    Requester,
    Router,
    by_type,
    in_batches,
    in_processes,
)
from headrace.integrations.schema_registry import SchemaRegistry
from headrace.middlewares import PoisonQueue, Reply, Timeout
from headrace.pubsub import from_url
from tests.integrations.shop import NotePb, Paid, PaidPb, Placed, PlacedPb, pay, pay_pb
from tests.support.kafka_clients import OtherClients
from tests.support.waiting import lines, until

pytestmark = pytest.mark.anyio


def avro(name="Placed", **types):
    fields = [{"name": name, "type": kind} for name, kind in types.items()]
    return json.dumps({"type": "record", "name": name, "namespace": "com.shop", "fields": fields})


def their_writer(client, format, name, conf):
    """Takes an order and its cents, and a context."""
    if format == "protobuf":
        kind = {"Placed": PlacedPb, "Paid": PaidPb}[name]
        write = ProtobufSerializer(kind, client, conf)
        return lambda fields, context: write(kind(**fields), context)
    if format == "json":
        return JSONSerializer(json.dumps({"title": name, "type": "object"}), client, conf=conf)
    return AvroSerializer(client, avro(name, order="string", cents="long"), conf=conf)


@pytest.mark.parametrize("format", ["avro", "protobuf", "json"])
async def test_records_go_both_ways_with_confluents_serializers_through_kafka(
    kafka_url, registry, topic, format
):
    client, out = SchemaRegistryClient({"url": registry.url}), f"{topic}.out"
    conf = {"subject.name.strategy.type": "TOPIC_RECORD"}
    in_header = conf | {"schema.id.serializer": header_schema_id_serializer}
    async with OtherClients(kafka_url) as others, from_url(kafka_url) as bus:
        for name in (topic, out):
            await others.create(name)
        async with others.producer() as producer:
            for cents, each in enumerate([("Placed", conf), ("Paid", conf), ("Placed", in_header)]):
                context = SerializationContext(topic, "value", [])
                value = their_writer(client, format, *each)({"order": "é", "cents": cents}, context)
                await producer.send(topic, value, headers=context.headers)
        codec = SchemaRegistry(registry.url, format="json" if format == "json" else "avro")
        router, function = Router("app", bus, codec=codec), pay_pb if format == "protobuf" else pay
        handler = router.add_handler("pay", by_type(function), topic=topic, publish_to=out)
        async with router:
            await until(lambda: handler.stats().acked == 3, 60)
        records = await others.records(out)

    client, conf = (
        SchemaRegistryClient({"url": registry.url}),
        {"subject.name.strategy.type": "TOPIC"},
    )
    read, kind = {
        "avro": (AvroDeserializer(client, conf=conf), dict),
        "json": (JSONDeserializer(None, None, client, conf), dict),
        "protobuf": (ProtobufDeserializer(PaidPb, conf, client), PaidPb),
    }[format]
    values = [read(record.value, SerializationContext(out, "value")) for record in records]
    assert values == [kind(order="é", cents=0), kind(order="é", cents=2)]
    assert registry.subjects[f"{out}-value"]


class Colour(Enum):
    RED = "red"


@dataclass
class Line:
    sku: UUID
    parts: "list[Line]" = field(default_factory=list)


class Card(msgspec.Struct, tag=True, rename="camel"):
    last_digits: str


class Cash(msgspec.Struct, tag=True):
    pass


FIELDS = {
    "at": (datetime, datetime(2030, 1, 2, 3, 4, 5, 6, UTC)),
    "day": (date | None, date(1960, 1, 2)),
    "price": (Decimal, Decimal("-12.50")),
    "raw": (bytes, b"\xff\0"),
    "colour": (Colour, Colour.RED),
    "size": (Literal["s", "m"], "m"),
    "tags": (tuple[str, ...] | None, ("a", "b")),
    "counts": (dict[str, float], {"a": 0.1}),
    "lines": (list[Line], [Line(UUID(int=1), [Line(UUID(int=2))])]),
}
TYPES = [(name, kind) for name, (kind, _) in FIELDS.items()]


@pytest.mark.parametrize("format", ["avro", "json"])
@pytest.mark.parametrize(
    "kind",
    [
        make_dataclass("Order", TYPES),
        msgspec.defstruct("Order", TYPES),
        pydantic.create_model("Order", **{name: (kind, ...) for name, kind in TYPES}),
    ],
    ids=["dataclass", "struct", "pydantic"],
)
async def test_a_classs_own_schema_holds_its_values(registry, format, kind):
    value = kind(**{name: value for name, (_, value) in FIELDS.items()} | {"raw": "é\0".encode()})
    message = await SchemaRegistry(registry.url, format=format).encode(value, "t")

    assert await SchemaRegistry(registry.url).decode(message, kind, "t") == value


@pytest.mark.parametrize(
    ("kind", "value"),
    [(Card | Cash, Card("12")), (Card | Cash, Cash()), (float, float("inf")), (int | str, "1")],
)
async def test_avro_holds_unions_and_infinity(registry, kind, value):
    codec, holder = SchemaRegistry(registry.url), msgspec.defstruct("Holder", [("it", kind)])
    assert (await codec.decode(await codec.encode(holder(value), "t"), holder, "t")).it == value


@pytest.mark.parametrize(
    ("kind", "value", "schema"),
    [
        (datetime, datetime(2030, 1, 2), None),
        (Decimal, Decimal("0.1234567891"), None),
        (int, 2**63, None),
        (int, "5", None),
        (float, 0.1, avro(it="float")),
        (str, "not in the schema", avro(other=["null", "string"])),
    ],
)
async def test_what_avro_would_change_is_refused(registry, kind, value, schema):
    holder = make_dataclass("Holder", [("it", kind, None)])
    codec = SchemaRegistry(registry.url, schemas={holder: schema} if schema else None)
    with pytest.raises(ArgumentError, match="Holder"):
        await codec.encode(holder(value), "t")


class Stamp(pydantic.BaseModel):
    at: pydantic.AwareDatetime = pydantic.Field(alias="At")


@pytest.mark.parametrize("value", ["text", 5, Stamp(At=datetime(2030, 1, 2, tzinfo=UTC))])
async def test_avro_holds_scalars_and_aliased_fields(registry, value):
    codec = SchemaRegistry(registry.url)
    assert await codec.decode(await codec.encode(value, "t"), type(value), "t") == value


async def test_a_class_with_no_avro_schema_is_told_to_give_one(registry):
    with pytest.raises(ArgumentTypeError, match="schemas="):
        await SchemaRegistry(registry.url).encode(make_dataclass("A", [("it", Any)])(1), "t")


async def test_added_fields_have_defaults_and_each_version_reads_the_other(registry):
    added = [("note", str | None, None), ("tip", int | None, 5), ("tags", tuple[str, ...], ())]
    newer = make_dataclass("Placed", added, bases=(Placed,))
    codec = SchemaRegistry(registry.url)

    assert await codec.decode(await codec.encode(Placed("a", 1), "t"), newer, "t") == newer("a", 1)
    assert await codec.decode(await codec.encode(newer("a", 1), "t"), Placed, "t") == Placed("a", 1)
    assert json.loads(registry.schemas[-1]["schema"])["fields"][2:] == [
        {"name": "note", "type": ["null", "string"], "default": None},
        {"name": "tip", "type": ["long", "null"], "default": 5},
        {"name": "tags", "type": {"type": "array", "items": "string"}, "default": []},
    ]


async def test_without_registering_the_subjects_latest_schema_is_used(registry):
    codec = SchemaRegistry(registry.url, register=False)
    with pytest.raises(ArgumentError, match="Subject not found"):
        await codec.encode(Paid("a", 1), "t")
    await SchemaRegistry(registry.url).encode(Placed("a", 1), "t")

    for value in (Paid("a", 1), {"order": "a", "cents": 1}):
        assert await codec.decode(await codec.encode(value, "t"), Any, "t") == {
            "order": "a",
            "cents": 1,
        }
    assert len(registry.schemas) == 1


async def test_a_second_class_in_a_topic_is_refused_with_the_fix(registry):
    codec = SchemaRegistry(registry.url)
    await codec.encode(Placed("a", 1), "t")
    with pytest.raises(ArgumentError, match='subjects="topic_record"'):
        await codec.encode(Paid("a", 1), "t")


async def test_a_reply_has_a_subject_of_its_own(service, registry):
    codec = SchemaRegistry(registry.url)
    service.add(pay, Reply(), codec=codec, publish_to=None)
    async with service.router, Requester(service.bus, codec=codec) as requester:
        assert await requester.request("in", Placed("a", 1), reply=Paid, timeout=30) == Paid("a", 1)
    assert list(registry.subjects) == ["in-value", "in.replies-value"]


@pytest.mark.parametrize(
    ("value", "kind"),
    [(NotePb(text="a"), PlacedPb), (PlacedPb(), Placed), (Placed("a", 1), PlacedPb)],
)
async def test_a_record_of_another_class_or_format_is_rejected(registry, value, kind):
    codec = SchemaRegistry(registry.url)
    message = await codec.encode(value, "t")
    with pytest.raises(Reject):
        await codec.decode(message, kind, "t")
    assert await codec.decode(message, type(value), "t") == value


async def test_a_schema_is_asked_for_once_and_then_needs_no_registry(registry):
    message = await SchemaRegistry(registry.url).encode(Placed("a", 1), "t")
    codec, registry.requests = SchemaRegistry(registry.url), 0
    async with anyio.create_task_group() as tasks:
        for _ in range(50):
            tasks.start_soon(codec.decode, message, Placed, "t")
    registry.fault = "drop"

    assert await codec.decode(message, Placed, "t") == Placed("a", 1)
    assert registry.requests == 1


FAULTS = [
    "drop",
    (503, b"busy"),
    (403, {"error_code": 40301}),
    (404, b"no route"),
    (200, b"<html>"),
]


@pytest.mark.parametrize("fault", FAULTS, ids=str)
async def test_an_outage_poisons_nothing_and_leaks_no_password(
    service, registry, logs, caplog, fault
):
    caplog.set_level(logging.DEBUG)
    message = await SchemaRegistry(registry.url).encode(Placed("a", 1), "in")
    registry.fault = fault
    service.add(pay, PoisonQueue("poison", max_attempts=1), codec=SchemaRegistry(registry.url))
    async with service.router:
        await service.send(message)
        await until(lambda: lines(logs, "outage"))
        registry.mend()
        await until(lambda: service.bus.messages("out"))

    assert service.bus.messages("poison") == []
    assert "hunter2" not in str(logs) + caplog.text


async def pay_all(batch: list[Placed]):
    return list(map(pay, batch))


@pytest.mark.parametrize(
    "wrapped", [lambda: in_batches(pay_all, wait=0), lambda: in_processes(pay, workers=1)]
)
async def test_a_hanging_registry_blocks_no_loop_and_a_timeout_poisons_nothing(
    service, registry, wrapped
):
    message = await SchemaRegistry(registry.url).encode(Placed("a", 1), "in")
    registry.fault = "hang"
    guards = PoisonQueue("poison", max_attempts=1), Timeout(2)
    service.add(wrapped(), *guards, codec=SchemaRegistry(registry.url))
    async with service.router:
        await service.send(Message(message.payload))
        await until(lambda: service.router.handlers["work"].stats().nacked)
        registry.mend()
        await until(lambda: service.bus.messages("out"))

    assert service.bus.messages("poison") == []


async def test_a_result_waits_out_an_outage_without_another_call(service, registry, logs):
    calls, registry.fault = [], "drop"
    service.add(lambda m: calls.append(m) or Paid("a", 1), codec=SchemaRegistry(registry.url))
    async with service.router:
        await service.send("go")
        await until(lambda: registry.requests > 1)
        registry.mend()
        await until(lambda: service.bus.messages("out"))

    assert len(calls) == 1


async def test_a_function_that_encodes_in_an_outage_spends_no_attempt(service, registry):
    async def publish(_: bytes):
        await service.bus.publish("side", await codec.encode(Paid("a", 1), "side"))

    codec, registry.fault = SchemaRegistry(registry.url), "drop"
    with pytest.raises(BrokerError, match="cannot use the schema registry"):
        await codec.encode(Paid("a", 1), "side")
    handler = service.add(publish, PoisonQueue("poison", max_attempts=1))
    async with service.router:
        await service.send("go")
        await until(lambda: handler.stats().nacked)
        registry.mend()
        await until(lambda: service.bus.messages("side"))

    assert service.bus.messages("poison") == []


@pytest.mark.parametrize(
    "url",
    ["ada:hunter2@127.0.0.1", "http://ada:hunter2/x@127.0.0.1", "http://ada:1#hunter2@127.0.0.1"],
)
def test_a_bad_url_is_refused_without_its_password(url):
    with pytest.raises(ArgumentError, match="url must be") as caught:
        SchemaRegistry(url)
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize(
    ("format", "schema"),
    [
        ("avro", avro(order="long", cents="long")),
        ("avro", avro(order=["null", "long"], cents="long")),
        ("json", {"properties": {"order": {"type": "integer"}}}),
    ],
)
async def test_a_refusal_names_the_field_and_not_its_value(registry, format, schema):
    codec = SchemaRegistry(registry.url, format=format, schemas={Placed: schema})
    with pytest.raises(ArgumentError, match="order` does not fit") as caught:
        await codec.encode(Placed("card 4111", 1), "t")
    assert "4111" not in str(caught.value)
    assert caught.value.__context__ is None


@pytest.mark.parametrize("anyio_backend", ["asyncio", "trio"])
async def test_a_router_closes_at_once_while_a_result_waits(service, registry, logs):
    registry.fault = "drop"
    handler = service.add(lambda _: Paid("a", 1), codec=SchemaRegistry(registry.url))
    async with service.router:
        await service.send("go")
        await until(lambda: lines(logs, "outage"))

    assert (handler.stats().acked, lines(logs, "failed")) == (0, [])
