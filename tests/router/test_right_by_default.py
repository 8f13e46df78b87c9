"""Order, loss, repeats and leaks under default settings."""

import asyncio
import gc
import inspect
import sys
import tracemalloc
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from typing import Annotated, Generic, Optional, TypeVar

import anyio
import fastapi
import httpx
import pytest

from headrace import (
    ArgumentError,
    ArgumentTypeError,
    Backoff,
    BrokerError,
    Depends,
    Message,
    PublishError,
    RemoteError,
    Requester,
    RetryLater,
    Router,
    blocking,
    event,
    in_batches,
)
from headrace.backend import PublisherWrapper
from headrace.lowlevel import printable
from headrace.middlewares import (
    CircuitBreaker,
    CorrelationId,
    Expire,
    Filter,
    IgnoreErrors,
    PoisonQueue,
    Reply,
    Retry,
    SlowLog,
    Timeout,
)
from headrace.pubsub import from_url
from tests.support.messages import QUICKLY, numbered, numbers
from tests.support.spy import SpyPubSub
from tests.support.waiting import drained, lines, until

pytestmark = pytest.mark.anyio
asyncio_only = pytest.mark.parametrize("anyio_backend", ["asyncio"])

T = TypeVar("T")


async def run(router, bus, func, messages, **options):
    options = {"publish_to": "out", "redelivery": QUICKLY, **options}
    router.add_handler("h", func, topic="in", **options)
    await bus.publish("in", *messages)
    async with router:
        await drained(bus, "in", "test.h")


@asyncio_only
@pytest.mark.parametrize("keys", [("ab", "b"), ("a", "ba"), ("a", "ac", "c")])
async def test_no_message_overtakes_one_that_waits_on_any_of_its_keys(router, bus, keys):
    done, waited = [], []

    async def handle(text: str):
        if not waited:
            waited.append(text)
            raise RetryLater(1.1)
        done.append(text)

    router.add_handler("h", handle, topic="in", order_by=lambda m: list(m.payload.decode()))
    async with router:
        for text in keys:
            await bus.publish("in", Message(text, key=text[0]))
            await anyio.sleep(0.05)
        await until(lambda: len(done) == len(keys))
    assert done == list(keys)


@asyncio_only
@pytest.mark.parametrize(("attempts", "group", "keys"), [(3, "g", 0), (1, "g", 500), (2, None, 0)])
async def test_an_outage_poisons_one_window_and_then_one_a_second(
    router, bus, attempts, group, keys
):
    is_down = True

    async def save(_: int):
        if is_down:
            raise ConnectionError

    handler = router.add_handler(
        "h", save, topic="in", group=group, start="earliest", prefetch=20, concurrency=4,
        redelivery=QUICKLY, middlewares=[PoisonQueue("poison", max_attempts=attempts)],
    )  # fmt: skip
    await bus.publish("in", *numbered(500, keys=keys))
    async with router:
        await until(lambda: handler.state == "stalled")
        began = anyio.current_time()
        await until(lambda: len(bus.messages("poison")) > 20)
        assert len(bus.messages("poison")) <= 22 + anyio.current_time() - began
        is_down = False
        await until(lambda: handler.stats().acked == 500)
        assert handler.state == "running"


async def test_payloads_that_do_not_decode_are_no_outage(router, bus):
    async def save(_: dict): ...

    poison = PoisonQueue("poison", max_attempts=3)
    await run(router, bus, save, numbered(200), prefetch=10, middlewares=[poison])
    assert len(bus.messages("poison")) == 200


@event("placed")
@dataclass
class Placed:
    id: int


@event("paid")
@dataclass
class Paid:
    id: int


@pytest.mark.parametrize("other", [Paid, Placed | Paid, Message])
def test_handlers_for_different_events_may_not_share_a_group(router, other):
    async def on_placed(_: Placed): ...

    async def on_other(_: other): ...

    router.add_handler("placed", on_placed, topic="in", group="g")
    with pytest.raises(ArgumentError, match="by_type"):
        router.add_handler("other", on_other, topic="in", group="g")
    assert list(router.handlers) == ["placed"]


