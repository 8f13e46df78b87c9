"""What `Depends` gives a function, and when that ends."""

# ruff: noqa: B008

import os
import sqlite3
import threading
from contextlib import asynccontextmanager, closing, contextmanager
from dataclasses import dataclass
from functools import partial, wraps
from pathlib import Path
from typing import Annotated

import anyio
import pytest
from typing_extensions import TypeAliasType

from headrace import (
    ArgumentError,
    ArgumentTypeError,
    CloseTimeoutError,
    Depends,
    Message,
    by_type,
    in_batches,
    in_processes,
)
from headrace.jobs import Job, JobQueue
from headrace.middlewares import Retry, Timeout
from tests.support import applications
from tests.support.applications import Placed
from tests.support.messages import QUICKLY, numbered
from tests.support.waiting import until

pytestmark = pytest.mark.anyio


async def outputs_of(router, bus, func, *inputs, **options):
    router.add_handler("h", func, topic="in", publish_to="out", redelivery=QUICKLY, **options)
    await bus.publish("in", *(inputs or numbered(1)))
    async with router:
        await bus.join()
    return [message.payload.decode() for message in bus.messages("out")]


def noting(story, name="session"):
    """A generator dependency that tells what happens to it, and needs to wait in order to end."""

    async def factory():
        story.append(f"open {name}")
        try:
            yield name
            story.append(f"commit {name}")
        except Exception as error:
            story.append(f"roll back {name}: {error}")
            raise
        finally:
            await anyio.lowlevel.checkpoint()
            story.append(f"close {name}")

    return factory


def plain():
    return "made"


async def awaited():
    return "made"


def generator():
    yield "made"


async def async_generator():
    yield "made"


class Text(str):
    def __new__(cls):
        return super().__new__(cls, "made")


class Maker:
    async def __call__(self):
        yield "made"

    def method(self, text="made"):
        return text


def chicken(other: "Annotated[str, Depends(egg)]"): ...
def egg(other: "Annotated[str, Depends(chicken)]"): ...


@pytest.mark.parametrize(
    "factory",
    [
        *(plain, awaited, generator, async_generator, Text, Maker(), Maker().method),
        *(contextmanager(generator), asynccontextmanager(async_generator), partial(awaited)),
    ],
)
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_a_factory_is_any_callable_or_generator(router, bus, factory):
    async def on_loop(message, a: Annotated[str, Depends(factory)], *, b=Depends(factory)):
        return a + b

    def in_thread(message, a=Depends(factory), b=Depends(factory, scope="router")):
        return a + b

    router.add_handler("other", in_thread, topic="in", publish_to="out")
    assert await outputs_of(router, bus, on_loop) == ["mademade"] * 2


async def test_an_annotation_may_be_text_or_a_type_statement(router, bus):
    Made = TypeAliasType("Made", Annotated[str, Depends(plain)])  # noqa: N806

    async def handle(message, a: "Annotated[str, Depends(plain)]", b: Made):
        return a + b

    assert await outputs_of(router, bus, handle) == ["mademade"]


async def test_a_factory_may_ask_for_the_message_and_for_others_which_are_made_once(router, bus):
    def basket(message: Message):
        return [message.json()]

    @dataclass
    class Till:
        items: Annotated[list, Depends(basket)]

    async def handle(number: int, message: Message, till=Depends(Till), mine=Depends(basket)):
        assert till.items is mine
        await anyio.lowlevel.checkpoint()
        return mine

    outputs = await outputs_of(router, bus, handle, *numbered(3), concurrency=3)
    assert sorted(outputs) == ["[0]", "[1]", "[2]"]


async def test_generators_end_in_reverse_before_middleware_resumes_or_outputs_go(router, bus):
    story = []

    def middleware(handle):
        async def call(message):
            outputs = await handle(message)
            story.append(f"resume, with {len(bus.messages('out'))} published")
            return outputs

        return call

    async def handle(message, a=Depends(noting(story, "a")), b=Depends(noting(story, "b"))):
        return a + b

    assert await outputs_of(router, bus, handle, middlewares=[middleware]) == ["ab"]
    assert story == [
        *("open a", "open b", "commit b", "close b", "commit a", "close a"),
        "resume, with 0 published",
    ]


