"""Replicas' reports, pauses and poisoning a stuck message, all through the store."""

import os

import anyio
import pytest

from headrace import ArgumentError, Backoff, HeadraceError, Message, RetryLater, Router, _fleet
from headrace.admin import Admin, Choice
from headrace.backend import Change
from headrace.pubsub import from_url
from headrace.pubsub.memory import MemoryPubSub
from headrace.pubsub.telegram import TelegramSubscriber
from headrace.pubsub.telegram.testing import FakeTelegram
from tests.admin.scenes import service, unresolved
from tests.support.waiting import until

pytestmark = pytest.mark.anyio


async def states(admin):
    return [handler.state for replica in await admin.replicas() for handler in replica.handlers]


async def in_states(admin, *wanted):
    async def there():
        return await states(admin) == list(wanted)

    await until(there)


async def test_a_replica_names_its_hung_call_and_leaves_no_report(bus, admin):
    async def hang(_: Message) -> None:
        await done.wait()

    async def calls():
        return [c for r in await admin.replicas() for h in r.handlers for c in h.calls]

    done, router = anyio.Event(), Router("shop", bus, close_pubsubs=False)
    router.add_handler("h", hang, topic="orders")
    async with router:
        await bus.publish("orders", Message(uuid="u", key="ada\x1b"))
        [call], [replica] = await until(calls), await admin.replicas()
        done.set()
    assert (call.uuid, call.key) == ("u", r"ada\x1b")
    assert (replica.router, replica.pid, replica.state) == ("shop", os.getpid(), "running")
    assert await admin.replicas() == []


async def test_a_replica_that_stops_reporting_is_missing(bus, admin, monkeypatch):
    async with service(bus, (), []):
        await until(admin.replicas)
        monkeypatch.setattr(_fleet, "_INTERVAL", 3600)
        monkeypatch.setattr(_fleet, "_MISSING_AFTER", 0.2)

        async def is_missing():
            return (await admin.replicas())[0].state == "missing"

        await until(is_missing)


async def test_a_pause_holds_in_every_replica_and_over_a_restart(bus, admin):
    handled = []
    async with service(bus, (), handled), service(bus, (), handled):
        await in_states(admin, "running", "running")
        assert await admin.pause("shop.h") == 2
        await in_states(admin, "paused", "paused")
        await bus.publish("orders", Message("1"))
    async with service(bus, (), handled) as router:
        assert router.handlers["h"].state == "paused"
        router.handlers["h"].resume()  # The program cannot undo an operator's pause.
        await in_states(admin, "paused")
        assert handled == []
        assert await admin.resume("shop.h")
        await until(lambda: handled == ["1"])
    assert not await admin.resume("shop.h")
    with pytest.raises(HeadraceError, match="no group 'typo'"):
        await admin.pause("typo")


async def test_a_resume_leaves_the_programs_own_pause():
    admin = Admin(bus := MemoryPubSub())
    async with service(bus, (), []) as router:
        router.handlers["h"].pause()
        await admin.pause("shop.h")
        await until(lambda: router.handlers["h"]._group_paused)
        await admin.resume("shop.h")
        await until(lambda: not router.handlers["h"]._group_paused)
        assert router.handlers["h"].state == "paused"


@pytest.mark.parametrize("key", ["ada", None])
async def test_poisoning_frees_a_key_and_a_requeue_brings_the_message_back(bus, admin, key):
    broken, handled = {"1"}, []
    async with service(bus, broken, handled), service(bus, broken, handled):
        await bus.publish("orders", Message("1", key=key, metadata={"a": "b"}))
        [stuck] = await until(admin.stuck)
        await bus.publish("orders", Message("2", key=key), Message("3", key=key))
        await in_states(admin, "running", "running")
        assert await admin.poison_stuck(stuck, timeout=60)
        await until(lambda: sorted(handled) == ["2", "3"])

        [entry] = await unresolved(admin, "orders.poison")
        assert (entry.fact("reason"), entry.fact("handler")) == ("ValueError: no 1", "h")
        assert (entry.fact("position"), entry.original().metadata) == (
            stuck.head.position,
            {"a": "b"},
        )
        broken.clear()
        await admin.poison("orders.poison").requeue(Choice())
        await until(lambda: handled[2:] == ["1"])