@pytest.mark.parametrize("read", [lambda m: m.uuid and m, Message.copy, lambda m: m])
async def test_a_repeated_call_repeats_its_uuids_whatever_it_reads(router, bus, read):
    async def relay(_: bytes):
        return [Message("a"), read(Message("b"))]

    await run(router, bus, relay, [Message(uuid="input")] * 2)
    first = ["d7b7bca3-147e-83e9-bf48-2f913df16622", "b902c9bb-b756-8f1b-89a4-13b2ae60ea9d"]
    assert [message.uuid for message in bus.messages("out")] == first * 2


@pytest.mark.parametrize("topics", [("a", "b"), ("a", "a"), ("a", "b", "a")])
@pytest.mark.parametrize("middlewares", [[], [CorrelationId(), Retry()]])
async def test_after_a_failed_publish_only_what_is_unsent_is_published_again(topics, middlewares):
    calls, failures, stored = [], [], []

    class Flaky:
        async def publish(self, topic, *messages):
            for index, message in enumerate(messages):
                if message.payload.endswith(b"1") and len(failures) < 3:
                    failures.append(topic)
                    raise PublishError("down", unsent=messages[index:])
                stored.append(message.payload.decode())

    async def answer(_: bytes):
        calls.append(None)
        return [Message(f"{len(calls)}.{n}", to=topic) for n, topic in enumerate(topics)]

    router = Router("test", bus := from_url("memory://"), close_pubsubs=False)
    await run(router, bus, answer, numbered(1), publisher=Flaky(), middlewares=middlewares)
    assert stored == [f"1.{n}" for n in range(len(topics))]


async def test_outputs_that_wait_for_a_publisher_are_bounded_and_still_go_out():
    bus, calls = SpyPubSub(), []

    async def inflate(_: bytes):
        calls.append(None)
        return bytes(1 << 20)

    def fail(topic, _):
        if topic == "out":
            raise PublishError("down")

    bus.before["publish"] = fail
    handler = (router := Router("test", bus)).add_handler(
        "h", inflate, topic="in", publish_to="out", redelivery=QUICKLY
    )
    await bus.publish("in", *numbered(100))
    async with router:
        await until(lambda: handler.stats().nacked > 300)
        assert len(calls) <= 66
        del bus.before["publish"]
        await until(lambda: handler.stats().acked == 100)
    assert len(calls) == 100


@pytest.mark.parametrize("reply_first", [True, False])
@pytest.mark.parametrize(
    "hider", [PoisonQueue("poison", max_attempts=1), IgnoreErrors(OSError), Filter(lambda _: False)]
)
async def test_a_request_that_failed_or_was_dropped_is_no_success(router, bus, hider, reply_first):
    async def fail(_: int):
        raise OSError("disk")

    middlewares = [Reply(), hider] if reply_first else [hider, Reply()]
    router.add_handler("h", fail, topic="ask", middlewares=middlewares)
    async with router, Requester(bus) as requester:
        with pytest.raises((RemoteError, TimeoutError)):
            await requester.request("ask", 1, timeout=0.2)


@pytest.mark.parametrize("where", ["function", "dependency", "middleware"])
@pytest.mark.parametrize("waits", [False, True])
async def test_sys_exit_in_async_code_is_a_failed_attempt(router, bus, where, waits):
    async def leave(message, here):
        if waits:
            await anyio.sleep(0)
        if here == where and message.attempt == 1:
            sys.exit(0)

    async def dependency(message: Message):
        await leave(message, "dependency")

    def middleware(handle):
        async def call(message):
            await leave(message, "middleware")
            return await handle(message)

        return call

    async def function(message: Message, _=Depends(dependency)):
        await leave(message, "function")
        return message.attempt

    await run(router, bus, function, numbered(1), middlewares=[middleware])
    assert numbers(bus.messages("out")) == [2]


async def test_sys_exit_inside_a_task_group_is_a_failed_attempt(router, bus):
    async def function(message: Message):
        async with anyio.create_task_group():
            return message.attempt if message.attempt > 1 else sys.exit(0)

    await run(router, bus, function, numbered(1))
    assert numbers(bus.messages("out")) == [2]


@pytest.mark.parametrize("hangs_in", ["begin", "call", "commit", "commit with its own timeout"])
async def test_a_dependency_cleans_up_wherever_a_timeout_fires(router, bus, hangs_in):
    opened, closed = [], []

    async def part(name):
        with anyio.move_on_after(0 if "own" in hangs_in else None):
            await anyio.sleep(0.001)
        await anyio.sleep(60 if hangs_in.startswith(name) and len(opened) < 3 else 0)

    async def session():
        opened.append(None)
        try:
            await part("begin")
            yield
            await part("commit")
        finally:
            await anyio.sleep(0.01)
            closed.append(None)

    async def save(_: int, db=Depends(session)):
        await part("call")

    await run(router, bus, save, numbered(1), middlewares=[Timeout(0.1)])
    assert len(opened) == len(closed) >= 3


