"""Priorities, and limits that processes share.

To count the sends that a reply waits for, a test holds Telegram's answers until the broadcast has
taken every slot, and then lets them through one by one. No clock is involved.
"""

import json
import secrets
import sys
import threading
from pathlib import Path

import anyio
import pytest

from headrace import BrokerError, Message, PublishError, Router
from headrace.pubsub.memory import MemoryPubSub
from headrace.pubsub.telegram import TelegramPublisher, TelegramSubscriber, reply
from headrace.pubsub.telegram.testing import FakeTelegram
from tests.support.waiting import lines, until

pytestmark = pytest.mark.anyio

BROADCASTER = Path(__file__).with_name("broadcaster.py")
SLOTS = 10
LIMIT = (SLOTS, 0.01)
PATIENT = {"timeout": 300, "publish_timeout": 600}


class Gated(FakeTelegram):
    """Keeps back the answers to `sendMessage` while it is shut."""

    def __init__(self, **options):
        super().__init__(**options)
        bot_id = secrets.randbelow(10**9)  # since tests share a Redis
        self.token = f"{bot_id}:secret"
        self.shut = False
        self.held = []

    def _respond(self, path, params):
        answer = super()._respond(path, params)
        with self._changed:
            gate = threading.Event()
            if self.shut and path.endswith("sendMessage"):
                self.held.append(gate)
            else:
                gate.set()
        gate.wait(300)
        return answer

    async def fill(self):
        self.shut = True
        await until(lambda: len(self.held) == SLOTS, 120)

    async def sends_before(self, chat, words):
        """Let one answer through at a time, until the chat has those words."""
        sends = 0
        while True:
            self.held.pop(0).set()
            await until(lambda: len(self.held) == SLOTS, 120)
            if words in self.texts(chat):
                return sends
            sends += 1

    def open(self):
        with self._changed:
            self.shut = False
            while self.held:
                self.held.pop().set()


@pytest.fixture
def telegram():
    with Gated() as fake:
        yield fake
        fake.open()


@pytest.fixture(params=["memory", "redis"])
def counted(request):
    """The option that says where limits are counted."""
    return {"redis": request.getfixturevalue("redis_url")} if request.param == "redis" else {}


def text(chat, words="news"):
    return Message.of({"chat_id": chat, "text": words}, to="sendMessage")


def album(chat, parts):
    media = [{"type": "photo", "media": "https://example.com/a.jpg"}] * parts
    return Message.of({"chat_id": chat, "media": media})


def queued(api):
    """The priorities of the calls that are waiting for the overall limit."""
    senders = [sender for sender, _ in api._senders._clients.values()]
    limiters = [each for s in senders for each in (s._pacer._shared, s._pacer._local)]
    queues = [queue for limiter in limiters for queue in list(limiter._queues.values())]
    return [-waiter.order[0] for queue in queues for waiter in list(queue.waiters)]


async def test_two_processes_reach_1000_users_with_no_429_and_a_live_reply_goes_first(
    redis_url, tmp_path
):
    blocked, users, live_user, limit = [], range(1, 1001), 9999, (SLOTS, 0.05)
    options = {"redis": redis_url, "overall_limit": limit, **PATIENT}

    async def broadcast(first, last):
        report = tmp_path / f"{first}.json"
        arguments = report, telegram.token, json.dumps(options), str(first), str(last)
        await anyio.run_process([sys.executable, BROADCASTER, *arguments])
        blocked.extend(json.loads(report.read_text()))

    async def reply_is_waiting():
        return 0 in queued(api)

    with Gated(flood_control=True, overall_limit=limit) as telegram:
        options["api_url"] = telegram.url
        for user in users[::97]:
            telegram.block(user)
        api = TelegramPublisher(telegram.token, **options)
        async with api, anyio.create_task_group() as tasks:
            tasks.start_soon(broadcast, 1, 501)
            tasks.start_soon(broadcast, 501, 1001)
            await until(lambda: telegram.texts(2) and telegram.texts(502), 240)
            await telegram.fill()
            tasks.start_soon(api.publish, "sendMessage", text(live_user, "live"))
            await until(reply_is_waiting, 120)
            waited_for = await telegram.sends_before(live_user, "live")
            telegram.open()

    assert waited_for <= 2
    assert {call.status for call in telegram.calls("sendMessage")} == {200, 403}
    assert sorted(blocked) == list(users[::97])
    assert [user for user in users if telegram.texts(user) != ["news"]] == sorted(blocked)


@pytest.mark.parametrize("store", ["sqlite", "postgres", "redis"])
async def test_three_processes_keep_to_telegrams_limits(store, request, tmp_path):
    """Each writes to the same chats, so that both the overall and each chat's limit are met."""
    url, limit = request.getfixturevalue(f"{store}_url"), (5, 0.5)
    with Gated(flood_control=True, overall_limit=limit) as telegram:
        options = {"api_url": telegram.url, "store": url, "overall_limit": limit, **PATIENT}
        command = [sys.executable, BROADCASTER, tmp_path / "report", telegram.token]
        async with anyio.create_task_group() as tasks:
            for _ in range(3):
                tasks.start_soon(anyio.run_process, [*command, json.dumps(options), "-2", "10"])
    assert [call.status for call in telegram.calls("sendMessage")] == [200] * 36


