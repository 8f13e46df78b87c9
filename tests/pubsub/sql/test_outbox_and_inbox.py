"""`publish_in` and `mark_handled`, in the user's own transaction."""

from contextlib import closing, suppress
from datetime import UTC, datetime, timedelta

import anyio
import pytest

from headrace import (
    AlreadyHandled,
    ArgumentError,
    ArgumentTypeError,
    BrokerError,
    Message,
    blocking,
    consume,
    in_batches,
)
from headrace.pubsub import from_url
from tests.pubsub.sql import transactions
from tests.support.databases import connect, stored
from tests.support.messages import QUICKLY, numbered, numbers
from tests.support.waiting import drained, lines, until

pytestmark = pytest.mark.anyio

ODD = "'; DROP TABLE x; -- %s :now ? {messages} $1 \0 \udcff 🌊"


class RollBack(Exception):
    pass


def kinds(*tables):
    return [
        pytest.param(url, opener, table is transactions.PLAIN, id=f"{url}-{name}")
        for table in tables
        for url, openers in table.items()
        for name, opener in openers.items()
    ]


every_kind = pytest.mark.parametrize(
    ("url", "opener", "is_plain"), kinds(transactions.PLAIN, transactions.ASYNC), indirect=["url"]
)


@pytest.fixture
def call(bus, url, opener, is_plain):
    """Calls a method in a transaction of its own: a plain one in a thread, through `blocking`."""

    async def run(method, *args, commit=True, **options):
        def plainly():
            with opener(url, **options) as transaction:
                getattr(blocking(bus), method)(transaction, *args)
                if not commit:
                    raise RollBack

        with suppress(RollBack):
            if is_plain:
                await anyio.to_thread.run_sync(plainly)
                return
            async with opener(url, **options) as transaction:
                await getattr(bus, method)(transaction, *args)
                if not commit:
                    raise RollBack

    return run


@pytest.fixture
def transaction(url):
    opener = transactions.async_sqlite if "sqlite" in url else transactions.async_psycopg
    return lambda: opener(url)


@every_kind
async def test_messages_are_published_if_and_only_if_the_transaction_commits(bus, call):
    odd = Message(bytes(range(256)), uuid=ODD, key=ODD, metadata={ODD: ODD})
    await call("publish_in", ODD, Message("lost"), commit=False)
    await call("publish_in", ODD, odd, *numbered(250))
    await call("publish_in", ODD, Message("lost"), commit=False)
    first, *rest = await stored(bus, ODD)
    assert (first.payload, first.uuid, first.key) == (odd.payload, ODD, ODD)
    assert (first.metadata, numbers(rest)) == ({ODD: ODD}, list(range(250)))
    assert await bus.topics() == {ODD: []}


@every_kind
async def test_a_message_is_marked_if_and_only_if_the_transaction_commits(call):
    message = Message(uuid=ODD)
    await call("mark_handled", message, commit=False)
    await call("mark_handled", message)
    with pytest.raises(AlreadyHandled):
        await call("mark_handled", message)


@every_kind
async def test_a_connection_that_is_in_no_transaction_is_refused(bus, call):
    for arguments in (["publish_in", "t", Message()], ["mark_handled", Message()]):
        with pytest.raises(ArgumentError, match="not in a transaction"):
            await call(*arguments, begin=False)
    assert await bus.written("t") == 0


@pytest.mark.parametrize(
    ("url", "opener", "is_plain"),
    [k for k in kinds(transactions.PLAIN, transactions.ASYNC) if k.id.endswith("-session")],
    indirect=["url"],
)
async def test_sqlalchemy_in_autocommit_mode_is_refused(call):
    with pytest.raises(ArgumentError, match="AUTOCOMMIT"):
        await call("publish_in", "t", Message(), isolation_level="AUTOCOMMIT")


async def test_a_plain_connection_can_be_used_from_async_code(bus, url):
    with closing(connect(url)) as connection:
        connection.execute("BEGIN")
        connection.execute("CREATE TABLE orders (id integer)")
        await bus.publish_in(connection, "t", Message("1"))
        connection.execute("COMMIT")
    assert numbers(await stored(bus, "t")) == [1]


async def test_wrong_arguments_say_what_to_change(bus, url, transaction):
    with pytest.raises(ArgumentTypeError, match=r"not builtins\.str"):
        await bus.publish_in("topic", "t", Message())
    async with transaction() as connection:
        with pytest.raises(ArgumentTypeError, match="plain connection"):
            blocking(bus).publish_in(connection, "t", Message())
        with pytest.raises(ArgumentTypeError, match=r"Message\.of"):
            await bus.publish_in(connection, "t", {"id": 1})
        with pytest.raises(ArgumentTypeError, match="second parameter"):
            await bus.mark_handled(connection, {"id": 1})


async def test_a_transaction_on_another_database_is_refused(bus, tmp_path):
    with pytest.raises(ArgumentError, match="the transaction is on"):
        with transactions.plain_sqlite3(f"sqlite:///{tmp_path}/other.db") as connection:
            await bus.publish_in(connection, "t", Message())


async def test_tables_of_a_later_version_are_not_written_to(bus, url, query, transaction):
    await bus.create_tables()
    query("UPDATE {}version SET version = 3")
    async with from_url(url) as fresh, transaction() as connection:
        with pytest.raises(BrokerError, match="upgrade headrace"):
            await fresh.publish_in(connection, "t", Message())
    assert query("SELECT count(*) FROM {}outbox") == [(0,)]