@asyncio_only
async def test_a_long_timeout_fires_on_time_for_each_call(router, bus):
    lasted = []

    async def hang(message: Message):
        began = anyio.current_time()
        try:
            await anyio.sleep(60 if message.attempt == 1 else 0)
        except BaseException:
            lasted.append(anyio.current_time() - began)
            raise

    await run(router, bus, hang, numbered(3), concurrency=3, middlewares=[Timeout(1)])
    assert len(lasted) == 3
    assert min(lasted) > 0.95


@asyncio_only
async def test_a_timeout_that_is_made_for_one_call_fires(router, bus):
    def as_the_message_says(handle):
        return lambda message: Timeout(float(message.payload))(handle)(message)

    async def hang(message: Message):
        await anyio.sleep(60 if message.attempt == 1 else 0)
        return type(message.last_error).__name__

    await run(router, bus, hang, [Message("1")], middlewares=[as_the_message_says])
    assert bus.messages("out")[0].payload == b"CallTimeoutError"


class Prefixed(PublisherWrapper):
    def rename(self, topic):
        return f"staging.{topic}"


@asyncio_only
async def test_a_wrapper_renames_topics_once_for_every_ability(sqlite_url):
    async with Prefixed(inner := from_url(sqlite_url)) as bus:
        await bus.publish("later", Message(uuid="a", delay=60), Message(uuid="b", delay=60))
        assert await bus.count_delayed("later") == await inner.count_delayed("staging.later") == 2
        assert await bus.cancel_delayed("later", "a")
        assert await anyio.to_thread.run_sync(partial(blocking(bus).cancel_delayed, "later", "b"))
        router = Router("test", bus, close_pubsubs=False)
        await run(router, bus, lambda m: m.payload, numbered(3), atomic=True)
        assert await inner.written("staging.out") == await inner.written("staging.in") == 3
        assert inspect.unwrap(Prefixed(bus)) is inner


@pytest.mark.skipif(sys.version_info < (3, 12), reason="eager tasks are new in Python 3.12")
@asyncio_only
async def test_a_requester_whose_subscription_fails_in_an_eager_task_says_so_and_closes():
    def refuse(_topic):
        raise BrokerError("refused")

    (bus := SpyPubSub()).before["subscribe"] = refuse
    asyncio.get_running_loop().set_task_factory(asyncio.eager_task_factory)
    try:
        async with Requester(bus) as requester:
            with pytest.raises(BrokerError, match="refused"):
                await requester.request("ask", 1)
    finally:
        asyncio.get_running_loop().set_task_factory(None)


@asyncio_only
@pytest.mark.parametrize("is_async", [True, False])
async def test_adding_and_stopping_handlers_leaks_nothing(is_async):
    bus = from_url("memory://", capacity=10)

    async def client():
        yield object()

    async def in_loop(_: bytes, it=Depends(client, scope="router")): ...

    def in_thread(_: bytes, it=Depends(client, scope="router")): ...

    async def cycle(count):
        for _ in range(count):
            handler = router.add_handler("h", in_loop if is_async else in_thread, topic="in")
            await router.run_handlers()
            await bus.publish("in", Message())
            await bus.join()
            handler.stop()
            await handler.wait_stopped()
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        async with Router("test", bus, close_when_idle=False) as router:
            before = await cycle(30)
            assert await cycle(200) - before < 200 * 1000
    finally:
        tracemalloc.stop()


def ledger():
    return "filled"


async def connect(region):
    return region


async def session(region):
    yield region


class Repository(Generic[T]):
    def __init__(self, name: Annotated[str, Depends(ledger)]):
        self.name = name

    def __eq__(self, other):
        return self.name == other

    __hash__ = None


@dataclass
class Service(Generic[T]):
    name: "Annotated[str, Depends(ledger)]"

    def __eq__(self, other):
        return self.name == other


