"""Real aiogram, fed by a router."""

import asyncio
from collections import defaultdict
from contextlib import AsyncExitStack
from traceback import format_exception

import anyio
import pytest
import uvicorn
from aiogram import BaseMiddleware, Bot, Dispatcher, F
from aiogram import Router as AiogramRouter
from aiogram.client.session.aiohttp import AiohttpSession
from aiogram.client.telegram import TelegramAPIServer
from aiogram.exceptions import TelegramForbiddenError
from aiogram.filters import Command, ExceptionTypeFilter
from aiogram.filters.callback_data import CallbackData
from aiogram.fsm.state import State, StatesGroup
from aiogram.fsm.storage.redis import RedisStorage
from aiogram.types import BufferedInputFile
from aiogram.utils.keyboard import InlineKeyboardBuilder

from headrace import ArgumentError, ArgumentTypeError, Backoff, HeadraceError, Message, Router
from headrace.middlewares import PoisonQueue
from headrace.pubsub import from_url
from headrace.pubsub.telegram import TelegramWebhook
from headrace.pubsub.telegram.aiogram import feed
from headrace.pubsub.telegram.testing import FakeTelegram
from tests.support import free_port
from tests.support.waiting import lines, until

pytestmark = pytest.mark.anyio

QUICKLY = Backoff(0.002, 0.01)


@pytest.fixture
def dispatcher():
    return Dispatcher()


@pytest.fixture
def aiogram_bot(telegram):
    server = TelegramAPIServer.from_base(telegram.url)
    return lambda: Bot(telegram.token, AiohttpSession(api=server))


@pytest.fixture
def fed(bot, aiogram_bot, publisher):
    """Makes a router that feeds a dispatcher, with no send limits unless the test gives some."""

    def make(dispatcher, spool="memory://", albums=True, **options):
        router = bot(spool=spool)
        options = {"publisher": publisher(), "redelivery": QUICKLY} | options
        router.add_handler(
            "bot", feed(dispatcher, aiogram_bot(), albums=albums), topic="*", **options
        )
        return router

    return make


async def acked(router, count):
    await until(lambda: router.handlers["bot"].stats().acked == count)


class Size(CallbackData, prefix="size"):
    inches: int


async def test_routers_filters_and_inline_keyboards(telegram, fed, dispatcher):
    dispatcher.include_router(shop := AiogramRouter())

    @shop.message(Command("pizza"), F.chat.type == "private")
    async def offer(message):
        keyboard = InlineKeyboardBuilder().button(text="Large", callback_data=Size(inches=14))
        await message.answer("Which size?", reply_markup=keyboard.as_markup())

    @shop.callback_query(Size.filter(F.inches > 10))
    async def choose(query, callback_data):
        await query.answer()
        return query.message.answer(f"{callback_data.inches} inches")

    async with fed(dispatcher) as router:
        telegram.say(-5, "/pizza")
        telegram.say(1, "/pizza")
        telegram.press(1, "size:8")
        telegram.press(1, "size:14")
        await acked(router, 4)
    assert (telegram.texts(-5), telegram.texts(1)) == ([], ["Which size?", "14 inches"])
    assert "size:14" in str(telegram.calls("sendMessage")[0].params["reply_markup"])
    assert [call.status for call in telegram.calls("answerCallbackQuery")] == [200]


async def test_a_document_is_uploaded_whole_though_the_first_try_meets_a_429(
    telegram, fed, dispatcher
):
    @dispatcher.message()
    async def report(message):
        await message.answer_document(BufferedInputFile(bytes(range(256)) * 500, "report.pdf"))

    telegram.fail("sendDocument", 429, "Too Many Requests: retry after 1", retry_after=1)
    async with fed(dispatcher) as router:
        telegram.say(1, "report")
        await acked(router, 1)
    [upload] = telegram.files(1)
    assert (upload.name, upload.data) == ("report.pdf", bytes(range(256)) * 500)


