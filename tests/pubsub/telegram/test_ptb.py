"""Real python-telegram-bot, fed by a router."""

import asyncio
import logging
from traceback import format_exception

import pytest
from telegram.ext import (
    Application,
    CallbackQueryHandler,
    CommandHandler,
    ConversationHandler,
    Defaults,
    DictPersistence,
    MessageHandler,
    PreCheckoutQueryHandler,
    filters,
)

from headrace import ArgumentError, ArgumentTypeError, Backoff, HeadraceError, Router
from headrace.middlewares import PoisonQueue
from headrace.pubsub import from_url
from headrace.pubsub.telegram.ptb import feed
from headrace.pubsub.telegram.testing import FakeTelegram
from tests.support.waiting import until

pytestmark = [
    pytest.mark.anyio,
    pytest.mark.filterwarnings("ignore:.*retry_after:telegram.warnings.PTBDeprecationWarning"),
]


@pytest.fixture
def builder(telegram):
    built = Application.builder().token(telegram.token).updater(None)
    return built.base_url(f"{telegram.url}/bot").read_timeout(60).connect_timeout(60)


@pytest.fixture
def fed(bot, publisher):
    """Makes a router that feeds an application, with no send limits unless the test gives some."""

    def make(application, *handlers, **options):
        application.add_handlers(handlers)
        router, defaults = bot(), {"publisher": publisher(), "redelivery": Backoff(0.002, 0.01)}
        router.add_handler("bot", feed(application), topic="*", **defaults | options)
        return router

    return make


async def acked(router, count):
    await until(lambda: router.handlers["bot"].stats().acked == count)


async def echo(update, _context):
    await update.message.reply_text(update.message.text, parse_mode="Markdown")


ECHO = MessageHandler(filters.TEXT, echo)


async def test_hooks_run_around_the_updates_and_the_application_is_left_as_it_was(
    telegram, builder, fed
):
    events = []

    def hook(name):
        async def note(*_):
            events.append(name)

        return note

    builder.post_init(hook("init")).post_stop(hook("stop")).post_shutdown(hook("shutdown"))
    telegram.press(1, "tea")
    async with fed(application := builder.build(), CallbackQueryHandler(hook("press"))) as router:
        await acked(router, 1)
        other = Router("other", from_url("memory://"))
        other.add_handler("again", feed(application), topic="updates")
        with pytest.raises(ArgumentError, match="give one feed to all"):
            await other.run()
    assert events == ["init", "press", "stop", "shutdown"]
    assert (type(application), application.bot.rate_limiter) == (Application, None)


def test_a_builder_is_refused(builder):
    with pytest.raises(ArgumentTypeError, match=r"build\(\)"):
        feed(builder)


@pytest.mark.parametrize("has_error_handler", [True, False])
@pytest.mark.parametrize("way", ["blocking", "block=False", "defaults", "create_task"])
async def test_an_update_whose_handler_failed_comes_back_before_the_next(
    way, has_error_handler, telegram, builder, fed
):
    failures, heard = [LookupError(), LookupError()], []

    async def flaky(update, context):
        await asyncio.sleep(0.01)
        if failures:
            raise failures.pop()
        await echo(update, context)

    async def start_task(update, context):
        context.application.create_task(flaky(update, context), update=update)

    async def on_error(_update, context):
        heard.append(context.error)

    application = builder.defaults(Defaults(block=way != "defaults")).build()
    if has_error_handler:
        application.add_error_handler(on_error)
    options = {"block": False} if way == "block=False" else {}
    handler = MessageHandler(filters.TEXT, start_task if way == "create_task" else flaky, **options)
    telegram.say(1, "first")
    telegram.say(1, "second")
    async with fed(application, handler) as router:
        await acked(router, 2)
        assert telegram.texts(1) == ["first", "second"]
    assert len(heard) == 2 * has_error_handler


async def test_a_handler_that_does_not_block_is_cancelled_with_its_call_and_not_acked(
    telegram, builder, fed
):
    started = asyncio.Event()

    async def endless(*_):
        started.set()
        await asyncio.Event().wait()

    router = fed(builder.build(), MessageHandler(filters.TEXT, endless, block=False))
    running = asyncio.create_task(router.run())
    telegram.say(1, "hello")
    await started.wait()
    running.cancel()
    await asyncio.gather(running, return_exceptions=True)
    assert router.handlers["bot"].stats().acked == 0


class Flaky(DictPersistence):
    failures = 1

    async def update_user_data(self, user_id, data):
        if self.failures:
            self.failures -= 1
            raise ConnectionError
        await super().update_user_data(user_id, data)


