"""A bot that queues slow summaries, shows each user how theirs is doing, and honours /cancel.

A bulk queue uses whatever the users leave of a shared rate limit.

python examples/telegram_jobs.py                         # against a fake, with scripted users
TELEGRAM_TOKEN=123:abc python examples/telegram_jobs.py  # against Telegram
HEADRACE_URL=redis://localhost ...                       # so that jobs outlive a restart
"""

import os
from collections.abc import Awaitable, Callable
from contextlib import aclosing, suppress
from dataclasses import dataclass

import anyio

from headrace import Message, PublishError, RetryLater, Router
from headrace.jobs import Job, JobQueue, JobStatus
from headrace.middlewares import Throttle
from headrace.plugins import SignalsHandler
from headrace.pubsub import from_url
from headrace.pubsub.telegram import TelegramPublisher, TelegramSubscriber, reply
from headrace.pubsub.telegram.testing import FakeTelegram

Model = Callable[[str, str], Awaitable[str]]


@dataclass
class Ticket:
    """A job, and the message in a chat that shows its status."""

    job_id: str
    chat_id: int
    message_id: int
    shown: str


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


async def pretend_model(task: str, text: str) -> str:
    await anyio.sleep(0.4)
    return text.partition(".")[0] if task == "summarise" else f"In short: {text}."


class Summariser:
    def __init__(
        self, updates: TelegramSubscriber, api: TelegramPublisher, bus, model: Model = pretend_model
    ) -> None:
        self._api, self._bus, self._model = api, bus, model
        self._tickets: dict[str, Ticket] = {}
        self.requests, self.bulk = JobQueue("summaries", bus), JobQueue("bulk-summaries", bus)
        self.router = router = Router("summariser", bus)
        router.add_plugin(SignalsHandler())

        limit = Throttle(5, per=1.0)
        self.requests.worker(router, middlewares=[limit.priority(1)])(self.summarise)
        self.bulk.worker(router, middlewares=[limit])(self.summarise)
        router.add_handler(
            "take", self.take, topic="message", subscriber=updates, publisher=api, concurrency=50
        )
        # Waiting in `take` would hold up the chat's /cancel, and soon every other chat too.
        router.add_handler("follow", self.follow, topic="tickets", publisher=api, concurrency=500)

    async def summarise(self, text: str, job: Job) -> str:
        await job.progress("Summarising")
        draft = await self._model("summarise", text)
        await job.progress("Polishing")
        return await self._model("polish", draft)

    async def take(self, update: dict, message: Message) -> list[Message] | None:
        chat, text = update["message"]["chat"]["id"], update["message"].get("text", "")
        if text == "/cancel":
            jobs = [ticket.job_id for ticket in self._tickets.values() if ticket.chat_id == chat]
            cancelled = [await self.requests.cancel(job_id) for job_id in jobs]
            return None if any(cancelled) else reply(message, "There is nothing to cancel.")
        if not text or text.startswith("/"):
            return reply(message, "Send me a text to summarise, or /cancel.")

        # Under the update's own id, an update that comes twice still makes one job.
        job_id = await self.requests.submit(text, job_id=message.uuid)
        shown = in_words(await self.requests.status(job_id))
        sent = await self._api.call("sendMessage", chat_id=chat, text=shown)
        ticket = self._tickets[job_id] = Ticket(job_id, chat, sent["message_id"], shown)
        await self._bus.publish("tickets", Message.of(ticket))
        return None

    async def follow(self, ticket: Ticket) -> Message | None:
        ticket = self._tickets.setdefault(ticket.job_id, ticket)  # It is new here after a restart.
        # Watching in short turns lets the router close without waiting for the whole queue.
        with anyio.move_on_after(5) as turn:
            async with aclosing(self.requests.watch(ticket.job_id)) as statuses:
                async for status in statuses:
                    await self._show(ticket, in_words(status))
        if turn.cancelled_caught:
            raise RetryLater(0)
        self._tickets.pop(ticket.job_id, None)
        if status.state != "done":
            return None
        return Message.of({"chat_id": ticket.chat_id, "text": status.result}, to="sendMessage")

    async def _show(self, ticket: Ticket, text: str) -> None:
        if text != ticket.shown:
            edit = {"chat_id": ticket.chat_id, "message_id": ticket.message_id, "text": text}
            with suppress(PublishError):  # The user may have deleted it, and still wants a result.
                await self._api.publish("editMessageText", Message.of(edit))
            ticket.shown = text


def summariser(token: str, api_url: str, **limits) -> Summariser:
    updates = TelegramSubscriber(token, api_url=api_url)
    api = TelegramPublisher(token, api_url=api_url, **limits)
    return Summariser(updates, api, from_url(os.environ.get("HEADRACE_URL", "memory://")))


async def rehearse() -> None:
    with FakeTelegram() as telegram:
        bot = summariser(telegram.token, telegram.url, chat_limit=None)
        async with bot.router:
            for number in range(50):
                await bot.bulk.submit(f"Old report {number}. Nobody waits for it.")
            for number in range(12):
                await bot.requests.submit(f"Request {number}. Somebody else waits for it.")
            telegram.say(1, "Water turns the wheel. The wheel turns the stone.")
            telegram.say(2, "A text sent by mistake.")
            telegram.say(2, "/cancel")
            await telegram.wait_for(1, "In short")
            await telegram.wait_for(2, "Cancelled")
            print(f"{(await bot.bulk.stats()).queued} of 50 bulk jobs are still waiting.")
        calls = telegram.calls("sendMessage") + telegram.calls("editMessageText")
        for call in sorted(calls, key=lambda call: (call.params["chat_id"], call.at)):
            sign = "<" if call.method == "sendMessage" else "~"
            print(f"chat {call.params['chat_id']} {sign} {call.params['text']}")


if __name__ == "__main__":
    if token := os.environ.get("TELEGRAM_TOKEN"):
        api_url = os.environ.get("TELEGRAM_API_URL", "https://api.telegram.org")
        anyio.run(summariser(token, api_url).router.run)
    else:
        anyio.run(rehearse)
