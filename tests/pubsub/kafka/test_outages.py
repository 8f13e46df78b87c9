"""A broker that is locked, silent or down."""

import asyncio
import logging
import ssl
import struct
import threading
import traceback
from collections import Counter

import anyio
import pytest

from headrace import BrokerError, CloseTimeoutError, Message, PublishError, RetryLater, Router
from headrace.pubsub import from_url
from headrace.pubsub.kafka import KafkaPubSub
from tests.support import free_port
from tests.support.kafka_clients import OtherClients
from tests.support.kafka_messages import fetch, numbered, numbers, read
from tests.support.waiting import drained, lines, until

pytestmark = pytest.mark.anyio

NO_TLS = {"security_protocol": "SASL_PLAINTEXT"}


@pytest.fixture
def kafka_url(own_kafka):
    yield own_kafka.url
    own_kafka.proxy.resume()


async def test_sasl_plain_works_and_the_password_reaches_no_log(own_kafka, topic, logs, caplog):
    caplog.set_level(logging.DEBUG)
    login = f"{own_kafka.username}:{own_kafka.password}"
    async with from_url(
        f"kafka://{login}@{own_kafka.sasl_bootstrap}?create_topics=true", **NO_TLS
    ) as bus:
        await bus.publish(topic, Message("1"))
        async with bus.subscribe(topic, group=topic) as subscription:
            assert numbers(await fetch(subscription, 1)) == [1]
    assert "MetadataRequest" in caplog.text
    assert own_kafka.password not in f"{caplog.text} {logs} {bus}"


@pytest.mark.parametrize(
    ("query", "reason"),
    [("", "check the user name and password"), ("?sasl_mechanism=SCRAM-SHA-256", "does not offer")],
)
async def test_a_refused_login_fails_the_start(own_kafka, topic, logs, caplog, query, reason):
    caplog.set_level(logging.DEBUG)
    url = f"kafka://{own_kafka.username}:wrong-s3cret@{own_kafka.sasl_bootstrap}{query}"
    router = Router("r", from_url(url, **NO_TLS))
    router.add_handler("h", lambda message: None, topic=topic)
    with pytest.raises(BrokerError, match=f"{own_kafka.sasl_bootstrap}.*{reason}") as raised:
        await router.run()
    assert "s3cret" not in f"{caplog.text} {logs} {traceback.format_exception(raised.value)}"


async def test_tls_works_and_checks_the_certificate(own_kafka, topic):
    servers = own_kafka.ssl_bootstrap
    async with KafkaPubSub(servers, ssl_context=own_kafka.ssl_context(), create_topics=True) as bus:
        await bus.publish(topic, Message("1"))
        assert numbers(await read(bus, topic, 1)) == [1]
    async with KafkaPubSub(servers, ssl_context=ssl.create_default_context()) as bus:
        with pytest.raises(BrokerError, match="certificate verify failed"):
            await bus.check_connection()


@pytest.mark.parametrize("listener", ["ssl_bootstrap", "sasl_bootstrap"])
async def test_the_wrong_security_protocol_is_pointed_out(own_kafka, listener):
    async with KafkaPubSub(getattr(own_kafka, listener)) as bus:
        with pytest.raises(BrokerError, match="security_protocol"):
            await bus.check_connection()


async def test_an_unreachable_broker_fails_the_start_unless_another_answers(own_kafka, topic):
    nowhere = f"127.0.0.1:{free_port()}"
    router = Router("r", KafkaPubSub(nowhere))
    router.add_handler("h", lambda message: None, topic=topic)
    with pytest.raises(BrokerError, match=f"{nowhere} cannot be reached"):
        await router.run()
    async with KafkaPubSub([nowhere, own_kafka.bootstrap], create_topics=True) as bus:
        await bus.publish(topic, Message())


async def test_a_broker_that_creates_topics_unasked_is_not_made_to(connect, others, topic, group):
    await others.create(topic)
    router = Router("r", bus := connect(create_topics=False, metadata_max_age_ms=10))
    handler = router.add_handler("h", lambda message: None, topic=topic, group=group)
    async with router:
        await bus.publish(topic, Message())
        await drained(bus, topic, group)
        await others.admin.delete_topics([topic])
        await until(lambda: handler.state == "reconnecting")
        with pytest.raises(PublishError, match="no topic"):
            await bus.publish(topic, Message())
    assert topic not in await others.admin.list_topics()


