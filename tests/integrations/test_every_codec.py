"""What holds for every codec."""

from types import SimpleNamespace

import pytest

from headrace import Message, Requester, by_type, in_batches, in_processes
from headrace.integrations.cloudevents import CloudEvents
from headrace.integrations.protobuf import Protobuf
from headrace.integrations.schema_registry import SchemaRegistry
from headrace.middlewares import PoisonQueue, Reply
from tests.integrations import shop

pytestmark = pytest.mark.anyio

CODECS = {
    "protobuf": lambda _: Protobuf(),
    "registry-protobuf": SchemaRegistry,
    "registry-avro": lambda url: SchemaRegistry(url, subjects="topic_record"),
    "registry-json": lambda url: SchemaRegistry(url, format="json", subjects="topic_record"),
    "binary": lambda _: CloudEvents("/shop"),
    "structured": lambda _: CloudEvents("/shop", mode="structured"),
}


@pytest.fixture(params=CODECS)
def it(request, registry, service):
    codec, is_pb = CODECS[request.param](registry.url), "protobuf" in request.param
    placed, paid = (shop.PlacedPb, shop.PaidPb) if is_pb else (shop.Placed, shop.Paid)

    async def encode(*values):
        return [await codec.encode(value, "in") for value in values]

    async def outputs():
        return [await codec.decode(m, paid, "out") for m in service.bus.messages("out")]

    pay = shop.pay_pb if is_pb else shop.pay
    return SimpleNamespace(
        codec=codec, Placed=placed, Paid=paid, encode=encode, outputs=outputs, pay=pay
    )


async def test_events_arrive_equal_with_their_names_and_keys(service, it):
    service.add(it.pay, codec=it.codec)
    await service.run(
        *await it.encode(it.Placed(order="é", cents=2**63 - 1), it.Paid(order="skipped", cents=1))
    )

    assert await it.outputs() == [it.Paid(order="é", cents=2**63 - 1)]
    [output] = service.bus.messages("out")
    assert (output.metadata["name"], output.key) == ("order.paid", "é")


async def test_by_type_and_unions_tell_events_of_one_shape_apart(service, it):
    routed, either = [], []

    async def on_placed(event: it.Placed):
        routed.append(("placed", event))

    async def on_paid(event: it.Paid):
        routed.append(("paid", event))

    async def on_either(event: it.Placed | it.Paid | None):
        either.append(event)

    events = [it.Paid(order="a", cents=1), it.Placed(order="a", cents=2)]
    service.add(by_type(on_placed, on_paid), codec=it.codec)
    service.add(on_either, codec=it.codec, name="either")
    await service.run(*await it.encode(*events))

    assert routed == [("paid", events[0]), ("placed", events[1])]
    assert either == events


async def test_a_batch_keeps_its_order_and_leaves_out_what_does_not_decode(service, it):
    async def pay_all(batch: list[it.Placed]):
        return list(map(it.pay, batch))

    good = await it.encode(*(it.Placed(order="a", cents=n) for n in range(8)))
    poison = PoisonQueue("poison", max_attempts=3)
    service.add(in_batches(pay_all, size=4, wait=0.01), poison, codec=it.codec)
    await service.run(*good[:3], Message(b"\xff\xff", key="a"), *good[3:])

    assert [paid.cents for paid in await it.outputs()] == list(range(8))
    assert [entry.payload for entry in service.bus.messages("poison")] == [b"\xff\xff"]


@pytest.mark.parametrize("it", ["protobuf", "registry-avro", "structured"], indirect=True)
async def test_a_worker_process_decodes_and_encodes(service, it):
    service.add(in_processes(it.pay, workers=1), codec=it.codec)
    await service.run(*await it.encode(it.Placed(order="a", cents=1), it.Paid(order="b", cents=2)))

    assert await it.outputs() == [it.Paid(order="a", cents=1)]


async def test_a_request_gets_its_typed_reply(service, it):
    def pay_unless_free(placed: it.Placed):
        return it.pay(placed) if placed.cents else None

    service.add(pay_unless_free, Reply(), codec=it.codec, publish_to=None)
    async with service.router, Requester(service.bus, codec=it.codec) as requester:
        for reply in (it.Paid, it.Paid | None, it.Placed | it.Paid):
            answer = await requester.request(
                "in", it.Placed(order="a", cents=1), reply=reply, timeout=30
            )
            assert answer == it.Paid(order="a", cents=1)
        free = it.Placed(order="a", cents=0)
        assert await requester.request("in", free, reply=it.Paid | None, timeout=30) is None


async def test_what_does_not_decode_is_poisoned_at_once_with_its_bytes(service, it):
    [good] = await it.encode(it.Placed(order="a" * 20, cents=1))
    bad = [
        Message(p, metadata=good.metadata)
        for p in (good.payload[:-8], b"\xff" * 9, b"\0\0\0\0\x63abc")
    ]
    service.add(it.pay, PoisonQueue("poison", max_attempts=5), codec=it.codec)
    await service.run(*bad, good)

    entries = service.bus.messages("poison")
    assert [entry.payload for entry in entries] == [message.payload for message in bad]
    assert {entry.metadata["attempts_poisoned"] for entry in entries} == {"1"}
    assert len(await it.outputs()) == 1


async def test_a_tombstone_is_none_and_an_event_of_defaults_is_not(service, it):
    seen = []

    async def note(event: it.Placed | None):
        seen.append(event)

    empty = shop.PlacedPb() if it.Placed is shop.PlacedPb else shop.Placed("", 0)
    service.add(note, codec=it.codec)
    await service.run(Message(), *await it.encode(empty))

    assert seen == [None, empty]
