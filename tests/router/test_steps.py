"""A finished step is not repeated."""

from dataclasses import dataclass

import anyio
import pytest

from headrace import (
    ArgumentError,
    BrokerError,
    LifecycleError,
    Message,
    RetryLater,
    Router,
    by_type,
    event,
    step,
)
from headrace.lowlevel import Steps
from headrace.middlewares import PoisonQueue, Retry, Timeout
from headrace.pubsub import from_url
from tests.support.messages import QUICKLY
from tests.support.waiting import drained, until

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(params=["memory", "sqlite", "redis", "postgres"])
async def bus(request):
    is_memory = request.param == "memory"
    async with from_url(
        "memory://" if is_memory else request.getfixturevalue(f"{request.param}_url")
    ) as bus:
        yield bus


in_memory = pytest.mark.parametrize("bus", ["memory"], indirect=True)


@event("transcript")
@dataclass
class Transcript:
    words: tuple[str, ...]
    audio: bytes = b"\xff"


class Provider:
    def __init__(self):
        self.billed = []

    async def transcribe(self, name: str) -> Transcript:
        self.billed.append(name)
        return Transcript((name, str(len(self.billed))))

    def summarize(self, name: str) -> list[int]:
        self.billed.append(name)
        return (1, 2)


def service(bus, topic, func, **options):
    router = Router("test", bus, close_pubsubs=False)
    router.add_handler("h", func, topic=topic, redelivery=QUICKLY, **options)
    return router


async def run(bus, topic, func, *messages, **options):
    await bus.publish(topic, *messages or [Message(uuid="input")])
    async with service(bus, topic, func, **options):
        await drained(bus, topic, "test.h")


def stored(bus, topic):
    return Steps(bus, f"test.h\0{topic}\0input").results()


async def test_another_replica_gets_the_results_and_the_ack_deletes_them(bus, topic):
    provider, got = Provider(), []

    async def handle(_: Message):
        first = await step("transcribe", provider.transcribe, "a")
        got.append((first, await step("summarize", provider.summarize, name="b")))
        if len(got) == 1:
            raise RetryLater(0.5)

    await bus.publish(topic, Message(uuid="input"))
    async with service(bus, topic, handle):
        await until(lambda: got)
    assert set(await stored(bus, topic)) == {"transcribe", "summarize"}
    async with service(bus, topic, handle):
        await drained(bus, topic, "test.h")
    assert got == [(Transcript(("a", "1")), [1, 2])] * 2
    assert provider.billed == ["a", "b"]
    assert await stored(bus, topic) == {}


async def test_a_plain_def_keeps_its_steps_through_poison_and_a_requeue(bus, topic):
    provider, is_broken = Provider(), True

    def handle(_: Message):
        step.sync("summarize", provider.summarize, "a")
        step.sync("transcribe", provider.transcribe, "b")
        assert not is_broken

    middlewares = [PoisonQueue(f"{topic}.poison", max_attempts=2), Retry(1, backoff=QUICKLY)]
    await run(bus, topic, handle, middlewares=middlewares)
    is_broken = False
    await run(bus, topic, handle, middlewares=middlewares)
    assert provider.billed == ["a", "b"]


async def test_a_member_that_comes_second_cannot_overwrite_a_result(bus, topic):
    began, got, release = [], [], anyio.Event()

    async def generate() -> int:
        began.append(number := len(began))
        if number == 0:
            await release.wait()
        return number

    async def handle(_: Message):
        got.append(await step("generate", generate))
        release.set()
        await until(lambda: len(got) == 2)

    await run(bus, topic, handle, Message(uuid="input"), Message(uuid="input"), concurrency=2)
    assert got == [1, 1]


@in_memory
async def test_a_step_that_raises_stores_nothing(bus, topic):
    calls = []

    async def flaky() -> int:
        calls.append(None)
        return 1 // (len(calls) - 1)

    async def handle(_: Message):
        await step("flaky", flaky)

    await run(bus, topic, handle)
    assert len(calls) == 2


