"""Several types of event on one topic."""

from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple, TypedDict

import anyio
import msgspec
import pydantic
import pytest

from headrace import (
    AlreadyHandled,
    ArgumentError,
    ArgumentTypeError,
    Message,
    Reject,
    Router,
    by_type,
    event,
    in_batches,
)
from headrace.jobs import JobError, JobQueue
from headrace.lowlevel import marking
from headrace.pubsub import from_url
from tests.support.messages import QUICKLY
from tests.support.waiting import lines, until

pytestmark = pytest.mark.anyio


@event("order.placed", key="order_id")
@dataclass
class Placed:
    order_id: int


@event("order.paid", key="order_id")
@dataclass
class Paid:
    order_id: int


@event("order.weighed")
class Weighed(msgspec.Struct):
    grams: float


@event("order.noted", key="order_id")
class Noted(pydantic.BaseModel):
    order_id: int | None
    text: str = ""


async def run(router, bus, func, *inputs, **options):
    options = {"publish_to": "out", "redelivery": QUICKLY} | options
    handler = router.add_handler("h", func, topic="in", **options)
    await bus.publish("in", *(m if isinstance(m, Message) else Message.of(m) for m in inputs))
    async with router:
        await bus.join()
    return handler.stats()


def named(name, payload="{}"):
    return Message(payload, metadata={"name": name})


def test_an_event_is_bare_json_with_its_name_in_watermills_metadata_and_its_key():
    message = Message.of(Placed(7), metadata={"a": "b"})
    assert (message.payload, message.key) == (b'{"order_id":7}', "7")
    assert message.metadata == {"a": "b", "name": "order.placed"}
    assert Message.of(Placed(7), key="mine").key == "mine"


def test_a_key_may_be_a_property_or_an_enum():
    class Colour(Enum):
        RED = "red"

    @event("painted", key="shade")
    @dataclass
    class Painted:
        colour: Colour

        @property
        def shade(self):
            return self.colour

    assert Message.of(Painted(Colour.RED)).key == "red"


def test_a_subclass_is_the_same_event():
    @dataclass
    class Special(Placed): ...

    message = Message.of(Special(1))
    assert (message.metadata, message.key) == ({"name": "order.placed"}, "1")


def test_a_mistake_in_marking_a_class_fails_at_once():
    with pytest.raises(ArgumentTypeError, match="needs a name"):
        event(Placed)
    for kind in (Placed, Weighed, Noted):
        with pytest.raises(ArgumentError, match="no field 'id'"):
            event("other", key="id")(kind)
    for kind in (type("Plain", (), {}), TypedDict("Mapping", {"id": int})):
        with pytest.raises(ArgumentTypeError, match="above @dataclass"):
            event("other")(kind)


def test_two_events_of_one_name_on_a_topic_fail_before_the_first_message(router):
    @event("order.placed")
    @dataclass
    class Twin: ...

    async def both(event: Placed | Twin): ...
    async def one(event: Placed): ...
    async def other(event: Twin): ...
    async def makes_other(text: str) -> list[Twin]: ...

    router.add_handler("one", one, topic="in")
    for mistake in (
        lambda: router.add_handler("h", both, topic="elsewhere"),
        lambda: by_type(one, other),
        lambda: router.add_handler("h", other, topic="in"),
        lambda: router.add_handler("h", makes_other, topic="texts", publish_to="in"),
    ):
        with pytest.raises(ArgumentError, match=r"both named 'order\.placed'"):
            mistake()
    router.add_handler("h", other, topic="elsewhere")


def test_events_that_go_to_no_known_topic_may_share_a_name(router):
    @event("order.placed")
    @dataclass
    class Twin: ...

    async def one(text: str) -> Placed: ...
    async def other(text: str) -> Twin: ...

    router.add_handler("one", one, topic="a")
    router.add_handler("other", other, topic="b")