async def test_hooks_run_around_the_updates_with_the_workflow_data(telegram, fed):
    dispatcher, events = Dispatcher(greeting="hello"), []

    @dispatcher.startup()
    async def start(bot, bots, dispatcher, greeting):
        await bot.send_message(9, greeting)
        dispatcher["database"] = "open"

    @dispatcher.message()
    async def work(message, bots, database):
        events.append(database)
        await until(lambda: router.handlers["bot"].state == "stopping")
        events.append("handled")

    @dispatcher.shutdown()
    async def stop(bot):
        await bot.send_message(9, f"after {events[-1]}")

    telegram.say(1, "waiting already")
    async with fed(dispatcher) as router:
        await until(lambda: events)
    assert (events, telegram.texts(9)) == (["open", "handled"], ["hello", "after handled"])


async def test_a_failing_start_up_hook_fails_the_start_and_loses_nothing(telegram, fed, dispatcher):
    @dispatcher.startup()
    async def start():
        raise ConnectionError("no database")

    telegram.say(1, "hello")
    with pytest.raises(ConnectionError, match="no database"):
        await fed(dispatcher).run()
    assert telegram.unconfirmed == 1


async def test_one_feed_serves_two_handlers_but_one_bot_takes_one_feed(
    bot, aiogram_bot, dispatcher
):
    router, starts = bot(), []
    dispatcher.startup.register(lambda: starts.append(1))
    shared = feed(dispatcher, client := aiogram_bot())
    router.add_handler("messages", shared, topic="message")
    router.add_handler("buttons", shared, topic="callback_query")
    async with router:
        other = Router("other", from_url("memory://"))
        other.add_handler("again", feed(dispatcher, client), topic="updates")
        with pytest.raises(ArgumentError, match="give one feed to all"):
            await other.run()
    assert (starts, list(client.session.middleware)) == ([1], [])


def test_swapped_arguments_are_refused(aiogram_bot, dispatcher):
    with pytest.raises(ArgumentTypeError, match="not Bot and Dispatcher"):
        feed(aiogram_bot(), dispatcher)


def charging(dispatcher):
    charges = []

    @dispatcher.message()
    async def buy(message):
        charges.append(message.text)
        await message.answer(message.text, parse_mode="Markdown")

    return charges


@pytest.mark.parametrize(
    "trouble",
    [
        lambda telegram: telegram.block(-1),
        lambda telegram: telegram.migrate(-1, -100),
        lambda telegram: telegram.fail("sendMessage", 400, "Bad Request: message is not modified"),
    ],
    ids=["blocked", "migrated", "not modified"],
)
async def test_a_pointless_call_is_logged_and_repeats_nothing(
    telegram, fed, dispatcher, logs, trouble
):
    charges = charging(dispatcher)
    trouble(telegram)
    async with fed(dispatcher) as router:
        telegram.say(-1, "tea")
        await acked(router, 1)
    assert (charges, len(lines(logs, "refused a call"))) == (["tea"], 1)


async def test_an_update_whose_call_is_invalid_is_kept_and_not_repeated(telegram, fed, dispatcher):
    charges, poison = charging(dispatcher), from_url("memory://")
    middlewares = [PoisonQueue("poison", max_attempts=20, publisher=poison)]
    async with fed(dispatcher, middlewares=middlewares):
        telegram.say(1, "my_file")
        [entry] = await until(lambda: poison.messages("poison"))
    assert (charges, "can't parse" in entry.metadata["reason_poisoned"]) == (["my_file"], True)


@pytest.mark.parametrize(
    "refusal", [(400, "Logged out"), (400, "Bad Request: FROZEN_METHOD_INVALID"), (403, "")]
)
async def test_a_refusal_of_the_whole_bot_brings_the_update_back(
    refusal, telegram, fed, dispatcher, publisher
):
    dispatcher.message.register(answer)
    telegram.fail("sendMessage", *refusal, times=2)
    async with fed(dispatcher, publisher=publisher(on_blocked=(gone := []).append)):
        telegram.say(1, "hello")
        await telegram.wait_for(1)
    assert not gone