async def test_a_message_that_was_only_put_off_is_poisoned_without_another_call(bus, admin):
    async def put_off(message: Message) -> None:
        calls.append(message.uuid)
        raise RetryLater(3600, counts=False)

    calls, router = [], Router("shop", bus, close_pubsubs=False)
    router.add_handler("h", put_off, topic="orders")
    async with router:
        await bus.publish("orders", Message(key="ada"))
        [stuck] = await until(admin.stuck)
        assert await admin.poison_stuck(stuck, "dead", timeout=20)
    assert len(calls) == len(await unresolved(admin, "dead")) == 1


@pytest.mark.parametrize("name", ["a\tb", "a\u202eb", "a\udcffb"])
async def test_a_group_is_paused_by_its_name_or_as_a_report_spells_it(name):
    admin = Admin(bus := MemoryPubSub())
    async with service(bus, (), [], name):
        [replica] = await until(admin.replicas)
        for group in (f"{name}.h", replica.handlers[0].group):
            assert await admin.pause(group) == 1
            await in_states(admin, "paused")
            assert await admin.resume(group)
            await in_states(admin, "running")


async def test_an_order_to_poison_waits_for_a_replica(bus, admin):
    async with service(bus, {"1"}, []):
        await bus.publish("orders", Message("1", key="ada"))
        [stuck] = await until(admin.stuck)
    with pytest.raises(ArgumentError, match="same topic"):
        await admin.poison_stuck(stuck, "orders")
    assert not await admin.poison_stuck(stuck, "dead", timeout=0)
    async with service(bus, {"1"}, []):
        await until(lambda: unresolved(admin, "dead"))


async def test_a_bots_stuck_update_is_paused_poisoned_and_requeued(sqlite_url):
    broken, handled = [True], []

    async def answer(message: Message) -> None:
        if broken:
            raise ValueError("no")
        handled.append(message.uuid)

    with FakeTelegram() as telegram:
        admin = Admin(bus := from_url(sqlite_url))
        updates = TelegramSubscriber(telegram.token, api_url=telegram.url, spool=bus)
        router = Router("bot", bus)
        slow = Backoff(3600, 3600)
        router.add_handler("h", answer, topic="message", subscriber=updates, redelivery=slow)
        async with router:
            telegram.say(7, "hello")
            [stuck] = await until(admin.stuck)
            await until(admin.replicas)
            assert await admin.pause(stuck.group) == 1  # by the name that the spool lists
            await in_states(admin, "paused")
            assert await admin.resume(stuck.group)
            assert await admin.poison_stuck(stuck, "dead", timeout=60)
            broken.clear()
            assert (await admin.poison("dead").requeue(Choice())).count == 1
            await until(lambda: handled)


@pytest.mark.parametrize("fault", ["fails", "hangs", "holds nonsense"])
async def test_a_bad_store_holds_up_no_handler(fault):
    class BadStore(MemoryPubSub):
        async def read_records(self, *args, **options):
            if fault == "fails":
                raise RuntimeError("no")
            if fault == "hangs":
                await anyio.sleep_forever()
            return await super().read_records(*args, **options)

    handled, bus = [], BadStore()
    await bus.write_records("headrace:orders:v1", Change(put={"pause:a": b"{", "move:a": b"1"}))
    async with service(bus, (), handled):
        await bus.publish("orders", Message("1"))
        await until(lambda: handled == ["1"])


async def test_reports_make_no_file_for_a_bus_that_is_not_used(tmp_path):
    async def handle(_: Message) -> None: ...

    router = Router("shop", from_url(f"sqlite:///{tmp_path}/unused.db"))
    router.add_no_publisher_handler("h", handle, topic="orders", subscriber=MemoryPubSub())
    async with router:
        await anyio.sleep(0.2)
    assert list(tmp_path.iterdir()) == []
