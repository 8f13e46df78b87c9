"""Starting, stopping and closing."""

import asyncio
import logging
import signal
import threading

import anyio
import pytest

from headrace import BrokerError, CloseTimeoutError, HeadraceError, Message, Router
from tests.support.messages import numbered, numbers
from tests.support.spy import SpyPubSub
from tests.support.waiting import lines, until

pytestmark = pytest.mark.anyio


@pytest.fixture
def bus():
    return SpyPubSub()


async def ignore(message): ...


async def hang(message):
    await anyio.sleep_forever()


def refuse(bad_topic):
    def check(topic):
        if topic == bad_topic:
            raise BrokerError("refused")

    return check


async def test_every_handler_is_subscribed_before_any_fetches(router, bus):
    bus.before["subscribe"] = lambda topic: anyio.sleep(0.03 if topic == "slow" else 0)
    handlers = [router.add_handler(name, ignore, topic=name) for name in ("quick", "slow")]
    assert (router.is_running, handlers[0].state) == (False, "new")
    async with router:
        assert router.is_running
        assert [handler.state for handler in handlers] == ["running", "running"]
        await until(lambda: "fetch" in bus.names)
    assert bus.names[:3] == ["subscribe", "subscribe", "fetch"]
    assert (router.is_running, router.is_closed, handlers[0].state) == (False, True, "stopped")


async def test_a_close_publishes_then_commits_then_releases_then_disconnects(bus):
    router, finish = Router("test", bus), anyio.Event()

    async def slow(number: int):
        await finish.wait()
        return number

    handler = router.add_handler("h", slow, topic="in", publish_to="out", concurrency=3)
    await bus.publish("in", *numbered(9, keys=3))
    async with router, anyio.create_task_group() as tasks:
        await until(lambda: handler.stats().running == 3)
        tasks.start_soon(router.close)
        await until(lambda: handler.state == "stopping")
        bus.events.clear()
        finish.set()
    assert list(dict.fromkeys(bus.names)) == ["publish", "commit", "unsubscribe", "close"]
    assert sorted(numbers(bus.messages("out"))) == [0, 1, 2]


async def test_close_before_run_returns_and_closes_the_backend_once(bus, no_task_survives):
    check, router = no_task_survives(), Router("test", bus)
    handler = router.add_handler("h", ignore, topic="in")
    await router.close()
    await router.close()
    assert (router.is_closed, handler.state, bus.names) == (True, "stopped", ["close"])
    for call in (router.run, router.run_handlers, router.wait_running, handler.wait_started):
        with pytest.raises(HeadraceError, match=r"closed|ended"):
            await call()
    with pytest.raises(HeadraceError, match="make a new Router"):
        router.add_handler("other", ignore, topic="in")
    check()


async def test_close_from_two_tasks(bus, no_task_survives):
    check, router = no_task_survives(), Router("test", bus)
    router.add_handler("h", ignore, topic="in")
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(router.run)
        await router.wait_running()
        with pytest.raises(HeadraceError, match="already running"):
            await router.run()
        tasks.start_soon(router.close)
        await router.close()
        assert router.is_closed
    assert bus.names.count("close") == 1
    check()


@pytest.mark.parametrize("style", ["run", "async with"])
async def test_a_subscribe_that_fails_halfway_leaves_nothing_behind(
    router, bus, no_task_survives, style
):
    check = no_task_survives()
    bus.before["subscribe"] = refuse("bad")
    for name in ("good", "bad"):
        router.add_handler(name, ignore, topic=name)
    with pytest.raises(BrokerError, match="refused"):
        await (router.run() if style == "run" else router.__aenter__())
    await router.close()
    assert bus.names == ["subscribe", "unsubscribe"]
    check()


async def test_a_close_interrupts_a_subscribe_that_hangs(router, bus):
    bus.before["subscribe"] = lambda _: anyio.sleep_forever()
    handler = router.add_handler("h", ignore, topic="in")
    with anyio.fail_after(10):
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(router.run)
            await anyio.wait_all_tasks_blocked()
            await router.close()
    assert handler.state == "stopped"