async def test_a_returned_list_is_one_message_for_each_event(router, bus):
    @event("point")
    class Point(NamedTuple):
        x: int

    async def handle(placed: Placed):
        if placed.order_id == 2:
            return Point(5)
        return [Paid(9), Weighed(1.5), Noted(order_id=None), Message("raw")]

    await run(router, bus, handle, Placed(1), Placed(2))
    assert [(m.metadata.get("name"), m.key or None) for m in bus.messages("out")] == [
        ("order.paid", "9"),
        ("order.weighed", "1"),
        ("order.noted", None),
        (None, "1"),
        ("point", "2"),
    ]


async def test_a_list_that_mixes_events_with_other_values_is_rejected(router, bus):
    async def handle(placed: Placed):
        return [Paid(1), None]

    with pytest.raises(Reject, match="mixes events"):
        await run(router, bus, handle, Placed(1))


async def test_an_event_that_would_change_is_rejected_as_a_result(router, bus):
    async def handle(placed: Placed):
        return Weighed(float("inf"))

    with pytest.raises(Reject, match=r"Weighed would not arrive.*`grams`"):
        await run(router, bus, handle, Placed(1))


async def test_a_union_goes_by_name_and_not_by_shape(router, bus):
    seen = []

    async def handle(event: Placed | Paid | Noted):
        seen.append(event)

    await run(router, bus, handle, *(sent := [Paid(1), Placed(1), Noted(order_id=1)]))
    assert seen == sent


async def test_other_events_are_acked_and_counted_and_each_name_is_logged_once(router, bus, logs):
    seen, names = [], [f"new.{number}" for number in range(30)]

    async def handle(event: Placed):
        seen.append(event)

    stats = await run(router, bus, handle, *map(named, names * 2), Placed(1))
    assert (seen, stats.acked, stats.skipped) == ([Placed(1)], 61, 60)
    assert [line["name"] for line in lines(logs, "skipping events")] == names


@pytest.mark.parametrize("sent", [Placed(1), Weighed(1.0), Noted(order_id=1)], ids=repr)
async def test_a_producer_may_add_a_field(router, bus, sent):
    seen, newer = [], Message.of(sent)
    newer.payload = b'{"added":[1],' + newer.payload[1:]

    async def handle(event: Placed | Weighed | Noted):
        seen.append(event)

    await run(router, bus, handle, newer)
    assert seen == [sent]


@pytest.mark.parametrize("wrap", [lambda func: func, by_type], ids=["plain", "by_type"])
async def test_a_message_with_no_name_is_decoded_as_the_one_class(router, bus, wrap):
    async def handle(event: Placed):
        return event.order_id

    await run(router, bus, wrap(handle), {"order_id": 3})
    assert bus.messages("out")[0].json() == 3


async def test_a_tombstone_with_a_name_is_none(router, bus):
    seen = []

    async def handle(event: Placed | Paid | None):
        seen.append(event)

    await run(router, bus, handle, named("order.paid", ""))
    assert seen == [None]


async def test_a_class_that_is_not_marked_gets_every_message(router, bus):
    @dataclass
    class Anything:
        order_id: int

    async def handle(value: Anything):
        return [value]

    await run(router, bus, handle, Placed(1), Paid(2))
    assert [m.payload for m in bus.messages("out")] == [b'[{"order_id":1}]', b'[{"order_id":2}]']


async def test_a_batch_holds_only_the_events_that_it_takes(router, bus):
    seen = []

    async def handle(events: list[Placed | Paid]):
        seen.extend(events)

    stats = await run(router, bus, in_batches(handle, size=2), Placed(1), Weighed(1), Paid(1))
    assert (seen, stats.skipped) == ([Placed(1), Paid(1)], 1)