@pytest.mark.parametrize("middlewares", [[], [Retry(1, backoff=QUICKLY)]], ids=["nack", "Retry"])
async def test_a_generator_sees_the_calls_error_and_each_try_gets_a_new_one(
    router, bus, middlewares
):
    story = []

    def handle(message, session=Depends(noting(story))):
        if len(story) == 1:
            raise OSError("no")

    await outputs_of(router, bus, handle, middlewares=middlewares)
    assert story == [
        *("open session", "roll back session: no", "close session"),
        *("open session", "commit session", "close session"),
    ]


async def test_a_generator_cannot_swallow_the_error(router, bus):
    def forgiving():
        try:  # noqa: SIM105
            yield
        except OSError:
            pass

    async def handle(message, _=Depends(forgiving)):
        raise OSError("no")

    with pytest.raises(OSError, match="no"):
        await outputs_of(router, bus, handle)


async def test_if_a_commit_fails_nothing_is_published_and_the_message_comes_back(router, bus):
    def session(message: Message):
        yield message.attempt
        if message.attempt == 1:
            raise OSError

    async def handle(message, attempt=Depends(session)):
        return attempt

    assert await outputs_of(router, bus, handle) == ["2"]


async def test_plain_factories_run_in_a_plain_functions_thread(router, bus):
    together = threading.Barrier(3, timeout=20)

    def connection(name=Depends(awaited)):
        with closing(sqlite3.connect(":memory:")) as connection:  # It refuses other threads.
            yield connection

    def handle(number: int, db=Depends(connection)):
        together.wait()
        return db.execute("select ?", [number]).fetchone()[0]

    outputs = await outputs_of(router, bus, handle, *numbered(3), concurrency=3)
    assert sorted(outputs) == ["0", "1", "2"]


async def test_a_generator_outlasts_an_async_function_that_a_lambda_hides(router, bus):
    story = []

    def session():
        yield
        story.append("commit")

    async def work():
        await anyio.lowlevel.checkpoint()
        story.append("work")
        return "done"

    assert await outputs_of(router, bus, lambda message, _=Depends(session): work()) == ["done"]
    assert story == ["work", "commit"]


@pytest.mark.parametrize("hangs_in", ["set-up", "function", "commit"])
async def test_a_generator_can_still_wait_to_let_go_after_a_timeout(router, bus, hangs_in):
    story = []

    async def hang(place, message):
        if place == hangs_in and message.attempt == 1:
            await anyio.sleep_forever()

    async def inner(message: Message, _=Depends(noting(story))):
        await hang("set-up", message)
        yield
        await hang("commit", message)

    async def handle(message, _=Depends(inner)):
        await hang("function", message)

    await outputs_of(router, bus, handle, middlewares=[Timeout(0.05)])
    assert story[:3] == ["open session", "close session", "open session"]


@pytest.mark.slow
async def test_a_generator_that_will_not_end_is_cancelled_after_all(router, bus):
    async def stubborn(message: Message):
        try:
            yield
        finally:
            if message.attempt == 1:
                await anyio.sleep_forever()

    async def handle(message, _=Depends(stubborn)):
        if message.attempt == 1:
            await anyio.sleep_forever()
        return isinstance(message.last_error, TimeoutError)

    assert await outputs_of(router, bus, handle, middlewares=[Timeout(0.05)]) == ["true"]


