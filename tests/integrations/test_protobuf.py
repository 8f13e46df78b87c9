from typing import Any

import pytest

from headrace import ArgumentError, ArgumentTypeError, Message, Reject, Router, event
from headrace.integrations.protobuf import Protobuf
from headrace.jobs import JobQueue
from headrace.pubsub.memory import MemoryPubSub
from tests.integrations.shop import NotePb, Placed, PlacedPb, pay

pytestmark = pytest.mark.anyio

codec = Protobuf()


async def test_a_class_that_is_no_event_travels_bare_under_its_full_name():
    message = await codec.encode(note := NotePb(text="hi"), "t")

    assert message.payload == note.SerializeToString()
    assert message.metadata == {"name": "shop.Paid.Note"}
    assert await codec.decode(message, Any, "t") == note


async def test_another_classs_payload_is_rejected_though_it_would_parse():
    with pytest.raises(Reject, match=r"is a shop\.Paid\.Note, not a shop\.Placed"):
        await codec.decode(await codec.encode(NotePb(text="hi"), "t"), PlacedPb, "t")


async def test_required_fields_are_required_both_ways():
    with pytest.raises(ArgumentError, match="text"):
        await codec.encode(NotePb(), "t")
    with pytest.raises(Reject, match="text"):
        await codec.decode(Message(), NotePb, "t")


@pytest.mark.parametrize("kind", [Placed, str, PlacedPb | NotePb])
async def test_a_type_that_is_not_protobuf_fails_the_start(service, kind):
    async def handle(value: kind): ...

    service.add(handle, codec=codec)
    with pytest.raises(ArgumentTypeError, match="takes generated classes"):
        await service.run()


def test_an_events_key_must_be_a_field():
    with pytest.raises(ArgumentError, match="no field 'txt'"):
        event("note", key="txt")(NotePb)


async def test_jobs_stay_json_under_a_routers_codec():
    router = Router("app", bus := MemoryPubSub(), codec=codec)
    jobs = JobQueue("jobs", bus)
    jobs.worker(router)(pay)
    async with router:
        assert await jobs.result(await jobs.submit(Placed("a", 1))) == {"order": "a", "cents": 1}
