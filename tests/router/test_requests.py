"""Asking a handler, and waiting for its reply."""

import asyncio
import subprocess
import sys
import weakref
from dataclasses import dataclass
from datetime import timedelta
from functools import partial

import anyio
import pytest
from opentelemetry.sdk.trace import TracerProvider
from redis.asyncio import Redis

from headrace import (
    BrokerError,
    Depends,
    LifecycleError,
    Message,
    Reject,
    RemoteError,
    Requester,
    Router,
    blocking,
    by_type,
    event,
    in_batches,
)
from headrace.lowlevel import task_group
from headrace.middlewares import CorrelationId, Reply
from headrace.plugins import OpenTelemetry
from headrace.pubsub import from_url
from tests.support.messages import QUICKLY
from tests.support.spy import SpyPubSub
from tests.support.waiting import lines, until

pytestmark = pytest.mark.anyio
asyncio_only = pytest.mark.parametrize("anyio_backend", ["asyncio"])

ID = "_watermill_requestreply_op_id"
HAS_ERROR = "_watermill_requestreply_has_error"
ERROR = "_watermill_requestreply_error"


@dataclass
class Stock:
    count: int = 0


@event("reserved")
@dataclass
class Reserved:
    count: int


@event("refused")
@dataclass
class Refused:
    count: int


async def check(count: int) -> Stock:
    if count < 0:
        raise Reject("no such item")
    return Stock(count)


def serve(router, func=check, topic="stock", reply_topic=None, **options):
    name, middlewares = f"h{len(router.handlers)}", [Reply(reply_topic)]
    return router.add_handler(
        name, func, topic=topic, middlewares=middlewares, redelivery=QUICKLY, **options
    )


async def ask_many(requester, topic, count):
    async def ask(number):
        assert await requester.request(topic, number, reply=Stock, timeout=60) == Stock(number)

    async with task_group() as tasks:
        for number in range(count):
            tasks.start_soon(ask, number)


async def test_each_caller_gets_its_own_reply_through_one_subscription(no_task_survives):
    router, check_tasks = Router("test", bus := SpyPubSub()), no_task_survives()
    serve(router, concurrency=8)
    async with router:
        async with Requester(bus) as requester:
            await ask_many(requester, "stock", 50)
            await ask_many(requester, "stock", 1)
        assert bus.events.count(("subscribe", "stock.replies")) == 1
        assert ("unsubscribe", "stock.replies") in bus.events
    await anyio.wait_all_tasks_blocked()
    check_tasks()


@pytest.mark.parametrize(
    ("result", "reply", "expected"),
    [
        ("text", str, "text"),
        (b"\xff", bytes, b"\xff"),
        ([Stock(1)], list[Stock], [Stock(1)]),
        ([], list[Stock], []),
        (None, Stock | None, None),
        (Stock(1), None, None),
        (Stock(1), dict, {"count": 1}),
        (Refused(1), Reserved | Refused, Refused(1)),
    ],
)
async def test_a_reply_is_read_as_a_handlers_parameter_is(router, bus, result, reply, expected):
    serve(router, lambda message: result)
    async with router, Requester(bus) as requester:
        assert await requester.request("stock", 1, reply=reply) == expected


@pytest.mark.parametrize("result", [None, {"count": "many"}])
async def test_a_reply_that_is_not_of_the_type_is_rejected(router, bus, result):
    serve(router, lambda message: result)
    async with router, Requester(bus) as requester:
        with pytest.raises(Reject, match="Stock"):
            await requester.request("stock", 1, reply=Stock)


async def test_both_ends_may_name_the_reply_topic(router, bus):
    serve(router, reply_topic="answers")
    async with router, Requester(bus, reply_topic="answers") as one, Requester(bus) as other:
        assert await one.request("stock", 1) == {"count": 1}
        assert await other.request("stock", 2, reply_topic="answers", key="k") == {"count": 2}
    assert set(await bus.topics()) == {"stock", "answers"}
    assert [message.key for message in bus.messages("stock")] == [None, "k"]


