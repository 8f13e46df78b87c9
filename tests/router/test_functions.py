"""What a function is given, and what becomes of what it returns."""

import contextvars
import threading
import time
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Annotated

import anyio
import msgspec
import pydantic
import pytest
import structlog

from headrace import Message, Reject, current_handler
from tests.support.messages import QUICKLY, numbered
from tests.support.waiting import until

pytestmark = pytest.mark.anyio


@dataclass
class Order:
    id: int


class Struct(msgspec.Struct):
    id: int


class Model(pydantic.BaseModel):
    id: int


@dataclass
class Wrapper:
    inner: Model


async def outputs_of(router, bus, func, *inputs, **options):
    router.add_handler("h", func, topic="in", publish_to="out", **options)
    await bus.publish("in", *inputs)
    async with router:
        await bus.join()
    return bus.messages("out")


@pytest.mark.parametrize(
    ("annotation", "payload", "expected"),
    [
        (bytes, b"\xff", b"\xff"),
        (str, b"caf\xc3\xa9\xff", "café\udcff"),
        (Order, b'{"id": 1}', Order(1)),
        ("Order", b'{"id": 1}', Order(1)),
        (Struct, b'{"id": 1}', Struct(1)),
        (Model, b'{"id": 1}', Model(id=1)),
        (Wrapper, b'{"inner": {"id": 1}}', Wrapper(Model(id=1))),
        (list[Model] | None, b'[{"id": 1}]', [Model(id=1)]),
        (Annotated[int, msgspec.Meta(gt=0)], b"3", 3),
        (dict, b'{"a": 1}', {"a": 1}),
    ],
)
async def test_the_annotation_says_what_it_gets(router, bus, annotation, payload, expected):
    got = []

    async def func(value: annotation, message: Message):
        got.append((value, message.payload))

    await outputs_of(router, bus, func, Message(payload))
    assert got == [(expected, payload)]


async def echo(prefix, text: str):
    return prefix + text


class Echo:
    async def __call__(self, text: str):
        return ">" + text

    def plain(self, text: str, suffix=""):
        return ">" + text + suffix


@pytest.mark.parametrize(
    "function",
    [partial(echo, ">"), Echo(), Echo().plain, lambda message: echo(">", message.payload.decode())],
)
async def test_any_kind_of_callable_will_do(router, bus, function):
    (output,) = await outputs_of(router, bus, function, Message("hi"))
    assert output.payload == b">hi"


@pytest.mark.parametrize(
    ("result", "payloads"),
    [
        (None, []),
        ([], []),
        (Message("one"), [b"one"]),
        ([Message("one"), Message("two")], [b"one", b"two"]),
        (b"\xff", [b"\xff"]),
        ("", [b""]),
        (0, [b"0"]),
        ({}, [b"{}"]),
        ([1, 2], [b"[1,2]"]),
        (Order(1), [b'{"id":1}']),
        (Model(id=1), [b'{"id":1}']),
    ],
)
async def test_the_result_is_published(router, bus, result, payloads):
    async def func(message):
        return result

    assert [m.payload for m in await outputs_of(router, bus, func, Message())] == payloads


@pytest.mark.parametrize("result", [object(), [Message(), 1]])
async def test_a_result_that_cannot_be_encoded_is_rejected(router, bus, result):
    with pytest.raises(Reject, match="result cannot be published"):
        await outputs_of(router, bus, lambda message: result, Message())


async def test_an_output_takes_the_key_unless_it_has_its_own(router, bus):
    results = [Message(), Message(key="own"), Message(key="")]
    outputs = await outputs_of(router, bus, lambda _: results, Message(key="a"), Message(key="b"))
    assert [output.key for output in outputs] == ["a", "own", None, "b", "own", None]
    assert len({output.uuid for output in outputs}) == 6


async def test_a_repeated_call_repeats_its_uuids_in_every_release(router, bus):
    async def func(message):
        return [Message(), Message(), Message(uuid="mine")]

    outputs = await outputs_of(router, bus, func, Message(uuid="u"), Message(uuid="u"))
    assert [output.uuid for output in outputs] == 2 * [
        "b7924024-d34f-82cf-bc96-e933ed2cd6ab",
        "b03e8e83-83f0-824d-a56e-616e697d7f20",
        "mine",
    ]


