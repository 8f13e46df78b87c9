"""Middleware, plugins and observers."""

from contextlib import asynccontextmanager

import anyio
import pytest

from headrace import HeadraceError, Message, Observer, Reject, Router
from tests.support.messages import QUICKLY, numbered
from tests.support.spy import SpyPubSub
from tests.support.waiting import lines

pytestmark = pytest.mark.anyio


@pytest.fixture
def bus():
    return SpyPubSub()


def appending(letter, composed=None):
    def middleware(handle):
        if composed is not None:
            composed.append(letter)

        async def wrapped(message):
            message.payload += letter
            return await handle(message)

        return wrapped

    return middleware


async def test_middleware_is_composed_once_and_runs_outside_in_before_decoding(router, bus):
    seen, composed = [], []

    async def func(text: str):
        seen.append(text)

    handler = router.add_handler("h", func, topic="in", middlewares=[appending(b"c")])
    handler.add_middleware(appending(b"d"))
    router.add_middleware(appending(b"a", composed), appending(b"b"))
    await bus.publish("in", Message(), Message())
    async with router:
        await bus.join()
        with pytest.raises(HeadraceError, match="before that"):
            handler.add_middleware(appending(b"e"))
    assert (seen, composed) == (["abcd", "abcd"], [b"a"])


async def test_middleware_can_change_the_outputs(router, bus):
    def adding(handle):
        async def wrapped(message):
            return [*await handle(message), Message("added")]

        return wrapped

    router.add_handler("h", lambda _: "own", topic="in", publish_to="out", middlewares=[adding])
    await bus.publish("in", Message(key="k"))
    async with router:
        await bus.join()
    assert [(m.payload, m.key) for m in bus.messages("out")] == [(b"own", "k"), (b"added", "k")]


@pytest.mark.parametrize("outputs", [Message(), ["text"]])
async def test_middleware_that_returns_the_wrong_thing_fails_its_message(router, bus, outputs):
    async def wrong(message):
        return outputs

    router.add_middleware(lambda handle: wrong)
    router.add_handler("h", lambda _: None, topic="in", publish_to="out", redelivery=QUICKLY)
    await bus.publish("in", Message())
    with pytest.raises(Reject, match="cannot be published"):
        async with router:
            await bus.join()


async def test_middleware_that_gives_no_function_fails_the_start(router):
    router.add_handler("h", lambda _: None, topic="in", middlewares=[lambda handle: None])
    with pytest.raises(HeadraceError, match="take a handler function and return one"):
        await router.run()


class Pool:
    """A middleware that owns a task group, as one with a background task would."""

    def __init__(self):
        self.events = []

    def __call__(self, handle):
        return handle

    async def __aenter__(self):
        self.events.append("enter")
        self.tasks = await anyio.create_task_group().__aenter__()

    async def __aexit__(self, *exc_info):
        await self.tasks.__aexit__(*exc_info)
        self.events.append("exit")


async def test_a_context_manager_is_entered_once_while_any_handler_uses_it(bus):
    router, pool = Router("test", bus, close_when_idle=False), Pool()
    router.add_middleware(pool)
    first, second = (router.add_handler(name, lambda _: None, topic="in") for name in "ab")
    async with router:
        first.stop()
        await first.wait_stopped()
        assert pool.events == ["enter"]
        second.stop()
        await second.wait_stopped()
        assert pool.events == ["enter", "exit"]
        router.add_handler("c", lambda _: None, topic="in")
        await router.run_handlers()
    assert pool.events == ["enter", "exit"] * 2


async def test_plugins_run_in_order_around_the_handlers(bus):
    router = Router("test", bus)

    def plain(given):
        assert given is router
        bus.events.append(("plain",))
        router.add_handler("h", lambda _: None, topic="in")

    async def awaited(_):
        bus.events.append(("awaited",))

    def around(name):
        @asynccontextmanager
        async def plugin(_):
            bus.events.append((f"enter {name}",))
            yield
            bus.events.append((f"leave {name}",))

        return plugin

    router.add_plugin(plain, around("a"), awaited, around("b"))
    async with router:
        with pytest.raises(HeadraceError, match="before run"):
            router.add_plugin(awaited)
    assert [name for name in bus.names if name != "fetch"] == [
        *("plain", "enter a", "awaited", "enter b", "subscribe"),
        *("unsubscribe", "leave b", "leave a", "close"),
    ]


@pytest.mark.parametrize("when", ["entering", "running", "leaving"])
async def test_an_error_in_a_plugin_fails_the_run(router, bus, when):
    async def fail_if(moment):
        if when == moment:
            raise KeyError(moment)

    @asynccontextmanager
    async def plugin(router):
        await fail_if("entering")
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(watch)
            yield
        await fail_if("leaving")

    async def watch():
        await router.wait_running()
        await fail_if("running")
        await router.close()

    router.add_plugin(plugin)
    router.add_handler("h", lambda _: None, topic="in")
    with pytest.raises((KeyError, ExceptionGroup)) as caught:
        await router.run()
    assert when in repr(caught.value)
    assert bus.names.count("subscribe") == bus.names.count("unsubscribe") == (when != "entering")


async def test_a_close_interrupts_a_plugin_that_hangs_at_start(router):
    entering = anyio.Event()

    @asynccontextmanager
    async def plugin(_):
        entering.set()
        await anyio.sleep_forever()
        yield

    router.add_plugin(plugin)
    with anyio.fail_after(10):
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(router.run)
            await entering.wait()
            await router.close()
    assert router.is_closed


async def test_an_observer_is_told_of_publishes_settlements_and_states(router, bus, logs):
    events = []

    class Recorder(Observer):
        def published(self, handler, topic, messages, seconds, error):
            events.append((handler.name, topic, len(messages), error))

        def settled(self, handler, message, acked):
            events.append((message.attempt, acked))

        def state_changed(self, handler, state):
            events.append(state)

    class Broken(Observer):
        def settled(self, handler, message, acked):
            raise ValueError("oops")

    router.add_handler("h", lambda m: 1 / (m.attempt - 1), topic="in", publish_to="out")
    router.observe(Broken())
    router.observe(Recorder())
    await bus.publish("in", *numbered(1))
    async with router:
        await bus.join()
    assert events == [
        "running",
        (1, False),
        ("h", "out", 1, None),
        (2, True),
        "stopping",
        "stopped",
    ]
    assert len(lines(logs, "observer failed")) == 2