@pytest.mark.parametrize(("value", "reason"), [(-1, "no such item"), ("x", "not JSON for int")])
async def test_a_reject_reaches_the_caller_and_the_request_is_acked(router, bus, value, reason):
    serve(router)
    async with router, Requester(bus) as requester:
        with pytest.raises(RemoteError, match=reason):
            await requester.request("stock", value)
        await bus.join()


async def test_other_failures_are_retried_while_the_caller_waits(router, bus):
    async def flaky(message):
        if message.attempt == 1:
            raise OSError("a secret")
        if message.attempt == 2:
            message.nack(0)
        return message.attempt

    serve(router, flaky)
    async with router, Requester(bus) as requester:
        assert await requester.request("stock", 1) == 3
    assert len(bus.messages("stock.replies")) == 1


async def test_a_request_whose_caller_has_timed_out_is_not_started(router, bus, logs):
    calls = []
    serve(router, calls.append)
    async with Requester(bus) as requester:
        with pytest.raises(TimeoutError, match=r"'stock'.*0\.05 s"):
            await requester.request("stock", 1, timeout=timedelta(seconds=0.05))
    await anyio.sleep(0.002)  # The deadline is rounded to milliseconds.
    async with router:
        await bus.join()
    assert (calls, bus.messages("stock.replies")) == ([], [])
    assert lines(logs, "caller has timed out")


async def test_a_handler_that_skips_a_request_leaves_the_reply_to_another(router, bus):
    async def on_reserved(event: Reserved):
        return "wrong"

    async def on_refused(event: Refused):
        await until(lambda: all(handler.stats().acked for handler in skippers))
        return "right"

    skippers = [serve(router, on_reserved), serve(router, by_type(on_reserved))]
    serve(router, on_refused)
    async with router, Requester(bus) as requester:
        assert await requester.request("stock", Refused(1), reply=str) == "right"


async def test_other_outputs_and_other_messages_pass_through(router, bus):
    serve(router, lambda message: [Message("log", to="audit"), Message("1")], publish_to="out")
    async with router, Requester(bus) as requester:
        assert await requester.request("stock", 1) == 1
        await bus.publish("stock", Message("no request"))
        await bus.join()
    assert [len(bus.messages(name)) for name in ("audit", "out", "stock.replies")] == [2, 1, 1]


async def test_requests_can_be_answered_in_batches(router, bus):
    async def check_all(counts: list[int]):
        return [Stock(count) for count in counts]

    serve(router, in_batches(check_all, size=5))
    async with router, Requester(bus) as requester:
        await ask_many(requester, "stock", 5)


async def test_a_null_from_go_is_an_empty_collection_but_no_record(router, bus):
    @dataclass
    class Shelf:
        count: int = 0

    def answer(request):
        return Message("null", metadata={ID: request.metadata[ID], HAS_ERROR: "0"})

    router.add_handler("go", answer, topic="stock", publish_to="stock.replies")
    async with router, Requester(bus) as requester:
        ask = partial(requester.request, "stock", 1)
        assert await ask(reply=list[int]) == []
        assert await ask(reply=tuple[int, ...]) == ()
        assert await ask(reply=dict[str, int]) == {}
        assert await ask(reply=list[int] | None) is None
        for kind in (Shelf, int):
            with pytest.raises(Reject, match="null"):
                await ask(reply=kind)


async def test_watermills_requests_are_answered_in_its_format(router, bus):
    serve(router)
    serve(router, lambda message: None, topic="commands")
    await bus.publish("stock", *(Message(n, metadata={ID: f"op{n}"}) for n in ("1", "-1")))
    await bus.publish("commands", Message("{}", metadata={ID: "op"}))
    async with router:
        await bus.join()
    assert [(reply.payload, reply.metadata) for reply in bus.messages("stock.replies")] == [
        (b'{"count":1}', {ID: "op1", HAS_ERROR: "0"}),
        (b"null", {ID: "op-1", HAS_ERROR: "1", ERROR: "no such item"}),
    ]
    [nothing] = bus.messages("commands.replies")
    assert (nothing.payload, nothing.metadata[HAS_ERROR]) == (b"null", "0")


