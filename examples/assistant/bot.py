"""The bot. Its handlers only submit and cancel jobs, so a /stop never waits behind slow work."""

from collections.abc import Callable
from dataclasses import dataclass

from headrace import Message, RetryLater, Router, step
from headrace.jobs import IntakePaused, Job, JobQueue, JobStatus
from headrace.middlewares import PoisonQueue, Throttle
from headrace.plugins import SignalsHandler
from headrace.pubsub import PubSub
from headrace.pubsub.telegram import TelegramPublisher, TelegramSubscriber, reply

from .provider import Provider

HELP = "Write to me, send a voice message, or use /batch with a question. /stop ends them all."
LONGEST_PROMPT, LONGEST_ANSWER = 40_000, 1000  # characters, and tokens


@dataclass
class Settings:
    token: str
    api_url: str = "https://api.telegram.org"
    quiet_seconds: float = 1.5  # Messages that come closer together get one answer.
    poll_seconds: float = 60
    answers_a_minute: int = 5  # for each user
    tokens_a_minute: int = 90_000  # for all together


@dataclass
class Request:
    chat: int
    content: str  # a text, or a file's id


def assistant(settings: Settings, bus: PubSub, provider: Provider) -> Router:
    updates = TelegramSubscriber(settings.token, spool=bus, api_url=settings.api_url)
    api = TelegramPublisher(settings.token, store=bus, api_url=settings.api_url)
    queues = answers, voices, batches = [JobQueue(n, bus) for n in ("answers", "voices", "batches")]
    per_user, tokens = settings.answers_a_minute, settings.tokens_a_minute
    each_user = Throttle(per_user, 60, key=lambda message: message.key, store=bus, name="users")
    budget = Throttle(tokens, 60, burst=tokens, store=bus, name="tokens")
    poison = [PoisonQueue("assistant.poison", max_attempts=20, publisher=bus)]
    router = Router("assistant", bus)
    router.add_plugin(SignalsHandler())

    @router.handler(
        "take",
        topic="message",
        subscriber=updates,
        publisher=api,
        concurrency=50,
        middlewares=poison,
    )
    async def take(update: dict, message: Message) -> list[Message]:
        sent = update["message"]
        chat, text = sent["chat"]["id"], sent.get("text", "")
        command, _, question = text.partition(" ")
        if command == "/stop":
            stopped = [await jobs.cancel_all(key=message.key) for jobs in queues]
            return reply(message, "Stopped." if any(stopped) else "There is nothing to stop.")
        # Under the update's own id, an update that is handled twice makes one job.
        options = {"job_id": message.uuid, "key": message.key, "owner": chat}
        try:
            if "voice" in sent:
                await voices.submit(Request(chat, sent["voice"]["file_id"]), **options)
            elif command == "/batch" and question:
                await batches.submit(Request(chat, question), **options)
            elif text and not text.startswith("/"):
                wait = settings.quiet_seconds
                await answers.submit(Request(chat, text), supersede=True, delay=wait, **options)
            else:
                return reply(message, HELP)
        except IntakePaused as paused:
            return reply(message, f"I take nothing new for now: {paused.reason}")
        return []

    @router.handler(
        "stop_button", topic="stopped_message_generation", subscriber=updates, middlewares=poison
    )
    async def stop_button(update: dict) -> None:
        await answers.cancel_all(key=str(update["stopped_message_generation"]["chat"]["id"]))

    async def complete(prompt: str, on_text: Callable[[str], None] | None = None) -> str:
        prompt = prompt[-LONGEST_PROMPT:]
        grant = await budget.acquire(len(prompt) // 4 + LONGEST_ANSWER)
        completion = await step("complete", provider.complete, prompt, LONGEST_ANSWER, on_text)
        await grant.settle(completion.tokens)
        return completion.text

    @answers.worker(router, concurrency=20, middlewares=[each_user])
    async def answer(request: Request, job: Job) -> None:
        prompt = "\n".join(each.content for each in [*job.superseded, request])
        async with api.live(request.chat, can_stop=True) as live:
            text = await complete(prompt, live.write)
            live.write(text.removeprefix(live.text))  # All of it, if an earlier attempt paid.

    @voices.worker(router, middlewares=[each_user])
    async def summarize(request: Request, job: Job) -> str:
        async def transcribe() -> str:
            return await provider.transcribe(await api.download(request.content))

        await job.progress("transcribing")
        transcript = await step("transcribe", transcribe)
        await job.progress("summarizing")
        return await complete(f"Summarize: {transcript}")

    @batches.worker(router)
    async def poll(request: Request, job: Job) -> str:
        batch_id = await step("start", provider.start_batch, request.content)
        if (result := await provider.batch_result(batch_id)) is None:
            await job.progress("waiting for the provider")
            raise RetryLater(settings.poll_seconds)
        return result

    async def tell(request: Request, status: JobStatus) -> None:
        if text := "Sorry, that failed." if status.state == "failed" else status.result:
            await api.publish("sendMessage", Message.of({"chat_id": request.chat, "text": text}))

    for jobs in queues:
        jobs.on_change(router)(tell)
    return router
