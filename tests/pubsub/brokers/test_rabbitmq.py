"""What is particular to RabbitMQ."""

from datetime import UTC, datetime

import aio_pika
import aiormq
import anyio
import pytest

from headrace import BrokerError, Message, PublishError, consume
from headrace.lowlevel import task_group
from tests.cli.command import HEADRACE
from tests.support.messages import numbered
from tests.support.waiting import until

pytestmark = [pytest.mark.anyio, pytest.mark.broker]


@pytest.fixture
def server(amqp_server):
    return amqp_server


@pytest.fixture
async def channel(amqp_url):
    async with await aio_pika.connect(amqp_url) as connection:
        yield await connection.channel()


async def take(bus, topic, count, group="g", **options):
    taken = []
    with anyio.fail_after(20):
        async with consume(bus, topic, group=group, **options) as messages:
            while len(taken) < count:
                taken.append(await anext(messages))
                taken[-1].ack()
    return taken


async def numbers(*arguments, **options):
    return [int(message.payload) for message in await take(*arguments, **options)]


def warnings_in(logs):
    return [line for line in logs if line["log_level"] == "warning"]


async def test_the_first_group_gets_what_nobody_read_ahead_of_the_rest(bus, topic, logs):
    await bus.publish(topic, *numbered(300, keys=1))
    for group, start in [("latest", "latest"), ("first", None), ("second", None)]:
        async with bus.subscribe(topic, group=group, start=start):
            pass
    await bus.publish(topic, *numbered(1, 300, keys=1))

    assert [(each["group"], each["messages"]) for each in warnings_in(logs)] == [("second", 300)]
    assert (await bus.backlog(topic, "first")).waiting == 301
    assert (await bus.backlog(topic, "second")).waiting == 1
    assert await numbers(bus, topic, 1, "second") == await numbers(bus, topic, 1, "latest") == [300]
    assert await numbers(bus, topic, 301, "first", prefetch=20) == list(range(301))


@pytest.mark.parametrize("batch", [1, 7, 50])
async def test_a_group_that_starts_amid_publishes_gets_them_all_in_order(bus, topic, batch):
    async def publish():
        for start in range(0, 40 * batch, batch):
            await bus.publish(topic, *numbered(batch, start, keys=1))

    async with task_group() as tasks:
        tasks.start_soon(publish)
        await anyio.sleep(0.03)
        assert await numbers(bus, topic, 40 * batch) == list(range(40 * batch))


async def test_a_batch_that_came_back_just_before_the_group_started_keeps_its_place(
    bus, topic, monkeypatch
):
    came_back, group_reads = anyio.Event(), anyio.Event()
    basic_publish, basic_consume = aiormq.Channel.basic_publish, aiormq.Channel.basic_consume

    async def late_publish(channel, body, *, routing_key, **options):
        if routing_key.endswith(":#unread"):
            came_back.set()
            await group_reads.wait()
        return await basic_publish(channel, body, routing_key=routing_key, **options)

    async def noted_consume(channel, queue, *arguments):
        reply = await basic_consume(channel, queue, *arguments)
        if queue == f"{topic}:g":
            group_reads.set()
        return reply

    async def publish():
        for start in (0, 100):
            await bus.publish(topic, *numbered(100, start, keys=1))

    monkeypatch.setattr(aiormq.Channel, "basic_publish", late_publish)
    monkeypatch.setattr(aiormq.Channel, "basic_consume", noted_consume)
    async with task_group() as tasks:
        tasks.start_soon(publish)
        await came_back.wait()
        assert await numbers(bus, topic, 200, prefetch=2) == list(range(200))


def freeze(server, queue, seconds):
    """Keep the queue's process from answering."""
    server.control(
        "eval",
        f'{{ok, Q}} = rabbit_amqqueue:lookup(rabbit_misc:r(<<"/">>, queue, <<"{queue}">>)), '
        "P = whereis(element(1, amqqueue:get_pid(Q))), "
        f"erlang:suspend_process(P), timer:sleep({seconds * 1000}), erlang:resume_process(P).",
    )


async def test_what_nobody_read_keeps_its_place_though_its_queue_is_slow(server, bus, topic):
    await bus.publish(topic, *numbered(50, keys=1))
    async with consume(bus, topic, group="g", prefetch=10) as messages:
        message = await anext(messages)
        await bus.publish(topic, *numbered(1, 50, keys=1))
        await anyio.to_thread.run_sync(freeze, server, f"{topic}:#unread", 3)
        assert (await bus.backlog(topic, "g")).pending == 10
        with anyio.fail_after(20):
            for number in range(1, 51):
                message.ack()
                message = await anext(messages)
                assert int(message.payload) == number


async def test_a_queue_that_is_slow_to_answer_is_not_taken_for_empty(server, bus, topic):
    await take(bus, topic, 0)
    await bus.publish(topic, Message())
    counts = set()

    async def watch():
        while True:
            counts.add((await bus.backlog(topic, "g")).waiting)
            await anyio.sleep(0.05)

    async with task_group() as tasks:
        tasks.start_soon(watch)
        await anyio.to_thread.run_sync(freeze, server, f"{topic}:g", 1)
        tasks.cancel_scope.cancel()
    assert counts == {1}


@pytest.mark.parametrize("request_", ["queue_declare", "queue_bind", "exchange_bind"])
async def test_a_group_that_starts_while_its_poison_topic_is_checked_gets_each_entry_once(
    bus, topic, monkeypatch, request_
):
    async def after_the_group_has_started(channel, *names, **options):
        monkeypatch.undo()
        await take(bus, topic, 0)
        return await getattr(channel, request_)(*names, **options)

    monkeypatch.setattr(aiormq.Channel, request_, after_the_group_has_started)
    await bus.check_topic(topic)
    await bus.publish(topic, Message("1"))
    assert (await bus.backlog(topic, "g")).waiting == 1