async def test_of_watermills_replies_the_first_to_this_request_counts(router, bus):
    @router.handler("go", topic="stock", publish_to="stock.replies")
    async def like_watermill(request):
        ours = {ID: request.metadata[ID]}
        return [
            Message("1", metadata={ID: "another", HAS_ERROR: "0"}),
            Message("{}", metadata=ours | {HAS_ERROR: "1", ERROR: "from Go"}),
            Message("2", metadata=ours | {HAS_ERROR: "0"}),
        ]

    async with router, Requester(bus) as requester:
        with pytest.raises(RemoteError, match="from Go"):
            await requester.request("stock", 1)


@pytest.mark.parametrize("in_thread", [False, True])
async def test_a_handler_can_ask_and_its_trace_and_correlation_id_carry_through(
    router, bus, in_thread
):
    async def requester():
        async with Requester(bus) as requester:
            yield requester

    async def on_loop(count: int, requester=Depends(requester, scope="router")):
        return await requester.request("stock", count, reply=Stock)

    def blocked(count: int):
        with blocking(Requester(bus)) as requester:
            return requester.request("stock", count, reply=Stock)

    trace = "0af7651916cd43dd8448eb211c80319c"
    metadata = {"correlation_id": "chain", "traceparent": f"00-{trace}-b7ad6b7169203331-01"}
    router.add_plugin(OpenTelemetry(TracerProvider()))
    func = blocked if in_thread else on_loop
    router.add_handler("h", func, topic="in", publish_to="out", middlewares=[CorrelationId()])
    serve(router)
    async with router:
        await bus.publish("in", Message("3", metadata=metadata))
        await bus.join()
    assert bus.messages("out")[0].json(Stock) == Stock(3)
    for [message] in map(bus.messages, ["stock", "stock.replies"]):
        assert message.metadata["correlation_id"] == "chain"
        assert trace in message.metadata["traceparent"]


@pytest.mark.slow
def test_a_program_that_only_makes_spans_sends_its_trace():
    program = """
import contextlib
from opentelemetry import trace
from headrace import Requester, blocking
from headrace.pubsub import from_url

span = trace.NonRecordingSpan(trace.SpanContext(1, 2, False))
with trace.use_span(span), contextlib.suppress(TimeoutError):
    blocking(Requester(bus := from_url("memory://"))).request("stock", 1, timeout=1)
assert "traceparent" in bus.messages("stock")[0].metadata
"""
    subprocess.run([sys.executable, "-c", program], check=True)


async def test_nothing_is_held_for_a_request_that_has_ended(router, bus):
    def held():
        """How many objects the requester's own containers hold."""
        return sum(
            len(part)
            for reader in requester._readers.values()
            for part in vars(reader).values()
            if isinstance(part, dict | list | set)
        )

    handler = serve(router)
    async with router, Requester(bus) as requester:
        result = weakref.ref(await requester.request("stock", 1, reply=Stock))
        with pytest.raises(RemoteError):
            await requester.request("stock", -1)
        with pytest.raises(TimeoutError):
            await requester.request("nobody", 1, timeout=0.01)
        handler.pause()
        async with task_group() as tasks:
            tasks.start_soon(partial(requester.request, "stock", 1, timeout=60))
            await until(lambda: len(bus.messages("stock")) == 3)
            tasks.cancel_scope.cancel()
        handler.resume()
        await bus.join()  # Its reply comes late.
        assert (held(), result()) == (0, None)