async def test_a_batch_whose_reply_was_lost_is_stored_once(own_kafka, bus, others, topic):
    await bus.publish(topic, Message("first"))
    dropped = own_kafka.proxy.drop_reply_to(b"the second")
    await bus.publish(topic, Message("the second"))
    await bus.publish(topic, Message("third"))
    assert dropped.is_set()
    assert [r.value for r in await others.records(topic)] == [b"first", b"the second", b"third"]


@pytest.mark.parametrize("waiting", [0, 20, 200])
async def test_a_broker_that_takes_only_short_notes_has_nothing_repeated(
    bus, topic, group, waiting
):
    done, is_first = [], True

    async def handle(number: int) -> None:
        if is_first and number % 2 and number < 2 * waiting:
            raise RetryLater(2)
        await anyio.sleep(0.2 if is_first and number % 3 == 0 else 0)
        done.append(number)

    await bus.publish(topic, *numbered(3000))
    for is_first in (True, False):
        router = Router("r", bus, close_pubsubs=False)
        router.add_handler("h", handle, topic=topic, group=group, concurrency=200)
        async with router:
            await (until(lambda: len(done) > 1000) if is_first else drained(bus, topic, group))
    assert sorted(done) == list(range(3000))


async def test_publishing_and_closing_end_though_the_broker_is_silent(
    own_kafka, connect, bus, topic, group
):
    await bus.publish(topic, Message("1"))
    tasks_before = asyncio.all_tasks()
    router, errors = Router("r", connect(timeout=2.0, session_timeout=30)), []

    def put_off_a_failure(handle):
        async def watched(message):
            if message.last_error:
                errors.append(message.last_error)
                message.nack(60)
            return await handle(message)

        return watched

    router.add_middleware(put_off_a_failure)

    @router.handler("h", topic=topic, group=group, publish_to=f"{topic}.out")
    async def handle(message: Message) -> str:
        own_kafka.proxy.stall()
        return "output"

    with anyio.fail_after(30):
        async with router:
            await until(lambda: errors)
    assert isinstance(errors[0], PublishError)
    assert "gave up after 2 s" in str(errors[0])
    assert not errors[0].permanent
    await until(lambda: asyncio.all_tasks() <= tasks_before)
    own_kafka.proxy.resume()
    assert (await bus.backlog(topic, group)).waiting == 1


async def test_a_silent_broker_shows_in_the_state_and_is_ridden_out(
    own_kafka, connect, topic, group
):
    router, seen = Router("r", bus := connect(timeout=2.0)), []

    @router.handler("h", topic=topic, group=group)
    async def handle(number: int) -> None:
        seen.append(number)

    async with router:
        own_kafka.proxy.stall()
        await until(lambda: router.handlers["h"].state == "reconnecting")
        own_kafka.proxy.resume()
        await until(lambda: router.handlers["h"].state == "running")
        await bus.publish(topic, Message("1"))
        await until(lambda: seen)


async def test_a_broker_killed_under_load_loses_nothing(
    own_kafka, connect, topic, group, logs, caplog, record_property
):
    bus, output = connect(partitions=3, timeout=3.0), f"{topic}.out"
    router, calls = Router("r", bus), Counter()
    await bus.publish(topic, *numbered(3000, keys=100))

    @router.handler("h", topic=topic, group=group, publish_to=output, concurrency=16)
    async def relay(number: int) -> int:
        await anyio.sleep(0.01)
        calls[number] += 1
        return number

    async with router:
        await until(lambda: len(calls) > 500)
        own_kafka.kill()
        await anyio.to_thread.run_sync(own_kafka.start)
        await until(lambda: len(calls) == 3000, 60)
        await drained(bus, topic, group, 60)
    assert len(logs) + len(caplog.records) < 100
    assert lines(logs, "failed")
    async with OtherClients(own_kafka.url) as others:
        stored = [int(record.value) for record in await others.records(output)]
    assert set(stored) == set(range(3000))
    record_property("duplicates", len(stored) - 3000)
    print(f"{calls.total() - 3000} repeated calls and {len(stored) - 3000} duplicate outputs")