@pytest.mark.parametrize("is_async", [True, False])
@pytest.mark.parametrize(
    "annotation",
    [
        Annotated[str, Depends(ledger)] | None,
        Optional[Annotated[str, Depends(ledger), "doc"]],  # noqa: UP045
        Annotated[Annotated[str, Depends(ledger)] | None, "doc"],
        Annotated[object, Depends(Repository[int])],
        Annotated[object, Depends(Service[int])],
        Annotated[object, Depends(partial(Repository[int]))],
        Annotated[str, Depends(lambda: connect("filled"))],
        Annotated[str, Depends(lambda: connect("filled"), scope="router")],
        Annotated[str, Depends(lambda: session("filled"))],
    ],
)
async def test_a_depends_is_filled_however_it_is_written(router, bus, annotation, is_async):
    got = []

    def plain(_: bytes, it: annotation = None):
        got.append(it)

    async def awaiting(_: bytes, it: annotation = None):
        got.append(it)

    await run(router, bus, awaiting if is_async else plain, numbered(1))
    assert got == ["filled"]


@pytest.mark.parametrize(
    ("annotation", "default"),
    [
        (bool, fastapi.Depends(ledger)),
        (Annotated[bool, fastapi.Security(ledger)], False),
        (str, fastapi.Header()),
        (list[Annotated[str, Depends(ledger)]], None),
        (str, Depends),
    ],
)
def test_a_marker_that_would_fill_nothing_is_refused_when_added(router, annotation, default):
    async def handle(_: bytes, is_admin: annotation = default): ...

    with pytest.raises(ArgumentTypeError, match=r"'is_admin'.*Depends"):
        router.add_handler("h", handle, topic="in")


async def test_a_function_that_is_also_a_fastapi_route_runs_if_all_is_given(router, bus):
    async def route(
        number: Annotated[int, fastapi.Body()], book: Annotated[str, fastapi.Depends(ledger)]
    ):
        return f"{book} {number}"

    async def for_the_user(user: Annotated[str, fastapi.Depends(ledger)]): ...

    for unfilled in (route, for_the_user):
        with pytest.raises(ArgumentTypeError, match="fastapi's Depends"):
            router.add_handler("h", unfilled, topic="in")
    await run(router, bus, partial(route, book="bound"), numbered(1))
    assert bus.messages("out")[0].payload == b"bound 0"


@pytest.mark.skipif(sys.version_info < (3, 12), reason="the type statement is new in Python 3.12")
async def test_a_parameter_may_have_a_type_that_refers_to_itself(router, bus):
    exec("type Tree = int | list[Tree]", names := {})
    tree = names["Tree"]

    async def handle(number: int, extra: tree = 1):
        return number + extra

    await run(router, bus, handle, numbered(1))
    assert numbers(bus.messages("out")) == [1]


async def test_every_duration_takes_a_timedelta(bus):
    brief, long = timedelta(milliseconds=2), timedelta(minutes=1)
    attempts = []

    async def handle(messages: list[Message]):
        attempts.append(messages[0].attempt)
        if len(attempts) == 1:
            raise RetryLater(brief)
        if len(attempts) == 2:
            raise RetryLater(brief, counts=True)
        if len(attempts) == 3:
            messages[0].nack(brief)

    router = Router("test", bus, close_timeout=long, close_pubsubs=False)
    router.add_middleware(
        SlowLog(long), Expire(long), CircuitBreaker(reset_after=long), Timeout(long),
        Retry(backoff=Backoff(brief, long), max_elapsed=long),
    )  # fmt: skip
    await run(router, bus, in_batches(handle, wait=brief), numbered(1))
    await router.close(timeout=long)
    assert attempts == [1, 1, 2, 3]


SECRET = "AAHdqTcvCH1vGWJxfSeofSAs0K5PALDsaw"