@pytest.mark.parametrize("routers", [1, 2])
async def test_a_dispatchers_hooks_run_once_for_all_its_bots(
    routers, telegram, subscriber, dispatcher
):
    fakes, events = [telegram, telegram.add_bot(), telegram.add_bot()], []
    dispatcher.startup.register(lambda bots: events.append([each.id for each in bots]))
    dispatcher.shutdown.register(lambda: events.append("shutdown"))
    dispatcher.message.register(answer)
    programs, handlers = [Router(f"bots{number}") for number in range(routers)], []
    for number, fake in enumerate(fakes):
        client = Bot(fake.token, AiohttpSession(api=TelegramAPIServer.from_base(fake.url)))
        source = {"subscriber": subscriber.func(fake.token, spool="memory://", api_url=fake.url)}
        router, function = programs[number % routers], feed(dispatcher, client)
        handlers.append(router.add_handler(str(number), function, topic="*", **source))
    async with AsyncExitStack() as stack:
        for router in programs:
            await stack.enter_async_context(router)
        handlers[0].stop()
        await handlers[0].wait_stopped()
        fakes[1].say(1, "hello")
        await fakes[1].wait_for(1)
        assert events == [[4242, 4243, 4244]]
    assert events[1:] == ["shutdown"]


async def test_on_blocked_and_an_error_handler_both_hear_of_a_403(
    telegram, fed, dispatcher, publisher, logs
):
    gone = []
    dispatcher.message.register(answer)

    @dispatcher.error(ExceptionTypeFilter(TelegramForbiddenError))
    async def forget(event):
        gone.append(event.update.message.chat.id)

    telegram.block(1)
    async with fed(dispatcher, publisher=publisher(on_blocked=gone.append)) as router:
        telegram.say(1, "hello")
        await acked(router, 1)
    assert (gone, lines(logs, "refused a call")) == ([1, 1], [])


async def answer(message):
    await message.answer(message.text)


async def test_a_429_is_waited_out_inside_the_call(telegram, fed, dispatcher):
    charges = []

    @dispatcher.message()
    async def buy(message):
        charges.append(message.text)
        await message.answer("paid")

    telegram.fail("sendMessage", 429, "Too Many Requests: retry after 1", retry_after=1)
    async with fed(dispatcher):
        telegram.say(1, "tea")
        await telegram.wait_for(1, "paid")
    refused, sent = telegram.calls("sendMessage")
    assert (charges, sent.at - refused.at >= 1) == (["tea"], True)


class TestUnderFloodControl:
    @pytest.fixture
    def telegram(self):
        with FakeTelegram(flood_control=True) as fake:
            yield fake

    async def test_the_bot_is_paced_by_default(self, telegram, fed, dispatcher):
        dispatcher.message.register(answer)
        for chat in [1, *range(1, 41)]:
            telegram.say(chat, "hello")
        async with fed(dispatcher, publisher=None) as router:
            await acked(router, 41)
        assert [call.status for call in telegram.calls("sendMessage")] == [200] * 41

    async def test_replicas_and_a_broadcast_share_one_limit(
        self, telegram, fed, publisher, own_redis
    ):
        limits = {"overall_limit": (30, 1.0), "redis": own_redis.url}
        news = [Message.of({"chat_id": chat, "text": "news"}) for chat in range(100, 120)]
        async with AsyncExitStack() as stack:
            for _ in range(2):
                (dispatcher := Dispatcher()).message.register(answer)
                router = fed(
                    dispatcher, own_redis.url, publisher=publisher(**limits), concurrency=8
                )
                await stack.enter_async_context(router)
            for chat in range(1, 51):
                telegram.say(chat, "hello")
            async with publisher(**limits) as api:
                await api.publish("sendMessage", *news)
            for chat in range(1, 51):
                await telegram.wait_for(chat)
        assert [call.status for call in telegram.calls("sendMessage")] == [200] * 70


async def test_a_cancelled_call_frees_its_chat(telegram, fed, dispatcher):
    @dispatcher.message()
    async def impatient(message):
        hanging = asyncio.create_task(answer(message))
        await until(lambda: telegram.calls("sendMessage"))
        hanging.cancel()
        await message.answer("gave up")

    telegram.hang("sendMessage")
    async with fed(dispatcher):
        telegram.say(1, "hello")
        assert await telegram.wait_for(1) == "gave up"