async def test_a_conversation_keeps_its_order_and_is_saved_before_the_ack(telegram, builder, fed):
    async def begin(_update, _context):
        return "name"

    async def name(update, context):
        context.user_data["name"] = update.message.text
        return "done"

    states = {"name": [MessageHandler(~filters.COMMAND, name)], "done": []}
    form = ConversationHandler(
        [CommandHandler("start", begin)],
        states,
        [],
        name="form",
        persistent=True,
        allow_reentry=True,
    )
    telegram.say(1, "/start")
    telegram.say(1, "Ada")
    async with fed(builder.persistence(saved := Flaky()).build(), form) as router:
        await acked(router, 2)
        assert saved.user_data == {1: {"name": "Ada"}}
        assert saved.conversations == {"form": {(1, 1): "done"}}
        assert router.handlers["bot"].stats().nacked == 1


@pytest.mark.parametrize(
    ("refusal", "outcome"),
    [
        ((403, "Forbidden: bot was blocked by the user"), "blocked"),
        ((400, "Bad Request: message is not modified"), "dropped"),
        ((400, "Bad Request: can't parse entities"), "poisoned"),
        ((400, "Logged out"), "sent"),
        ((400, "Bad Request: FROZEN_METHOD_INVALID"), "sent"),
        ((400, ""), "sent"),
        ((403, ""), "sent"),
    ],
)
async def test_a_refusal_means_what_it_does_to_the_publisher(
    refusal, outcome, telegram, builder, fed, publisher
):
    gone, poison = [], from_url("memory://")
    middlewares = [PoisonQueue("poison", max_attempts=20, publisher=poison)]
    options = {"publisher": publisher(on_blocked=gone.append), "middlewares": middlewares}
    telegram.fail("sendMessage", *refusal)
    telegram.say(1, "hello")
    async with fed(builder.build(), ECHO, **options) as router:
        await acked(router, 1)
    seen = {"blocked": gone, "poisoned": poison.messages("poison"), "sent": telegram.texts(1)}
    assert ([name for name in seen if seen[name]] or ["dropped"]) == [outcome]


@pytest.mark.parametrize("as_timedelta", ["0", "1"])
async def test_a_429_is_waited_out_inside_the_call(
    as_timedelta, telegram, builder, fed, monkeypatch
):
    monkeypatch.setenv("PTB_TIMEDELTA", as_timedelta)
    telegram.fail("sendMessage", 429, "Too Many Requests: retry after 1", retry_after=1)
    telegram.say(1, "hello")
    async with fed(builder.build(), ECHO) as router:
        await acked(router, 1)
    refused, sent = telegram.calls("sendMessage")
    assert (router.handlers["bot"].stats().nacked, sent.at - refused.at >= 1) == (0, True)


class TestUnderFloodControl:
    @pytest.fixture
    def telegram(self):
        with FakeTelegram(flood_control=True) as fake:
            yield fake

    async def test_the_bot_is_paced_by_default(self, telegram, builder, fed):
        for chat in [1, *range(1, 41)]:
            telegram.say(chat, "hello")
        async with fed(builder.build(), ECHO, publisher=None) as router:
            await acked(router, 41)
        assert [call.status for call in telegram.calls("sendMessage")] == [200] * 41


async def test_an_albums_parts_are_handled_side_by_side(telegram, builder, fed):
    together = asyncio.Barrier(3)

    async def part(*_):
        await together.wait()

    for _ in range(3):
        telegram.upload(1, b"1", kind="photo", media_group_id="a")
    async with fed(builder.build(), MessageHandler(filters.PHOTO, part)) as router:
        await acked(router, 3)


async def test_a_payment_is_checked_made_and_refunded(telegram, builder, fed):
    async def sell(update, _context):
        prices = [{"label": "Tea", "amount": 5}]
        await update.message.reply_invoice("Tea", "Green", "order-1", "XTR", prices)

    async def check(update, _context):
        await update.pre_checkout_query.answer(update.effective_user.id == 1, error_message="No")

    async def refund(update, context):
        charge = update.message.successful_payment.telegram_payment_charge_id
        await context.bot.refund_star_payment(update.effective_user.id, charge)

    handlers = CommandHandler("buy", sell), PreCheckoutQueryHandler(check)
    paid = MessageHandler(filters.SUCCESSFUL_PAYMENT, refund)
    async with fed(builder.build(), *handlers, paid) as router:
        for chat in (1, 2):
            telegram.say(chat, "/buy")
            await telegram.wait_for(chat, "Tea")
            telegram.pay(chat)
        await acked(router, 6)
    [charge] = telegram.charges
    assert (charge["user"], charge["total_amount"], charge["refunded"]) == (1, 5, True)


async def test_the_token_is_in_no_request_log_and_no_error(telegram, builder, fed, caplog):
    caplog.set_level(logging.INFO)
    telegram.fail("getMe", 401, "Unauthorized")
    with pytest.raises(HeadraceError, match="InvalidToken") as refused:
        await fed(builder.build(), publisher=None).run()
    assert "getMe" in caplog.text
    assert telegram.token not in caplog.text + "".join(format_exception(refused.value))