@in_memory
async def test_a_thread_that_outlasts_its_timeout_is_not_paid_for_twice(bus, topic):
    import time

    calls = []

    def slow() -> None:
        calls.append(None)
        time.sleep(0.3)

    async def handle(_: Message):
        await step("slow", slow)

    await run(bus, topic, handle, middlewares=[Timeout(0.1)])
    assert len(calls) == 1


@in_memory
@pytest.mark.parametrize(
    ("result", "reason"), [(object(), "object"), (float("nan"), "nan"), ("x", "float")]
)
async def test_a_result_that_cannot_be_stored_fails_its_step_by_name(bus, topic, result, reason):
    async def measure() -> float:
        return result

    async def handle(_: Message):
        await step("measure", measure)

    await run(bus, topic, handle, middlewares=[PoisonQueue("poison", max_attempts=9)])
    [entry] = bus.messages("poison")
    assert "step 'measure' cannot be stored" in entry.metadata["reason_poisoned"]
    assert reason in entry.metadata["reason_poisoned"]


@in_memory
async def test_a_name_is_for_one_step_of_each_function(bus, topic):
    provider, errors = Provider(), []

    async def first(_: Transcript):
        await step("it", provider.transcribe, "a")

    async def second(_: Transcript):
        await step("it", provider.transcribe, "b")
        with pytest.raises(ArgumentError, match="'it' has run in this attempt") as error:
            await step("it", provider.transcribe, "c")
        errors.append(error)

    await run(bus, topic, by_type(first, second), Message.of(Transcript(())))
    assert (provider.billed, len(errors)) == (["a", "b"], 1)


@in_memory
@pytest.mark.parametrize("store", [None, "memory://"])
async def test_a_bus_with_no_store_needs_one_given(bus, topic, store):
    class Bare:
        subscribe, aclose = bus.subscribe, bus.aclose

    outcomes = []

    async def handle(_: Message):
        try:
            outcomes.append(await step("it", lambda: "done"))
        except ArgumentError as error:
            outcomes.append(str(error))

    (router := Router("test", Bare(), store=store)).add_handler("h", handle, topic=topic)
    await bus.publish(topic, Message())
    async with router:
        await until(lambda: outcomes)
    assert ("done" if store else "store=") in outcomes[0]


@in_memory
async def test_a_timeout_interrupts_what_a_lambda_left_to_be_awaited(bus, topic):
    waits, got = [3600, 0], []

    async def generate(seconds):
        await anyio.sleep(seconds)
        return seconds

    async def handle(_: Message):
        got.append(await step("generate", lambda: generate(waits.pop(0))))

    await run(bus, topic, handle, middlewares=[Timeout(0.5)])
    assert got == [0]


@in_memory
async def test_a_result_whose_write_was_cut_short_is_stored_by_the_next_attempt(
    bus, topic, monkeypatch, logs
):
    provider, attempts, seen, write = Provider(), [], [], bus.write_records

    async def write_records(space, change):
        if space.startswith("headrace:steps:") and len(attempts) == 1:
            raise BrokerError("the store is down")
        return await write(space, change)

    async def handle(_: Message):
        attempts.append(None)
        await step("transcribe", provider.transcribe, "a")
        seen.extend(await stored(bus, topic))

    monkeypatch.setattr(bus, "write_records", write_records)
    await run(bus, topic, handle, middlewares=[Timeout(0.5)])
    assert (provider.billed, seen) == (["a"], ["transcribe"])


@in_memory
async def test_a_stored_result_that_no_longer_fits_fails_its_step_by_name(bus, topic):
    provider = Provider()
    versions = [provider.summarize, provider.transcribe]

    async def handle(_: Message):
        await step("it", versions.pop(0), "a")
        raise RetryLater(0)

    await run(bus, topic, handle, middlewares=[PoisonQueue("poison", max_attempts=9)])
    [entry] = bus.messages("poison")
    assert "stored result of step 'it' does not fit" in entry.metadata["reason_poisoned"]


async def test_a_step_needs_a_running_message():
    with pytest.raises(LifecycleError, match="in a handler or a job"):
        await step("it", print)