@pytest.mark.parametrize("closed", ["requester", "bus"])
async def test_a_close_fails_the_requests_that_wait(bus, closed):
    async def ask():
        with pytest.raises(LifecycleError, match="closed before the reply"):
            await requester.request("stock", 1, timeout=60)

    async with Requester(bus) as requester, task_group() as tasks:
        tasks.start_soon(ask)
        await until(lambda: bus.messages("stock"))
        await {"requester": requester, "bus": bus}[closed].aclose()


async def test_a_failure_to_subscribe_fails_one_request_and_the_next_tries_again():
    def refuse(topic):
        del bus.before["subscribe"]
        raise BrokerError("refused")

    serve(router := Router("test", bus := SpyPubSub()))
    async with router, Requester(bus) as requester:
        bus.before["subscribe"] = refuse
        with pytest.raises(BrokerError, match=r"stock\.replies.*refused"):
            await requester.request("stock", 1)
        await ask_many(requester, "stock", 1)
    assert len(bus.messages("stock")) == 1


@pytest.mark.parametrize("anyio_backend", ["trio"])
async def test_under_trio_it_needs_its_block(bus):
    with pytest.raises(LifecycleError, match="async with"):
        await Requester(bus).request("stock", 1)


@pytest.mark.slow
@asyncio_only
@pytest.mark.parametrize("broker", ["memory", "redis", "kafka"])
async def test_one_requester_serves_many_threads_and_lets_their_loops_end(url, topic):
    router = Router(topic, bus := from_url(url))
    requester = Requester(bus)

    async def in_own_loop():
        await ask_many(requester, topic, 3)

    def ask(number):
        assert blocking(requester).request(topic, number, timeout=60) == {"count": number}
        asyncio.run(in_own_loop())

    serve(router, topic=topic)
    async with router, requester, task_group() as tasks:
        for number in range(4):
            tasks.start_soon(anyio.to_thread.run_sync, ask, number)
    await until(lambda: not requester._readers)


@asyncio_only
@pytest.mark.parametrize("broker", ["redis", "kafka"])
async def test_two_requesters_share_a_new_reply_topic_on_a_broker(url, topic, logs):
    bus = from_url(url)
    serve(router := Router(topic, bus), topic=topic, concurrency=8)
    async with router, Requester(bus) as one, Requester(bus) as other:
        async with task_group() as tasks:
            tasks.start_soon(ask_many, one, topic, 30)
            tasks.start_soon(ask_many, other, topic, 30)
        with pytest.raises(RemoteError, match="no such item"):
            await one.request(topic, -1, timeout=60)
        with blocking(Requester(bus)) as plain:
            assert await anyio.to_thread.run_sync(plain.request, topic, 1) == {"count": 1}
    assert not lines(logs, "could not trim")


@asyncio_only
async def test_old_replies_are_trimmed_on_redis_unless_a_group_needs_them(redis_url, topic):
    serve(router := Router(topic, bus := from_url(redis_url)), topic=topic)
    replies = f"{topic}.replies"

    async def stored():
        return [entry_id for entry_id, _ in await client.xrange(replies)]

    async def is_trimmed():
        return b"1-0" not in await stored()

    async with router, Redis.from_url(redis_url) as client, Requester(bus) as requester:
        for long_ago in ("1-0", "2-0"):
            await client.xadd(replies, {"payload": "{}"}, id=long_ago)
        await client.xgroup_create(replies, "audit", id="1-0")
        await ask_many(requester, topic, 1)
        await until(is_trimmed)
        assert (await stored())[0] == b"2-0"
        await client.xgroup_destroy(replies, "audit")
        await bus.trim(replies, 60)
        assert len(await stored()) == 1


@asyncio_only
async def test_requests_work_again_after_redis_restarts(own_redis):
    serve(router := Router("test", bus := from_url(own_redis.url)))
    async with router, Requester(bus) as requester:
        await ask_many(requester, "stock", 1)
        own_redis.kill()
        own_redis.start()
        await ask_many(requester, "stock", 5)