async def test_calls_past_the_timeout_are_cancelled_named_and_left_unacked(bus):
    router = Router("test", bus, close_timeout=0.05, close_pubsubs=False)
    handler = router.add_handler("stuck", hang, topic="in")
    await bus.publish("in", Message(uuid="the-slow-one"))

    async def run():
        with pytest.raises(CloseTimeoutError, match=r"'stuck' was still running the-slow-one"):
            await router.run()

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(run)
        await until(lambda: handler.stats().running)
        with pytest.raises(CloseTimeoutError):
            await router.close()
    assert (await bus.backlog("in", "test.stuck")).waiting == 1


async def test_a_forced_close_abandons_a_thread_and_names_it(router, bus):
    started, finish = threading.Event(), threading.Event()
    router.add_handler("h", lambda _: started.set() or finish.wait(60), topic="in")
    await bus.publish("in", Message(uuid="in-a-thread"))
    with pytest.raises(CloseTimeoutError, match="in-a-thread"):  # noqa: PT012
        async with router:
            await until(started.is_set)
            await router.close(timeout=0)
    finish.set()
    assert (await bus.backlog("in", "test.h")).waiting == 1


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize(("action", "words"), [("commit", "committed"), ("publish", "published")])
async def test_a_broker_that_hangs_cannot_hold_up_a_close(bus, action, words):
    router = Router("test", bus, close_timeout=0)
    verdicts = []

    async def func(message):
        message.on_settled(verdicts.append)
        return "output"

    handler = router.add_handler("h", func, topic="in", publish_to="out")
    await bus.publish("in", Message())
    hanging = anyio.Event()
    bus.before[action] = lambda *_: (hanging.set(), anyio.sleep_forever())[1]
    with pytest.raises(CloseTimeoutError, match=f"had not {words}"):
        async with router:
            await hanging.wait()
    assert (handler.state, bus.names[-2:]) == ("stopped", ["unsubscribe", "close"])
    assert verdicts == [action == "commit"]


async def test_close_inside_a_handler_only_asks_for_it(router, bus):
    async def func(number: int):
        await router.close()
        return number

    router.add_handler("h", func, topic="in", publish_to="out")
    await bus.publish("in", *numbered(5))
    await router.run()
    assert numbers(bus.messages("out")) == [0]
    assert (await bus.backlog("in", "test.h")).waiting == 4


async def cancel_scope_around(router, ready):
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(router.run)
        await until(ready)
        tasks.cancel_scope.cancel()


async def cancel_task_repeatedly(router, ready):
    task = asyncio.ensure_future(router.run())
    await until(ready)
    while task.cancel():
        await asyncio.sleep(0)
    assert task.cancelled()


@pytest.mark.parametrize("cancel", [cancel_scope_around, cancel_task_repeatedly])
async def test_cancelling_run_commits_what_was_finished(
    router, bus, no_task_survives, anyio_backend_name, cancel
):
    if anyio_backend_name == "trio" and cancel is cancel_task_repeatedly:
        pytest.skip("trio has no Task.cancel")
    check = no_task_survives()
    bus.before["commit"] = lambda _: anyio.sleep(0.05)

    async def func(number: int):
        await anyio.sleep(0 if number < 5 else 600)

    handler = router.add_handler("h", func, topic="in")
    await bus.publish("in", *numbered(10))
    await cancel(router, lambda: handler.stats().acked == 5)
    check()
    assert router.is_closed
    backlog = await bus.backlog("in", "test.h")
    assert (backlog.waiting, backlog.pending) == (5, 0)


async def test_an_error_in_the_block_drains_and_is_raised_as_itself(router, bus):
    async def func(message):
        await anyio.sleep(0.05)

    handler = router.add_handler("h", func, topic="in")
    await bus.publish("in", Message())
    with pytest.raises(KeyError):  # noqa: PT012
        async with router:
            await until(lambda: handler.stats().running)
            raise KeyError
    assert handler.stats().acked == 1