async def test_the_outbox_and_direct_publishes_keep_one_order(bus, transaction):
    for start in range(0, 9000, 3000):
        async with transaction() as connection:
            await bus.publish_in(connection, "t", *numbered(2999, start))
        await bus.publish("t", Message(str(start + 2999)))
    assert await bus.written("t") == 9000
    assert numbers(await stored(bus, "t")) == list(range(9000))


@pytest.mark.parametrize("group", ["g", None])
async def test_a_reader_that_starts_at_the_latest_skips_the_outbox_and_is_woken_by_it(
    bus, transaction, group
):
    async with transaction() as connection:
        await bus.publish_in(connection, "t", *numbered(2500))
    async with consume(bus, "t", group=group, start="latest") as messages:
        async with transaction() as connection:
            await bus.publish_in(connection, "t", Message("-1"))
        assert (await anext(messages)).payload == b"-1"


async def test_a_repeated_message_has_its_effects_once_in_each_group(
    bus, query, service, transaction
):
    source, seen_by_middleware = from_url("memory://"), []
    query("CREATE TABLE effects (number integer)")

    def watch(handle):
        async def watched(message):
            seen_by_middleware.append(outputs := await handle(message))
            return outputs

        return watched

    async def apply(number: int, message: Message):
        async with transaction() as connection:
            await connection.execute(f"INSERT INTO effects VALUES ({number})")
            await bus.mark_handled(connection, message)
            await bus.publish_in(connection, "out", Message(str(number)))

    await source.publish("t", *[message for message in numbered(5) for _ in range(3)])
    for group in ("one", "other"):
        async with service(source, apply, group=group, concurrency=3, middlewares=[watch]) as r:
            await source.join()
        assert r.work.stats().nacked == 0
    assert query("SELECT count(*) FROM effects GROUP BY number") == [(2,)] * 5
    assert await bus.written("out") == 10
    assert seen_by_middleware == [()] * 30


async def test_a_consume_loop_marks_by_its_own_group_and_topic(bus, transaction):
    async def mark(topic, group):
        async with consume(bus, topic, group=group) as messages, transaction() as connection:
            await bus.mark_handled(connection, await anext(messages))

    for topic in ("a", "b"):
        await bus.publish(topic, Message(uuid="same"))
        await mark(topic, "g")
    await mark("a", "other")
    with pytest.raises(AlreadyHandled):
        await mark("a", "g")


async def test_a_call_that_marks_and_returns_a_result_is_refused(bus, service, transaction, logs):
    async def work(message: Message):
        async with transaction() as connection:
            await bus.mark_handled(connection, message)
        return "result"

    await bus.publish("t", Message())
    async with service(bus, work, publish_to="out", redelivery=QUICKLY):
        await drained(bus, "t", "g")
    assert "publish_in" in lines(logs, "message failed")[0]["error"]
    assert await bus.written("out") == 0


async def test_marking_twice_in_one_transaction_acks_nothing(bus, service, transaction):
    async def work(message: Message):
        async with transaction() as connection:
            await bus.mark_handled(connection, message)
            await bus.mark_handled(connection, message)

    await bus.publish("t", Message())
    async with service(bus, work, redelivery=QUICKLY) as router:
        await until(lambda: router.work.stats().nacked > 1)
    assert router.work.stats().acked == 0


async def test_a_repeat_in_a_batch_costs_the_others_nothing(bus, query, service, transaction):
    query("CREATE TABLE effects (number integer)")

    async def apply(messages: list[Message]):
        async with transaction() as connection:
            for message in messages:
                await bus.mark_handled(connection, message)
                await connection.execute(f"INSERT INTO effects VALUES ({int(message.payload)})")

    messages = numbered(4)
    await bus.publish("t", *messages, messages[1])
    async with service(bus, in_batches(apply, size=5, wait=0.1), redelivery=QUICKLY):
        await drained(bus, "t", "g")
    assert query("SELECT number FROM effects ORDER BY 1") == [(0,), (1,), (2,), (3,)]


async def test_old_records_are_forgotten(url, query, transaction):
    async with from_url(url, inbox_ttl=0.05) as bus:

        async def mark(message):
            async with transaction() as connection:
                await bus.mark_handled(connection, message)

        async def can_mark_again():
            with suppress(AlreadyHandled):
                await mark(message)
                return True

        await mark(message := Message())
        await until(can_mark_again)


@every_kind
async def test_a_delayed_message_waits_if_and_only_if_the_transaction_commits(bus, call, service):
    soon = datetime.now(UTC) + timedelta(seconds=0.3)
    await call("publish_in", "t", Message("0", delay=0.1), commit=False)
    await call(
        "publish_in", "t", Message("3", delay=1), Message("2", deliver_at=soon), Message("1")
    )
    await call("publish_in", "t", Message("4", uuid="u", delay=1))
    assert await bus.cancel_delayed("t", "u")
    seen = []
    async with service(bus, lambda message: seen.append(message)):
        await until(lambda: len(seen) == 3)
    assert (numbers(seen), await bus.count_delayed("t")) == ([1, 2, 3], 0)
    assert seen[1].published_at >= soon.timestamp()