async def test_what_follows_a_publish_that_was_given_up_is_not_taken_for_its_copy(
    own_kafka, connect, others, topic
):
    async with connect(timeout=1.5) as bus:
        await others.create(topic)
        await bus.publish(topic, Message("first"))
        own_kafka.proxy.stall()
        with anyio.move_on_after(0.1):
            await bus.publish(topic, Message("cancelled"))
        with pytest.raises(PublishError, match="gave up"):
            await bus.publish(topic, Message("timed out"))
        await anyio.sleep(0.2)
        own_kafka.proxy.resume()
        await bus.publish(topic, Message("last"))
    stored = [record.value for record in await others.records(topic)]
    assert (stored[0], stored[-1]) == (b"first", b"last")
    assert len(set(stored)) == len(stored)


@pytest.mark.parametrize("outage", ["stall", "freeze"])
async def test_a_close_during_an_outage_leaves_no_thread_task_or_member(
    own_kafka, connect, others, topic, group, outage
):
    def threads():
        return {thread for thread in threading.enumerate() if "kafka" in thread.name}

    async def members():
        [answer] = await others.admin.describe_consumer_groups([group])
        return answer.to_object()["groups"][0]["members"]

    await others.create(topic)
    await others.create(f"{topic}.out")
    threads_before = threads()
    router, is_called = Router("r", bus := connect(timeout=300), close_timeout=0), anyio.Event()
    is_down = anyio.Event()
    begin, end = (own_kafka.proxy.stall, own_kafka.proxy.resume)
    if outage == "freeze":
        begin, end = own_kafka.freeze, own_kafka.thaw

    @router.handler("h", topic=topic, group=group, publish_to=f"{topic}.out")
    async def relay(payload: bytes) -> bytes:
        is_called.set()
        await is_down.wait()
        return payload

    try:
        # Every wait of Kafka's own is far longer, so only the close's deadline can end this.
        with anyio.fail_after(30), pytest.raises(CloseTimeoutError) as raised:  # noqa: PT012
            async with router:
                assert await members()
                tasks_before = asyncio.all_tasks()
                await bus.publish(topic, Message("1"))
                await is_called.wait()
                begin()
                is_down.set()
                await until(lambda: not router.handlers["h"].stats().running)
        assert "did not close" not in str(raised.value)
        assert threads() <= threads_before
        assert asyncio.all_tasks() <= tasks_before
    finally:
        end()

    async def has_no_member():
        return not await members()

    await until(has_no_member)


async def test_a_publish_gets_past_connections_that_were_dropped_in_silence(
    own_kafka, connect, topic
):
    async with connect(timeout=6) as bus:
        await bus.publish(topic, Message("0"))
        own_kafka.proxy.mute()
        await bus.publish(topic, Message("1"))
        own_kafka.proxy.mute()
        await bus.check_connection()
    async with connect() as bus:
        assert numbers(await read(bus, topic, 2)) == [0, 1]


async def test_a_quota_that_throttles_past_the_timeout_is_named_or_waited_out(
    own_kafka, connect, topic
):
    await limit_producer(own_kafka.port, client_id=topic, bytes_per_second=1000)
    async with connect(client_id=topic, timeout=3) as bus:
        problems = []
        for _ in range(4):
            try:
                await bus.publish(topic, Message(bytes(200_000)))
            except PublishError as error:
                problems.append(str(error))
    assert all("quota" in problem for problem in problems)


async def limit_producer(port, client_id, bytes_per_second):
    """Sends AlterClientQuotas, which aiokafka lacks."""

    def text(value):
        return struct.pack(">h", len(value)) + value.encode()

    one, header = struct.pack(">i", 1), struct.pack(">hhih", 49, 0, 1, -1)
    quota = text("producer_byte_rate") + struct.pack(">d?", bytes_per_second, False)
    request = header + one + one + text("client-id") + text(client_id) + one + quota + b"\0"
    async with await anyio.connect_tcp("127.0.0.1", port) as stream:
        await stream.send(struct.pack(">i", len(request)) + request)
        assert (await stream.receive())[16:18] == b"\0\0"