async def test_by_type_calls_every_function_that_takes_an_event_with_uuids_of_its_own(router, bus):
    async def bill(event: Placed):
        return "bill"

    def mail(event: Placed | Paid, message: Message):
        return f"mail {message.metadata['name']}"

    stats = await run(router, bus, by_type(bill, mail), Placed(1), Weighed(1), Paid(1))
    outputs = bus.messages("out")
    assert [m.payload for m in outputs] == [b"bill", b"mail order.placed", b"mail order.paid"]
    assert (len({m.uuid for m in outputs}), stats.skipped) == (3, 1)


async def test_adding_a_function_to_by_type_changes_no_uuid_of_another(bus):
    async def bill(event: Placed):
        return "bill"

    async def mail(event: Placed):
        return "mail"

    message = Message.of(Placed(1), uuid="same")
    for handle in (by_type(mail), by_type(bill, mail)):
        await run(Router("test", bus, close_pubsubs=False), bus, handle, message)
    before, _, after = bus.messages("out")
    assert before.uuid == after.uuid


async def test_by_type_keeps_a_keys_order_across_types_through_a_failure(router, bus):
    seen = []

    async def on_placed(event: Placed, message: Message):
        await anyio.lowlevel.checkpoint()
        if message.attempt == 1:
            raise OSError
        seen.append(event)

    async def on_paid(event: Paid):
        seen.append(event)

    await run(router, bus, by_type(on_paid, on_placed), Placed(1), Paid(1), concurrency=8)
    assert seen == [Placed(1), Paid(1)]


async def test_an_inbox_keeps_a_record_for_each_function(router, bus):
    records, done = set(), []

    def once(message, work):
        if (record := marking(message)) in records:
            raise AlreadyHandled(message)
        records.add(record)
        done.append(work)

    async def bill(event: Placed, message: Message):
        once(message, "bill")

    async def mail(event: Placed, message: Message):
        if message.attempt == 1:
            raise OSError
        once(message, "mail")

    await run(router, bus, by_type(bill, mail), Placed(1))
    assert done == ["bill", "mail"]


@pytest.mark.parametrize(
    ("message", "reason"), [(named("new"), "takes the event 'new'"), (Message("{}"), "no `name`")]
)
async def test_by_type_can_reject_what_it_does_not_know(router, bus, message, reason):
    async def handle(event: Placed | Paid): ...

    with pytest.raises(Reject, match=reason):
        await run(router, bus, by_type(handle, unknown="reject"), message)


def test_by_type_refuses_what_it_cannot_route():
    async def untyped(event: dict): ...

    with pytest.raises(ArgumentTypeError, match="untyped"):
        by_type(untyped)
    with pytest.raises(ArgumentError, match="at least one"):
        by_type()
    with pytest.raises(ArgumentError, match="'skip' or 'reject'"):
        by_type(untyped, unknown="drop")


async def test_a_job_takes_an_event_and_fails_at_once_for_one_that_would_change(router, bus):
    jobs, calls = JobQueue("jobs", bus), []

    @jobs.worker(router, max_attempts=2)
    async def work(event: Placed | Paid) -> Weighed:
        calls.append(event)
        return Weighed(float("inf") if event.order_id else 1.0)

    async with router:
        assert await jobs.result(await jobs.submit(Paid(0))) == Weighed(1.0)
        with pytest.raises(JobError, match="would not arrive"):
            await jobs.result(await jobs.submit(Placed(1)))
    assert calls == [Paid(0), Placed(1)]


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize("broker", ["redis", "kafka"])
async def test_two_handlers_of_one_event_both_run_on_a_broker(url, topic):
    seen = []
    router = Router(topic, bus := from_url(url))

    async def handle(event: Paid, message: Message):
        seen.append((event, message.key))

    await bus.publish(topic, Message.of(Placed(1)), Message.of(Paid(1)))
    router.add_handler("one", handle, topic=topic)
    router.add_handler("other", by_type(handle), topic=topic)
    async with router:
        await until(lambda: len(seen) == 2, 60)
    assert seen == [(Paid(1), "1")] * 2