async def test_a_live_reply_overtakes_a_broadcast_handler_even_in_its_own_chat(
    telegram, publisher, counted
):
    bus, api = MemoryPubSub(), publisher(overall_limit=LIMIT, **PATIENT, **counted)
    router = Router("bot", TelegramSubscriber(telegram.token, spool=bus, api_url=telegram.url))
    router.add_handler("live", lambda m: reply(m, "live"), topic="message", publisher=api)

    @router.handler("news", topic="n", subscriber=bus, publisher=api.priority(-1), concurrency=8)
    async def news(user: int) -> Message:
        return text(user)

    telegram.shut = True
    async with router:
        await bus.publish("n", *map(Message.of, range(1, 201)))
        await telegram.fill()
        await until(lambda: len(queued(api)) == 200 - SLOTS, 120)
        telegram.say(200, "hello")
        await until(lambda: 0 in queued(api), 120)
        assert await telegram.sends_before(200, "live") <= 2
        telegram.open()
        await until(lambda: len(telegram.calls("sendMessage")) == 201, 120)
    assert telegram.texts(200) == ["live", "news"]


async def test_a_low_priority_is_evenly_spaced_and_leaves_room_for_a_reply(
    telegram, publisher, counted
):
    api = publisher(overall_limit=(30, 3600), **counted)
    async with api, anyio.create_task_group() as tasks:
        tasks.start_soon(api.priority(-1).publish, "sendMessage", *map(text, range(1, 41)))
        await until(lambda: len(queued(api)) == 39 and telegram.calls("sendMessage"))
        await api.publish("sendMessage", *(text(chat, "live") for chat in range(101, 111)))
        tasks.cancel_scope.cancel()
    assert len(telegram.calls("sendMessage")) == 11


@pytest.mark.parametrize(
    ("limit", "chat"), [("chat_limit", 1), ("group_limit", -1), ("overall_limit", 1)]
)
async def test_an_album_counts_by_part_and_a_draft_not_at_all(
    limit, chat, telegram, publisher, counted
):
    async with publisher(**{limit: (4, 3600)}, **counted) as api:
        await api.publish("sendMediaGroup", album(chat, 3))
        await api.publish("sendMessage", text(chat))
        for words in ("a", "ab", "abc"):
            await api.call("sendMessageDraft", chat_id=abs(chat), draft_id=1, text=words)
        with anyio.move_on_after(0.3):
            await api.publish("sendMessage", text(chat, "over the limit"))
    assert (len(telegram.files(chat)), telegram.texts(chat)) == (3, ["news"])


async def test_an_album_larger_than_the_limit_is_sent_and_paid_for_afterwards(
    telegram, publisher, counted
):
    async with publisher(chat_limit=(1, 0.05), **counted) as api:
        await api.publish("sendMediaGroup", album(1, 10))
        await api.publish("sendMessage", text(1))
    assert telegram.calls("sendMessage")[0].at - telegram.calls("sendMediaGroup")[0].at >= 0.5


async def test_processes_share_a_chats_limit_and_it_delays_no_other_chat(
    telegram, publisher, redis_url
):
    options = {"chat_limit": (1, 3600), "overall_limit": LIMIT, "redis": redis_url}
    async with publisher(**options) as one, publisher(**options) as other:
        await one.publish("sendMessage", text(1))
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(other.publish, "sendMessage", text(1, "over the limit"), text(2))
            await telegram.wait_for(2)
            await other.publish("sendMessage", text(3))
            tasks.cancel_scope.cancel()
    assert [telegram.texts(chat) for chat in (1, 2, 3)] == [["news"]] * 3


async def test_the_slot_of_a_process_that_died_comes_free(telegram, publisher, redis_url, tmp_path):
    options = {"redis": redis_url, "overall_limit": (1, 0.01), "api_url": telegram.url}
    arguments = tmp_path / "report", telegram.token, json.dumps(options | {"timeout": 2}), "1", "2"
    telegram.shut = True
    async with await anyio.open_process([sys.executable, BROADCASTER, *arguments]) as process:
        await until(lambda: telegram.held, 120)
        process.kill()
    telegram.open()
    async with publisher(**options) as api:
        await api.publish("sendMessage", text(2))
    assert telegram.texts(2) == ["news"]


async def test_while_redis_is_down_a_process_keeps_its_own_limits(
    telegram, publisher, own_redis, logs
):
    async with publisher(overall_limit=(2, 3600), redis=own_redis.url) as api:
        await api.check_connection()
        own_redis.kill()
        await api.publish("sendMessage", text(1), text(2))
        with anyio.move_on_after(0.3):
            await api.publish("sendMessage", text(3))
        with pytest.raises(BrokerError, match="Redis"):
            await api.check_connection()
    assert len(telegram.calls("sendMessage")) == 2
    assert lines(logs, "the store is down")


async def test_closing_a_priority_closes_its_publisher(publisher):
    await (api := publisher()).priority(1).aclose()
    with pytest.raises(PublishError, match="closed"):
        await api.publish("sendMessage", text(1))