async def test_a_timeout_ends_no_generator_while_the_thread_still_uses_it(router, bus):
    story = []

    def handle(message, _=Depends(noting(story))):
        while "thread ends" not in story:  # An attempt may time out before its thread begins.
            try:
                anyio.from_thread.check_cancelled()
            except BaseException:
                threading.Event().wait(0.02)
                story.append("thread ends")
                raise
            threading.Event().wait(0.005)

    await outputs_of(router, bus, handle, middlewares=[Timeout(0.3)])
    at = story.index("thread ends")
    assert story[at - 1 : at + 2] == ["open session", "thread ends", "close session"]


async def test_a_forced_close_ends_the_calls_generators_and_then_the_routers(router, bus):
    story = []

    @router.handler("h", topic="in")
    async def handle(
        message, a=Depends(noting(story, "pool"), scope="router"), b=Depends(noting(story))
    ):
        await anyio.sleep_forever()

    async def close_by_force():
        async with router:
            await bus.publish("in", Message())
            await until(lambda: "open session" in story)
            await router.close(timeout=0)

    with pytest.raises(CloseTimeoutError):
        await close_by_force()
    assert story[2:] == ["close session", "commit pool", "close pool"]
    assert (await bus.backlog("in", "test.h")).waiting == 1


async def test_a_routers_dependency_is_made_once_at_start_and_outlives_its_handlers(
    router, bus, no_task_survives
):
    story, check = [], no_task_survives()
    pool = Depends(noting(story, "pool"), scope="router")

    async def client(_=pool):
        async with anyio.create_task_group():
            yield
        story.append("close client")

    async def handle(message, _=Depends(client, scope="router")): ...

    first = router.add_handler("first", handle, topic="in")
    router.add_handler("second", handle, topic="in")
    async with router:
        assert story == ["open pool"]
        first.stop()
        await first.wait_stopped()
        router.add_handler("third", handle, topic="in")
        await router.run_handlers()
        assert story == ["open pool"]
    assert story == ["open pool", "close client", "commit pool", "close pool"]
    check()


async def test_a_routers_dependency_that_fails_fails_the_start(router, bus):
    def pool():
        raise OSError("refused")

    with pytest.raises(OSError, match="refused"):
        await outputs_of(router, bus, lambda message, _=Depends(pool, scope="router"): None)


async def test_an_override_applies_at_any_depth_from_the_next_call_until_it_is_removed(router, bus):
    def outer(text=Depends(plain)):
        return text

    async def fake(message: Message):
        yield f"fake {message.json()}"

    router.add_handler("h", lambda _, text=Depends(outer): text, topic="in", publish_to="out")
    async with router:
        for number, overrides in enumerate([{}, {plain: fake}, {}]):
            router.overrides.clear()
            router.overrides.update(overrides)
            await bus.publish("in", Message.of(number))
            await bus.join()
    assert [message.payload for message in bus.messages("out")] == [b"made", b"fake 1", b"made"]


async def test_an_override_that_makes_a_circle_fails_the_start(router, bus):
    router.overrides[plain] = lambda text=Depends(plain): text
    router.add_handler("h", lambda message, _=Depends(plain): None, topic="in")
    with pytest.raises(ArgumentError, match="circle"):
        await router.run()


def needs_a_number(number): ...
def needs_the_message(message: Message): ...
def needs_a_call(text=Depends(plain)): ...
def batch(values: list[int], _=Depends(needs_the_message)): ...
def no_payload(text: Annotated[str, Depends(plain)]): ...


@dataclass
class Unhashable:
    def __call__(self): ...


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: lambda m, _=Depends(egg): 0, "circle: .* -> egg -> chicken -> egg"),
        (lambda: lambda m, db: 0, "'db' that the router cannot fill"),
        (lambda: lambda m, db=Depends(plain), /: 0, "'db' that the router cannot fill"),
        (lambda: lambda m, _=Depends(needs_a_number): 0, "needs_a_number has a parameter 'number'"),
        (lambda: lambda m, _=Depends(needs_the_message, scope="router"): 0, "lasts one call"),
        (lambda: lambda m, _=Depends(needs_a_call, scope="router"): 0, "lasts one call"),
        (lambda: in_batches(batch), "a batch has no one message"),
        (lambda: no_payload, "as its first positional parameter"),
        (lambda: lambda text=Depends(plain): 0, "as its first positional parameter"),
        (lambda: Depends(plain()), "factory"),
        (lambda: Depends(Unhashable()), "__call__ method"),
        (lambda: Depends(plain, scope="app"), "'call' or 'router'"),
    ],
)
def test_a_mistake_fails_when_the_handler_is_added(router, make, reason):
    with pytest.raises((ArgumentError, ArgumentTypeError), match=reason):
        router.add_handler("h", make(), topic="in")


