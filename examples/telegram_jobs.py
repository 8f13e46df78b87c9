"""A bot that queues slow summaries, and shows each user how theirs is doing.

Paying users go first, and the others take turns. It also honours /cancel and /remind, and sends a
daily digest. All its state is in the spool, so it can be restarted, or run as several replicas.

python examples/telegram_jobs.py                         # against a fake, with scripted users
TELEGRAM_TOKEN=123:abc python examples/telegram_jobs.py  # against Telegram, with bot.db as spool
PAYING_CHATS="7 8" SPOOL_URL=redis://localhost ...       # who goes first, and another spool
"""

import os
import re
from collections import Counter
from collections.abc import Awaitable, Callable, Container
from dataclasses import dataclass
from datetime import datetime, timedelta

import anyio

from headrace import Backoff, Message, Router
from headrace.jobs import IntakePaused, Job, JobQueue, JobStatus
from headrace.middlewares import PoisonQueue
from headrace.plugins import SignalsHandler
from headrace.pubsub import PubSub, from_url
from headrace.pubsub.cron import Cron
from headrace.pubsub.memory import MemoryPubSub
from headrace.pubsub.telegram import TelegramError, TelegramPublisher, TelegramSubscriber, reply
from headrace.pubsub.telegram.testing import FakeTelegram

HELP = "Send me a text to summarise, /cancel, or /remind with minutes and a note: /remind 10 tea"
DAY = timedelta(days=1)

Model = Callable[[str, str], Awaitable[str]]


@dataclass
class Request:
    """A text, and the message in its chat that shows the job's status."""

    text: str
    chat_id: int
    message_id: int


def in_words(status: JobStatus) -> str:
    if status.state == "running":
        return status.stage or "Starting"
    if status.state != "queued":
        return status.state.capitalize()
    place = f"{status.position} ahead of you" if status.position else "You are next"
    if status.eta is None:
        return place
    minutes = round(status.eta / 60)
    return f"{place}, about {minutes} minutes" if minutes > 1 else f"{place}, a minute or less"


def saying(chat_id: int, text: str, **options) -> Message:
    return Message.of({"chat_id": chat_id, "text": text}, key=str(chat_id), **options)


async def pretend_model(task: str, text: str) -> str:
    await anyio.sleep(0.2)
    return text.partition(".")[0] if task == "summarise" else f"In short: {text}."


def summariser(
    token: str,
    api_url: str,
    bus: PubSub,
    paying: Container[int],
    model: Model = pretend_model,
    **limits,
) -> Router:
    updates = TelegramSubscriber(token, spool=bus, api_url=api_url)
    api = TelegramPublisher(token, api_url=api_url, **limits)
    jobs = JobQueue("summaries", bus, keep_for=DAY)
    router = Router("summariser", bus)
    router.add_plugin(SignalsHandler())
    poison = [PoisonQueue("summariser.poison", max_attempts=20, publisher=bus)]

    @router.handler(
        "take",
        topic="message",
        subscriber=updates,
        publisher=api,
        concurrency=50,
        middlewares=poison,
    )
    async def take(update: dict, message: Message) -> list[Message]:
        chat, text = update["message"]["chat"]["id"], update["message"].get("text", "")
        if text == "/cancel":
            cancelled = await jobs.cancel_all(owner=chat)
            return [] if cancelled else reply(message, "There is nothing to cancel.")
        # Under the update's own id, an update that is handled twice makes one reminder or job.
        if asked := re.fullmatch(r"/remind (\d{1,6}) (.+)", text, re.DOTALL):
            wait, note = timedelta(minutes=int(asked[1])), f"Reminder: {asked[2]}"
            await bus.publish("notices", saying(chat, note, uuid=message.uuid, delay=wait))
            return reply(message, "I will remind you.")
        if not text or text.startswith("/"):
            return reply(message, HELP)
        sent = await api.call("sendMessage", chat_id=chat, text="Queued")
        request, priority = Request(text, chat, sent["message_id"]), 1 if chat in paying else 0
        try:
            await jobs.submit(request, job_id=message.uuid, owner=chat, priority=priority)
        except IntakePaused as paused:
            refusal = f"I take no new texts for now: {paused.reason}"
            edit = {"chat_id": chat, "message_id": request.message_id, "text": refusal}
            return [Message.of(edit, to="editMessageText")]
        return []

    @jobs.worker(router, concurrency=2, backoff=Backoff(5, 60))
    async def summarise(request: Request, job: Job) -> str:
        await job.progress("Summarising")
        draft = await model("summarise", request.text)
        await job.progress("Polishing")
        return await model("polish", draft)

    @jobs.on_change(router)
    async def show(request: Request, status: JobStatus) -> None:
        edit = {"chat_id": request.chat_id, "message_id": request.message_id}
        try:
            await api.publish("editMessageText", Message.of(edit | {"text": in_words(status)}))
        except TelegramError as error:
            if not error.permanent:  # A user who has deleted the message still wants the result.
                raise
        if status.state == "done":
            await api.publish("sendMessage", saying(request.chat_id, status.result))

    @router.handler("digest", topic="0 9 * * *", subscriber=Cron(bus), publish_to="notices")
    async def digest(tick: datetime) -> list[Message]:
        done = Counter(job.owner for job in await jobs.list(state="done", limit=100_000))
        return [saying(int(chat), f"Summaries since yesterday: {n}") for chat, n in done.items()]

    # Replies go ahead of reminders and digests.
    @router.handler(
        "notify", topic="notices", publisher=api.priority(-1), prefetch=30, middlewares=poison
    )
    async def notify(call: dict) -> Message:
        return Message.of(call, to="sendMessage")

    return router


async def rehearse() -> None:
    with FakeTelegram() as telegram:
        bus = MemoryPubSub()  # Its clock can be moved.
        async with summariser(telegram.token, telegram.url, bus, paying={2}, chat_limit=None):
            for number in range(1, 9):
                telegram.say(1, f"Report {number}. It is one of many.")
            telegram.say(1, "/help")
            await telegram.wait_for(1, HELP)
            telegram.say(2, "Water turns the wheel. The wheel turns the stone.")
            await telegram.wait_for(2, "In short")
            telegram.say(1, "/cancel")
            telegram.say(1, "/remind 10 send the other reports")
            await telegram.wait_for(1, "I will remind you")
            await bus.advance(DAY)
            await telegram.wait_for(1, "Reminder")
            await telegram.wait_for(2, "since yesterday")
        for chat in (1, 2):
            for text in telegram.texts(chat):
                print(f"chat {chat} < {text}")


if __name__ == "__main__":
    if token := os.environ.get("TELEGRAM_TOKEN"):
        api_url = os.environ.get("TELEGRAM_API_URL", "https://api.telegram.org")
        spool = from_url(os.environ.get("SPOOL_URL", "sqlite:///bot.db"))
        paying = {int(chat) for chat in os.environ.get("PAYING_CHATS", "").split()}
        anyio.run(summariser(token, api_url, spool, paying).run)
    else:
        anyio.run(rehearse)