async def test_any_other_error_brings_the_update_back_in_order(telegram, fed, dispatcher):
    dispatcher.message.register(answer)
    telegram.fail("sendMessage", 502, "Bad Gateway", times=6)
    telegram.say(1, "first")
    telegram.say(1, "second")
    async with fed(dispatcher):
        await telegram.wait_for(1, "second")
    assert telegram.texts(1) == ["first", "second"]


async def test_an_update_that_aiogram_cannot_read_is_rejected_unquoted(
    telegram, fed, dispatcher, logs
):
    dispatcher.message.register(answer)
    telegram.push("message", {"chat": {"id": 1}, "text": "private words"})
    telegram.say(1, "next")
    middlewares = [PoisonQueue("poison", max_attempts=9, publisher=(bus := from_url("memory://")))]
    async with fed(dispatcher, middlewares=middlewares):
        await telegram.wait_for(1, "next")
    assert "aiogram cannot read the update (message." in str(bus.messages("poison")[0].metadata)
    assert "private words" not in str(logs)


class Order(StatesGroup):
    dish = State()
    street = State()


def ordering(storage):
    dispatcher = Dispatcher(storage=storage)

    @dispatcher.message(Command("order"))
    async def begin(message, state):
        await state.set_state(Order.dish)

    @dispatcher.message(Order.dish)
    async def dish(message, state):
        await state.update_data(dish=message.text)
        await state.set_state(Order.street)

    @dispatcher.message(Order.street)
    async def street(message, state):
        await message.answer(f"{await state.get_value('dish')} to {message.text}")
        await state.clear()

    return dispatcher


async def test_a_burst_of_dialogs_on_redis_storage_stays_intact_across_replicas(
    telegram, fed, own_redis
):
    chats = range(1, 21)
    async with AsyncExitStack() as replicas:
        for _ in range(3):
            dispatcher = ordering(RedisStorage.from_url(own_redis.url))
            await replicas.enter_async_context(fed(dispatcher, own_redis.url, concurrency=4))
        for chat in chats:
            for text in ("/order", f"dish {chat}", f"street {chat}"):
                telegram.say(chat, text)
        for chat in chats:
            await telegram.wait_for(chat)
    assert [telegram.texts(n) for n in chats] == [[f"dish {n} to street {n}"] for n in chats]


class Albums(BaseMiddleware):
    """The usual kind: the first part waits for the others, which add themselves and return."""

    def __init__(self):
        self.parts = defaultdict(list)

    async def __call__(self, handler, message, data):
        key = message.media_group_id or message.message_id
        self.parts[key].append(message)
        if len(self.parts[key]) == 1:
            await asyncio.sleep(0.05)
            await handler(message, data | {"album": self.parts.pop(key)})


def collecting_albums(dispatcher, failures=0):
    """The numbers of each album's parts, by chat."""
    seen, errors = defaultdict(list), [ConnectionError()] * failures
    dispatcher.message.outer_middleware(Albums())

    @dispatcher.message()
    async def collect(message, album):
        seen[message.chat.id].append([part.message_id for part in album])
        if errors:
            raise errors.pop()

    return seen


def send_album(telegram, chat, numbers, name="a", kind="message"):
    photo = [{"file_id": "f", "file_unique_id": "u", "width": 1, "height": 1}]
    part = {"chat": {"id": chat, "type": "private"}, "date": 1, "photo": photo}
    for number in numbers:
        telegram.push(kind, part | {"message_id": number, "media_group_id": f"{chat}{name}"})


async def test_an_album_of_five_is_one_album_though_its_parts_come_apart(
    telegram, fed, dispatcher, spool_url
):
    seen = collecting_albums(dispatcher)
    async with fed(dispatcher, spool_url) as router:
        send_album(telegram, 1, [1, 2])
        while router.handlers["bot"].stats().received < 2:
            await anyio.sleep(0.001)
        send_album(telegram, 1, [3, 4, 5])
        await acked(router, 5)
    assert seen == {1: [[1, 2, 3, 4, 5]]}


async def test_a_backlog_of_albums_stays_whole_and_in_order(telegram, fed, dispatcher, spool_url):
    seen, chats = collecting_albums(dispatcher), range(1, 11)
    for chat in chats:
        send_album(telegram, chat, range(3), "a")
        send_album(telegram, chat, range(3, 13), "b")
    async with fed(dispatcher, spool_url) as router:
        await acked(router, 13 * len(chats))
    assert seen == {chat: [[0, 1, 2], list(range(3, 13))] for chat in chats}