async def test_a_batch_shares_one_and_comes_back_whole_if_its_commit_fails(router, bus):
    opened = []

    async def session():
        opened.append(len(opened))
        yield opened[-1]
        if len(opened) == 1:
            raise OSError

    def handle(numbers: list[int], which=Depends(session)):
        return [which] * len(numbers)

    func = in_batches(handle, size=3, wait=60)
    assert await outputs_of(router, bus, func, *numbered(3)) == ["1"] * 3


async def test_each_function_of_by_type_has_its_own(router, bus):
    story = []
    router.overrides[plain] = noting(story)

    async def bill(event: Placed, session=Depends(plain)): ...
    def mail(event: Placed, session=Depends(plain)): ...

    await outputs_of(router, bus, by_type(bill, mail), Message.of(Placed(1)))
    assert story == ["open session", "commit session", "close session"] * 2


async def test_a_job_is_done_only_when_its_dependency_has_committed(router, bus):
    jobs, commits = JobQueue("jobs", bus), iter([OSError(), None])

    async def session(message: Message):
        yield message.json()
        if error := next(commits):
            raise error

    @jobs.worker(router, max_attempts=2)
    def work(text: str, job: Job, same=Depends(session), other=Depends(plain)):
        return [same, other, job.attempt]

    router.overrides[plain] = lambda: "fake"
    async with router:
        assert await jobs.result(await jobs.submit("text")) == ["text", "fake", 2]


@pytest.mark.slow
@pytest.mark.parametrize("anyio_backend", ["asyncio", "trio"])
async def test_a_worker_process_makes_and_ends_its_own(router, bus, tmp_path):
    router.overrides[applications.journal] = partial(Path, journal := tmp_path / "journal")
    router.overrides[plain] = lambda: "It cannot be pickled, and the function does not need it."
    inputs = Message.of(Placed(1)), Message(metadata={"name": "new"}), Message.of(Placed(2))
    await outputs_of(router, bus, in_processes(applications.place, workers=1), *inputs)
    [pid] = {message.json(Placed).order_id for message in bus.messages("out")}
    assert pid != os.getpid()
    assert journal.read_text().splitlines() == ["opened", "committed 1", "committed 2", "closed"]
    assert router.handlers["h"].stats().skipped == 1


def by_keyword(func):
    @wraps(func)
    async def wrapper(*args, **kwargs):
        return await func(*args, db="db", **kwargs)

    return wrapper


def at_the_end(func):
    @wraps(func)
    async def wrapper(text):
        return await func(text, "db")

    return wrapper


def at_the_front(func):
    @wraps(func)
    def wrapper(text, **kwargs):
        return func("db", text, **kwargs)

    return wrapper


@by_keyword
async def supplied_by_keyword(text: str, message: Message, db: "Unknown", made=Depends(generator)):  # noqa: F821
    return f"{text} {db} {made}"


@at_the_end
async def supplied_at_the_end(text: str, db):
    return f"{text} {db} made"


@at_the_front
async def supplied_at_the_front(db, text: str, made=Depends(generator)):
    return f"{text} {db} {made}"


@pytest.mark.parametrize("func", [supplied_by_keyword, supplied_at_the_end, supplied_at_the_front])
async def test_a_decorator_may_supply_an_argument(router, bus, func):
    assert await outputs_of(router, bus, func) == ["0 db made"]
