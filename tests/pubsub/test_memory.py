import anyio
import pytest
from sqlalchemy import create_engine
from sqlalchemy.orm import Session

from headrace import HeadraceError, Message, PublishError, Router, consume
from headrace.pubsub import from_url
from headrace.pubsub.memory import MemoryPubSub
from tests.support.loops import anyio_backend  # noqa: F401
from tests.support.messages import QUICKLY, numbered, numbers
from tests.support.waiting import lines

pytestmark = pytest.mark.anyio


async def test_a_topic_keeps_its_newest_and_warns_of_what_nobody_read(logs):
    bus = from_url("memory://", capacity=3)
    await bus.publish("t", *numbered(4))
    assert numbers(bus.messages("t")) == [1, 2, 3]
    assert [line["topic"] for line in lines(logs, "nobody read")] == ["t"]


async def test_publish_waits_rather_than_evict_what_a_group_needs(logs):
    bus, seen = MemoryPubSub(capacity=3), []
    async with consume(bus, "t", group="g") as messages, anyio.create_task_group() as tasks:
        tasks.start_soon(bus.publish, "t", *numbered(50))
        for _ in range(50):
            seen.append(await anext(messages))
            seen[-1].ack()
    assert numbers(seen) == list(range(50))
    assert not logs


async def test_a_publish_that_waits_too_long_names_the_group_and_what_is_unsent():
    bus = MemoryPubSub(capacity=3, publish_timeout=0.01)
    async with bus.subscribe("t", group="gone"):
        pass
    with pytest.raises(PublishError, match="group 'gone'") as caught:
        await bus.publish("t", *numbered(5))
    assert (numbers(caught.value.unsent), caught.value.permanent) == ([3, 4], False)
    await bus.delete_group("t", "gone")
    await bus.publish("t", *caught.value.unsent)
    assert numbers(bus.messages("t")) == [2, 3, 4]


async def test_join_waits_for_knock_on_messages_and_passing_failures():
    router = Router("r", bus := MemoryPubSub())

    @router.handler("countdown", topic="t", publish_to="t", redelivery=QUICKLY)
    async def countdown(number: int, message: Message):
        if message.attempt == 1:
            raise ValueError("once")
        return number - 1 if number else None

    async with router:
        await bus.publish("t", Message("5"))
        await bus.join()
        assert numbers(bus.messages("t")) == [5, 4, 3, 2, 1, 0]


@pytest.mark.parametrize(
    ("function", "error"), [(lambda _: 1 / 0, ZeroDivisionError), (Message.nack, HeadraceError)]
)
async def test_join_raises_instead_of_hanging(function, error):
    router = Router("r", bus := MemoryPubSub())
    router.add_handler("h", function, topic="t", redelivery=QUICKLY)
    async with router:
        await bus.publish("t", Message())
        with pytest.raises(error):
            await bus.join()


async def test_a_closed_backend_says_so():
    async with MemoryPubSub() as bus:
        pass
    with pytest.raises(PublishError, match="closed"):
        await bus.publish("t", Message())
    with pytest.raises(HeadraceError, match="closed"):
        await bus.subscribe("t").__aenter__()


@pytest.mark.parametrize("wrong", [b"bytes", [Message()]])
async def test_publishing_something_else_than_messages_says_what_to_do(wrong):
    with pytest.raises(HeadraceError, match=r"Message\.of"):
        await MemoryPubSub().publish("t", wrong)


async def test_publish_in_follows_a_sessions_commit_rollback_and_savepoints():
    bus = MemoryPubSub()
    with Session(create_engine("sqlite://")) as session:
        await bus.publish_in(session, "t", Message("9"))
        session.rollback()
        with session.begin():
            await bus.publish_in(session, "t", Message("0"))
            with session.begin_nested():
                await bus.publish_in(session, "t", Message("1"))
            savepoint = session.begin_nested()
            await bus.publish_in(session, "t", Message("8"))
            savepoint.rollback()
            assert bus.messages("t") == []
    assert numbers(bus.messages("t")) == [0, 1]


@pytest.mark.parametrize("kind", ["session", "other"])
async def test_a_failed_call_marks_and_publishes_nothing_and_a_copy_is_skipped(kind):
    router = Router("r", bus := MemoryPubSub())

    @router.handler("h", topic="t", redelivery=QUICKLY)
    async def once(message: Message):
        with Session(create_engine("sqlite://")) as session, session.begin():
            transaction = session if kind == "session" else None
            await bus.mark_handled(transaction, message)
            await bus.publish_in(transaction, "out", Message(str(message.attempt)))
            if message.attempt == 1:
                raise ValueError("once")

    async with router:
        await bus.publish("t", message := Message(key="k"), message)
        await bus.join()
    assert numbers(bus.messages("out")) == [2]