async def test_an_album_that_fails_comes_back_whole_before_what_follows(
    telegram, fed, dispatcher, spool_url
):
    seen = collecting_albums(dispatcher, failures=1)
    send_album(telegram, 1, [11, 12, 13])
    telegram.say(1, "and a word")
    async with fed(dispatcher, spool_url, redelivery=Backoff(1.3, 1.3)) as router:
        await acked(router, 4)
    assert seen == {1: [[11, 12, 13], [11, 12, 13], [1]]}


async def test_a_poison_queue_takes_a_failing_album_part_by_part(telegram, fed, dispatcher):
    seen, poison = collecting_albums(dispatcher, failures=3), from_url("memory://")
    send_album(telegram, 1, [11, 12, 13])
    telegram.say(1, "and a word")
    middlewares = [PoisonQueue("poison", max_attempts=1, publisher=poison)]
    async with fed(dispatcher, "memory://", middlewares=middlewares) as router:
        await acked(router, 4)
    assert seen == {1: [[11, 12, 13], [12, 13], [13], [1]]}


async def test_an_album_is_whole_behind_a_webhook(telegram, dispatcher, aiogram_bot, publisher):
    seen, port = collecting_albums(dispatcher), free_port()
    router = Router("bot", webhook := TelegramWebhook("secret", bot_id=4242, spool="memory://"))
    router.add_handler("bot", feed(dispatcher, aiogram_bot()), topic="*")
    server = uvicorn.Server(uvicorn.Config(webhook, port=port, log_config=None, lifespan="off"))
    send_album(telegram, 1, [1, 2, 3])
    async with router, publisher() as api, anyio.create_task_group() as tasks:
        tasks.start_soon(server.serve)
        await until(lambda: server.started)
        await api.call("setWebhook", url=f"http://127.0.0.1:{port}/", secret_token="secret")
        await acked(router, 3)
        server.should_exit = True
    assert seen == {1: [[1, 2, 3]]}


async def test_a_close_leaves_a_waiting_album_whole_to_the_next_process(
    telegram, fed, dispatcher, sqlite_url
):
    seen = collecting_albums(dispatcher)
    send_album(telegram, 1, [1, 2])
    async with fed(dispatcher, sqlite_url) as router:
        await until(lambda: router.handlers["bot"].stats().received == 2)
    send_album(telegram, 1, [3])
    async with fed(dispatcher, sqlite_url):
        await until(lambda: seen)
    assert seen == {1: [[1, 2, 3]]}


async def test_without_albums_each_part_is_handled_alone(telegram, fed, dispatcher):
    seen = collecting_albums(dispatcher)
    send_album(telegram, 1, [1, 2, 3])
    async with fed(dispatcher, albums=False) as router:
        await acked(router, 3)
    assert seen == {1: [[1], [2], [3]]}


@pytest.mark.parametrize("wrapped", [False, True])
async def test_a_failed_download_puts_the_token_in_no_error(wrapped, telegram, fed, dispatcher):
    @dispatcher.message()
    async def download(message, bot):
        try:
            await bot.download_file("gone")
        except Exception as error:
            if wrapped:
                raise LookupError("no file") from error
            raise

    router, errors = fed(dispatcher, "memory://"), []
    poison = PoisonQueue(
        "poison",
        max_attempts=1,
        publisher=from_url("memory://"),
        on_poison=lambda _entry, error: errors.append(error),
    )
    router.add_middleware(poison)
    async with router:
        telegram.say(1, "a photo")
        await until(lambda: errors)
    text = "".join(format_exception(errors[0]))
    assert telegram.token.partition(":")[2] not in text
    assert "in download" in text
    assert ("LookupError: no file" if wrapped else "ClientResponseError: 404") in text


async def test_a_failing_hook_puts_the_token_in_no_error(fed, dispatcher):
    @dispatcher.startup()
    async def start(bot):
        await bot.download_file("gone")

    with pytest.raises(HeadraceError, match=r"bot4242:\*+/gone"):
        await fed(dispatcher).run()