async def test_to_sends_an_output_elsewhere(router, bus):
    results = [Message("1"), Message("2", to="audit"), Message("3")]
    outputs = await outputs_of(router, bus, lambda _: results, Message())
    assert [output.payload for output in outputs] == [b"1", b"3"]
    assert [(m.payload, m.to) for m in bus.messages("audit")] == [(b"2", None)]


@pytest.mark.parametrize(
    ("add", "advice"),
    [("add_handler", "give the handler publish_to"), ("add_no_publisher_handler", "return None")],
)
async def test_an_output_with_nowhere_to_go_is_rejected(router, bus, add, advice):
    handler = getattr(router, add)("h", lambda _: "result", topic="in", redelivery=QUICKLY)
    await bus.publish("in", Message())
    with pytest.raises(Reject, match=advice):
        async with router:
            await bus.join()
    assert handler.stats().acked == 0


async def test_the_decorator_gives_the_function_back(router):
    assert router.handler("h", topic="in")(func := Echo()) is func
    assert list(router.handlers) == ["h"]


async def test_current_handler_describes_it_in_a_thread_too(router, bus):
    seen = []
    await outputs_of(router, bus, lambda _: seen.append(current_handler()), Message())
    (info,) = seen
    assert (info.name, info.group, info.publisher) == ("h", "test.h", bus)
    assert (info.subscribe_topic, info.publish_topic) == ("in", "out")
    assert info.subscriber_name == info.publisher_name == "MemoryPubSub"


async def test_no_call_sees_the_context_variables_of_another(router, bus):
    variable, seen = contextvars.ContextVar("variable", default=None), []

    async def func(number: int):
        seen.append(variable.get())
        variable.set(number)
        if number % 2:
            await anyio.sleep(0.001)
        assert variable.get() == number

    await outputs_of(router, bus, func, *numbered(20), concurrency=3)
    assert seen == [None] * 20


async def test_each_log_line_has_its_own_handler_topic_and_uuid(router, bus, logs):
    async def func(message):
        await anyio.sleep(0.001)
        structlog.get_logger().info("mine", expected=(current_handler().name, message.uuid))

    for name in "ab":
        router.add_handler(name, func, topic=f"topic-{name}", concurrency=5)
    async with router:
        for name in "ab":
            await bus.publish(f"topic-{name}", *numbered(10))
        await bus.join()
    mine = [line for line in logs if line["event"] == "mine"]
    assert len(mine) == 20
    for line in mine:
        assert (line["handler"], line["uuid"]) == line["expected"]
        assert line["topic"] == f"topic-{line['handler']}"
    assert [line["event"] for line in logs if line not in mine] == [
        "router running",
        "router closed",
    ]
    assert structlog.contextvars.get_contextvars() == {}


async def test_plain_functions_run_in_as_many_threads_as_concurrency(router, bus):
    barrier, threads = threading.Barrier(50), set()

    def func(message):
        threads.add(threading.get_ident())
        barrier.wait(20)

    await outputs_of(router, bus, func, *numbered(50), concurrency=50)
    assert len(threads - {threading.get_ident()}) == 50


async def test_a_thread_that_timed_out_keeps_its_key_until_it_returns(router, bus):
    events = []

    def impatient(handle):
        async def wrapped(message):
            with anyio.fail_after(0.05 if (message.payload, message.attempt) == (b"0", 1) else 20):
                return await handle(message)

        return wrapped

    def func(message):
        events.append("start")
        time.sleep(0.2 if len(events) == 1 else 0)
        events.append("end")

    await outputs_of(
        router, bus, func, *numbered(2, keys=1), concurrency=4, middlewares=[impatient]
    )
    assert events == ["start", "end"] * (len(events) // 2)


async def test_a_function_that_never_awaits_starves_nothing(router, bus):
    async def spin(message):
        time.sleep(0.0005)

    handler = router.add_handler("h", spin, topic="in")
    await bus.publish("in", *numbered(500))
    counts = [0]
    async with router:
        while counts[-1] < 500:
            await anyio.lowlevel.checkpoint()
            counts.append(handler.stats().acked)
        await until(lambda: handler.stats().acked == 500)
    assert max(after - before for before, after in pairwise(counts)) <= 6
