from dataclasses import dataclass
from decimal import Decimal

import pytest
from cloudevents.core.bindings import kafka, rabbitmq
from cloudevents.core.v1.event import CloudEvent

from headrace import ArgumentError, Message, Reject, Router, by_type
from headrace.integrations.cloudevents import CloudEvents
from headrace.pubsub import from_url
from tests.integrations.shop import Paid, pay
from tests.support.kafka_clients import OtherClients
from tests.support.waiting import until

pytestmark = pytest.mark.anyio

MODES = ["binary", "structured"]


def sdk_event(name="order.placed", data=None, **attributes):
    return CloudEvent(
        {"type": name, "source": "/sdk", **attributes}, data or {"order": "é", "cents": 5}
    )


@pytest.mark.parametrize("mode", MODES)
async def test_events_go_both_ways_with_the_sdk_through_kafka(kafka_url, topic, mode):
    async with OtherClients(kafka_url) as others, from_url(kafka_url) as bus:
        for name in (topic, out := f"{topic}.out"):
            await others.create(name)
        async with others.producer() as producer:
            for write in (kafka.to_binary_event, kafka.to_structured_event):
                for each in map(write, (sdk_event("order.lost"), sdk_event())):
                    await producer.send(topic, each.value, headers=list(each.headers.items()))
        router = Router("app", bus, codec=CloudEvents("/shop", mode=mode))
        handler = router.add_handler("pay", by_type(pay), topic=topic, publish_to=out)
        async with router:
            await until(lambda: handler.stats().acked == 4, 60)
        records = await others.records(out)

    events = [
        kafka.from_kafka_event(kafka.KafkaMessage(dict(r.headers), r.key, r.value)) for r in records
    ]
    assert [(e.get_type(), e.get_source(), e.get_data()) for e in events] == 2 * [
        ("order.paid", "/shop", {"order": "é", "cents": 5})
    ]
    assert all(("ce_id" in dict(record.headers)) == (mode == "binary") for record in records)


async def test_the_sdks_rabbitmq_headers_are_read_and_written():
    codec, theirs = CloudEvents("/shop", prefix="ce-"), rabbitmq.to_binary_event(sdk_event())
    assert await codec.decode(Message(theirs.body, metadata=theirs.headers), Paid, "t") == Paid(
        "é", 5
    )

    ours = await codec.encode(Paid("é", 5), "t")
    event = rabbitmq.from_binary_event(rabbitmq.RabbitMQMessage(ours.metadata, None, ours.payload))
    assert (event.get_id(), event.get_data()) == (ours.uuid, {"order": "é", "cents": 5})


@pytest.mark.parametrize("mode", MODES)
async def test_a_repeated_call_repeats_its_events_ids(service, mode):
    codec = CloudEvents("/shop", mode=mode)
    service.add(lambda _: [Paid("a", 1), Paid("a", 1)], codec=codec)
    await service.run(Message(uuid="same"), Message(uuid="same"))

    ids = [(await codec.decode(m, CloudEvent, "out")).get_id() for m in service.bus.messages("out")]
    assert ids[:2] == ids[2:]
    assert ids[0] != ids[1]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("value", ["text", "12", 0, None, [1.5], {"data": {"a": None}}])
async def test_plain_values_arrive_equal(mode, value):
    codec = CloudEvents("/shop", mode=mode)
    assert await codec.decode(await codec.encode(value, "t"), type(value), "t") == value


@pytest.mark.parametrize("mode", MODES)
async def test_the_sdks_own_class_gives_and_takes_attributes(mode):
    codec = CloudEvents("/shop", mode=mode)
    sent = sdk_event(data="plain", datacontenttype="text/plain", subject="s", partitionkey="k")
    message = await codec.encode(sent, "t")

    assert (await codec.decode(message, CloudEvent, "t")).get_attributes() == sent.get_attributes()
    assert (await codec.decode(message, str, "t"), message.key) == ("plain", "k")


@pytest.mark.parametrize("value", [float("nan"), {"a": float("inf")}, sdk_event(data={1: 2})])
async def test_what_would_not_arrive_equal_is_refused(value):
    with pytest.raises(ArgumentError, match="would not arrive"):
        await CloudEvents("/shop").encode(value, "t")


async def test_long_numbers_in_a_structured_event_are_not_rounded():
    @dataclass
    class Price:
        amount: Decimal

    text = '{"id":"1","source":"s","type":"t","data":{"amount":0.12345678901234567891}}'
    price = await CloudEvents("/shop").decode(Message(text), Price, "t")
    assert price.amount == Decimal("0.12345678901234567891")


@pytest.mark.parametrize(
    "payload", ['{"order": "a", "cents": 1}', "[]", '{"time": 5}', "[" * 99_999], ids=len
)
async def test_plain_json_is_no_cloudevent(payload):
    with pytest.raises(Reject, match="not a CloudEvent"):
        await CloudEvents("/shop").decode(Message(payload), Paid, "t")