async def test_a_private_reader_takes_nothing_from_the_first_group(bus, topic):
    await bus.publish(topic, Message("0", key="k"))
    async with bus.subscribe(topic) as staying:
        async with bus.subscribe(topic) as leaving:
            await bus.publish(topic, Message("1", key="k"))
            assert [message.payload for message in await leaving.fetch(9)] == [b"1"]
        assert [message.payload for message in await staying.fetch(9)] == [b"1"]
        await bus.publish(topic, Message("2", key="k"))
    await bus.publish(topic, Message("3", key="k"))

    assert await numbers(bus, topic, 4) == [0, 1, 2, 3]
    assert (await bus.backlog(topic, "g")).waiting == 0


async def test_nothing_is_kept_twice_once_a_watched_topic_has_a_group(bus, topic):
    async with bus.subscribe(topic):
        await bus.publish(topic, Message("1"))
        await take(bus, topic, 0)
        async with bus.subscribe(topic):
            await bus.publish(topic, Message("2"))
    assert (await bus.backlog(topic, "g")).waiting == 2


async def test_a_private_reader_that_is_gone_has_nothing_kept(bus, channel, topic):
    queue = await channel.declare_queue(f"{topic}_go", durable=True)
    await queue.bind(await channel.declare_exchange(topic, "fanout", durable=True))
    async with bus.subscribe(topic):
        await bus.publish(topic, Message("kept"))
    await bus.publish(topic, Message("only for Go"))

    await take(bus, topic, 0)
    assert (await bus.backlog(topic, "g")).waiting == 1


async def test_replies_that_were_read_are_not_kept(bus, topic):
    async with bus.subscribe(replies := f"{topic}.replies"):
        await bus.publish(replies, Message())
    await take(bus, replies, 0)
    assert (await bus.backlog(replies, "g")).waiting == 0


async def test_a_topic_of_the_longest_name_can_be_watched(bus, topic):
    async with bus.subscribe(topic := topic.ljust(120, "x")):
        await bus.publish(topic, Message("1"))
    assert await numbers(bus, topic, 1) == [1]


async def test_a_private_reader_leaves_without_a_warning(bus, topic, logs):
    for number in range(20):
        async with bus.subscribe(topic) as reader:
            await bus.publish(topic, Message(str(number)))
            await reader.fetch(1)
    assert warnings_in(logs) == []


async def test_a_deleted_group_loses_its_messages_and_its_place_as_the_first(bus, topic):
    await bus.delete_group(topic, "never-made")
    await bus.publish(topic, Message("1"), Message("2"))
    await take(bus, topic, 1)
    await bus.delete_group(topic, "g")
    assert await bus.backlog(topic, "g") is None

    await bus.publish(topic, Message("3"))
    assert await numbers(bus, topic, 1, "other") == [3]


async def test_a_running_member_binds_a_deleted_exchange_again(bus, brief_bus, channel, topic):
    async with brief_bus.subscribe(topic, group="g", start="latest") as member:
        await channel.exchange_delete(topic)

        async def is_routed():
            await bus.publish(topic, Message("probe"))
            return (await bus.backlog(topic, "g")).waiting

        await until(is_routed)
        assert (await member.fetch(1))[0].payload == b"probe"


async def test_a_new_member_works_off_a_backlog_during_an_alarm(server, bus, topic):
    await bus.publish(topic, *numbered(10, keys=1))
    await take(bus, topic, 1)
    await anyio.to_thread.run_sync(server.control, "set_vm_memory_high_watermark", "absolute", "1")
    try:
        assert await numbers(bus, topic, 9) == list(range(1, 10))
    finally:
        await anyio.to_thread.run_sync(server.control, "set_vm_memory_high_watermark", "0.6")


@pytest.mark.parametrize("command", ["tail {} t --since 5m", "poison list {} t", "stats {}"])
async def test_the_command_says_what_it_cannot_do(amqp_url, command):
    result = await anyio.run_process([HEADRACE, *command.format(amqp_url).split()], check=False)
    assert result.returncode
    assert b"cannot" in result.stderr
    assert b"Traceback" not in result.stderr


async def test_an_exchange_of_another_type_is_refused(bus, channel, topic):
    await channel.declare_exchange(topic, "topic", durable=True)
    with pytest.raises(BrokerError, match="inequivalent arg 'type'"):
        async with bus.subscribe(topic, group="g"):
            pass


async def test_a_queue_made_by_another_program_is_used_as_it_is(bus, channel, topic):
    arguments = {"x-max-length": 1, "x-overflow": "reject-publish"}
    queue = await channel.declare_queue(f"{topic}:g", durable=True, arguments=arguments)
    await queue.bind(exchange := await channel.declare_exchange(topic, "fanout", durable=True))
    headers = {"n": 5, "raw": bytearray(b"\xff"), "at": datetime(2020, 1, 1, tzinfo=UTC)}
    await exchange.publish(aio_pika.Message(b"foreign", message_id="id", headers=headers), "")

    with pytest.raises(PublishError, match="it may be full"):
        await bus.publish(topic, Message("one too many"))

    [message] = await take(bus, topic, 1)
    assert (message.uuid, message.payload) == ("id", b"foreign")
    assert message.metadata == {"n": "5", "raw": "\udcff", "at": '"2020-01-01T00:00:00Z"'}