@pytest.mark.parametrize(
    "url",
    [
        f"https://ada:{SECRET}@example.com/a",
        f"https://api.telegram.org/bot110201543:{SECRET}/sendMessage",
        f"https://example.com/a?b=1&api_key={SECRET}&c=2",
        f"https://{SECRET}@example.com/repository.git",
    ],
)
async def test_a_secret_in_an_error_reaches_no_log_or_poison_entry(router, bus, logs, url):
    async def call(_: bytes):
        httpx.Response(500, request=httpx.Request("GET", url)).raise_for_status()

    poison = PoisonQueue("poison", max_attempts=2)
    await run(router, bus, call, numbered(1), middlewares=[poison])
    [entry] = bus.messages("poison")
    assert "500 Internal Server Error" in entry.metadata["reason_poisoned"]
    assert "raise_for_status" in entry.metadata["traceback_poisoned"]
    assert SECRET not in repr([logs, entry.metadata])


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("postgresql://ada:p@ss/w@db:5432/shop", "postgresql://ada:***@db:5432/shop"),
        ("redis://:hunter2@cache", "redis://:***@cache"),
        ("smtp://ada@example.com:hunter2@mail:587", "smtp://ada@example.com:***@mail:587"),
        ("X-Api-Key: abc, (b'x-auth-token', b'abc')", "X-Api-Key: *** (b'x-auth-token', b'***')"),
        ("secret_key=abc private_key='a b'", "secret_key=*** private_key=***"),
        ("host=db password='a b' user=ada", "host=db password=*** user=ada"),
        ("{'Authorization': 'Basic YTpi'}", "{'Authorization': 'Basic ***'}"),
        ('{"client_secret": "abc"}', '{"client_secret": "***"}'),
        ("?to=redis%3A%2F%2Fada%3Apw%40cache", "?to=redis%3A%2F%2Fada%3A***%40cache"),
        ("Set-Cookie: id=abc; theme=dark", "Set-Cookie: ***"),
        ("{'cookie': 'id=abc', 'n': 1}", "{'cookie': '***', 'n': 1}"),
        ("bad cookie: it has expired", "bad cookie: it has expired"),
        ("http://db:80/users/ada@example.com", "http://db:80/users/ada@example.com"),
        ("redis://[user:password@]host", "redis://[user:password@]host"),
        ("max_tokens=5, tokens=7", "max_tokens=5, tokens=7"),
        ("\x1b[2J\u202e\udcff\n", "\\x1b[2J\\u202e\\udcff\\n"),
    ],
)
def test_text_is_masked_and_escaped(text, shown):
    assert printable(text) == printable(shown) == shown


async def test_the_log_escapes_what_could_control_a_terminal(router, bus, logs):
    async def fail(message: Message):
        if message.attempt == 1:
            raise ValueError("\x1b]0;owned\x07")

    await run(router, bus, fail, [Message(uuid="\x1b[2J\r")])
    [line] = lines(logs, "message failed")
    assert all(str(value).replace("\n", "").isprintable() for value in line.values())


async def test_the_log_escapes_the_ids_that_are_bound_to_a_call(router, bus, logs):
    async def fail(message: Message):
        if message.attempt == 1:
            raise ValueError

    message = Message(uuid="\x1b[2J", metadata={"correlation_id": "\x1b[3J"})
    await run(router, bus, fail, [message], middlewares=[CorrelationId(), CircuitBreaker(1, 0.01)])
    [line] = lines(logs, "circuit breaker open")
    assert (line["uuid"], line["correlation_id"]) == ("\\x1b[2J", "\\x1b[3J")


async def test_what_a_call_publishes_carries_its_correlation_id(router, bus):
    constant = Message("always the same")

    async def notify(_: bytes):
        await bus.publish("side", constant, Message(metadata={"correlation_id": "own"}))

    inputs = [Message(metadata={"correlation_id": name}) for name in "ab"]
    await run(router, bus, notify, inputs, middlewares=[CorrelationId()])
    assert [m.metadata["correlation_id"] for m in bus.messages("side")] == ["a", "own", "b", "own"]


@pytest.mark.parametrize("when", ["subscribe", "fetch"])
async def test_a_handler_with_on_failure_stops_alone(router, bus, when):
    def revoke(*_):
        raise BrokerError("revoked", permanent=True)

    async def note(handler, error):
        failures.append((handler.name, handler.state, str(error)))

    failures, broken = [], SpyPubSub()
    broken.before[when] = revoke
    router.add_handler("broken", print, topic="in", subscriber=broken, on_failure=note)
    await run(router, bus, lambda m: m.payload, numbered(3))
    assert failures == [("broken", "failed", "revoked")]
    assert numbers(bus.messages("out")) == [0, 1, 2]


async def test_a_bus_that_routers_share_closes_with_the_last():
    bus = SpyPubSub()
    async with Router("outer", bus):
        async with Router("inner", bus):
            pass
        assert "close" not in bus.names
    assert bus.names == ["close"]