async def test_a_router_that_fails_cancels_its_block(router, bus):
    def fail():
        raise BrokerError("gone", permanent=True)

    bus.before["fetch"] = fail
    router.add_handler("h", ignore, topic="in")
    with pytest.raises(BrokerError, match="gone"):
        async with router:
            await anyio.sleep_forever()


async def test_run_handlers_starts_each_new_handler_once(router, bus):
    with pytest.raises(HeadraceError, match=r"run\(\) starts"):
        await router.run_handlers()
    async with router:
        handler = router.add_handler("h", ignore, topic="in")
        assert handler.state == "new"
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(router.run_handlers)
            await router.run_handlers()
            assert handler.state == "running"
        await router.run_handlers()
    assert bus.names.count("subscribe") == 1


async def test_a_new_handler_that_cannot_subscribe_leaves_the_others_running(router, bus):
    bus.before["subscribe"] = refuse("bad")
    old = router.add_handler("old", ignore, topic="in")
    async with router:
        new = router.add_handler("new", ignore, topic="bad")
        with pytest.raises(BrokerError):
            await router.run_handlers()
        assert (old.state, new.state, list(router.handlers)) == ("running", "failed", ["old"])


async def test_a_handler_can_start_another(router, bus):
    async def spawn(name: str):
        router.add_handler(name, lambda _: "hello", topic="greet", publish_to="out")
        await router.run_handlers()
        return Message(to="greet")

    router.add_handler("spawn", spawn, topic="in")
    await bus.publish("in", Message("child"))
    async with router:
        await bus.join()
    assert len(bus.messages("out")) == 1


async def test_stopping_a_handler_frees_its_name_and_the_last_closes_the_router(router, bus):
    first, second = (router.add_handler(name, ignore, topic="in") for name in "ab")
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(router.run)
        await first.wait_started()
        first.stop()
        await first.wait_stopped()
        third = router.add_handler("a", ignore, topic="in")
        await router.run_handlers()
        second.stop()
        await second.wait_stopped()
        assert router.is_running
        await anyio.to_thread.run_sync(third.stop)
    assert router.is_closed


async def test_a_stop_that_runs_out_of_time_is_logged(bus, logs):
    router = Router("test", bus, close_timeout=0.01, close_when_idle=False)
    handler = router.add_handler("h", hang, topic="in")
    await bus.publish("in", Message(uuid="stuck"))
    async with router:
        await until(lambda: handler.stats().running)
        handler.stop()
        await handler.wait_stopped()
        assert router.is_running
    assert "stuck" in lines(logs, "by force")[0]["reason"]


async def test_a_paused_handler_starts_and_fetches_nothing(router, bus):
    async def func(number: int):
        if number == 10:
            handler.pause()

    handler = router.add_handler("h", func, topic="in")
    handler.pause()
    await bus.publish("in", *numbered(5000))
    async with router:
        await anyio.wait_all_tasks_blocked()
        assert (handler.state, handler.stats().received) == ("paused", 0)
        handler.resume()
        await until(lambda: handler.stats().acked > 10)
        await anyio.wait_all_tasks_blocked()
        assert (handler.state, handler.stats().acked) == ("paused", 11)
        assert (await handler.backlog()).waiting >= 3989
        handler.resume()
        await bus.join()


async def test_a_handler_stops_when_its_source_ends(router, bus):
    handler = router.add_handler("h", lambda _: bus.aclose(), topic="in")
    await bus.publish("in", Message())
    await router.run()
    assert (handler.state, handler.stats().acked) == ("stopped", 1)


async def test_running_leaves_logging_and_signal_handlers_alone(router):
    def globals_now():
        root = logging.getLogger()
        return root.level, [*root.handlers], [*map(signal.getsignal, signal.valid_signals())]

    before = globals_now()
    router.add_handler("h", ignore, topic="in")
    async with router:
        assert globals_now() == before
