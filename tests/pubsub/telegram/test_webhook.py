"""The webhook under a real uvicorn, with the test in Telegram's place."""

import socket
from contextlib import asynccontextmanager

import anyio
import httpx
import pytest
import uvicorn
from fastapi import FastAPI

from headrace import Router
from headrace.pubsub.memory import MemoryPubSub
from headrace.pubsub.telegram import TelegramWebhook, reply
from tests.support.waiting import until

pytestmark = pytest.mark.anyio

SECRET = "open-sesame"
HEADER = "X-Telegram-Bot-Api-Secret-Token"


@asynccontextmanager
async def served(app):
    """A client of the app, which sends the secret."""
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, lifespan="on"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        client = httpx.AsyncClient(
            base_url=url, headers={HEADER: SECRET}, timeout=20, trust_env=False
        )
        async with anyio.create_task_group() as tasks, client:
            tasks.start_soon(server.serve, [listener])
            await until(lambda: server.started)
            yield client
            server.should_exit = True


def mounted(webhook):
    app = FastAPI()
    app.add_route("/telegram", webhook, methods=["POST"])
    app.mount("/mounted", webhook)
    return app


async def post(client, number, kind="message", path="/telegram"):
    update = {"update_id": number, kind: {"chat": {"id": number}}}
    return (await client.post(path, json=update)).status_code


class Bot:
    """A webhook whose handler waits to be released."""

    def __init__(self, **options):
        self.webhook = TelegramWebhook(SECRET, bot_id=4242, **{"spool": "memory://"} | options)
        self.router = Router("bot", self.webhook)
        self.router.add_handler("work", self.work, topic="message")
        self.release = anyio.Event()
        self.calls, self.answers = [], {}

    async def work(self, update: dict) -> None:
        self.calls.append(update["update_id"])
        await self.release.wait()

    async def post(self, client, number):
        self.answers[number] = await post(client, number)


@pytest.mark.parametrize("path", ["/telegram", "/mounted/"])
async def test_a_polling_handler_serves_a_fastapi_app(path, telegram, publisher):
    webhook = TelegramWebhook(SECRET, bot_id=4242, spool="memory://")
    router = Router("bot", webhook)
    router.add_handler("echo", lambda m: reply(m, m.uuid), topic="message", publisher=publisher())

    @asynccontextmanager
    async def lifespan(_):
        async with router:
            yield

    app = FastAPI(lifespan=lifespan, routes=mounted(webhook).routes)
    async with served(app) as client:
        assert await post(client, 7, path=path) == 200
        assert await telegram.wait_for(7) == "4242:7"
    assert router.is_closed


async def test_it_answers_before_the_handler_has_finished_and_takes_a_repeat_once():
    bot = Bot()
    async with served(bot.webhook) as client, bot.router:
        assert [await post(client, number) for number in (1, 1, 2)] == [200] * 3
        bot.release.set()
        await until(lambda: 2 in bot.calls)
    assert bot.calls == [1, 2]


async def test_broken_unicode_reaches_the_handler_mended():
    bot = Bot()
    bot.release.set()
    async with served(bot.webhook) as client, bot.router:
        await client.post("/", content=rb'{"update_id":1,"message":{"text":"\ud83d"}}')
        await until(lambda: bot.calls == [1])


async def test_what_is_not_telegrams_update_reaches_no_handler(logs):
    async def chunks():
        for _ in range(10):
            yield b" " * 50

    bot, update = Bot(max_size=100), {"update_id": 1, "message": {}}
    async with served(bot.webhook) as client, bot.router:
        answers = [
            await client.get("/"),
            await client.post("/", json=update, headers={HEADER: SECRET[:-1]}),
            await client.post("/", json=update, headers={HEADER: "é".encode()}),
            await client.post("/", content=b"not JSON"),
            await client.post("/", json={"update_id": "one"}),
            await client.post("/", json=update | {"padding": " " * 100}),
            await client.post("/", content=chunks()),
        ]
        del client.headers[HEADER]
        answers.append(await client.post("/", json=update))
    assert [answer.status_code for answer in answers] == [405, 403, 403, 400, 400, 413, 413, 403]
    assert not bot.calls
    assert SECRET[:-1] not in repr([logs, bot.webhook])


class SlowSpool(MemoryPubSub):
    def __init__(self):
        super().__init__()
        self.writing, self.release = anyio.Event(), anyio.Event()

    async def write_records(self, space, change):
        self.writing.set()
        await self.release.wait()
        return await super().write_records(space, change)


async def test_it_answers_503_when_full_and_when_closed():
    bot = Bot(max_pending=1, spool=(spool := SlowSpool()))
    async with served(mounted(bot.webhook)) as client:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(bot.post, client, 1)
            await spool.writing.wait()
            assert await post(client, 2) == 503
            spool.release.set()
        assert (bot.answers, await post(client, 2)) == ({1: 200}, 200)
        await bot.webhook.aclose()
        assert await post(client, 3) == 503


async def test_it_answers_503_when_the_spool_is_too_slow():
    bot = Bot(timeout=0.05, spool=(spool := SlowSpool()))
    async with served(bot.webhook) as client:
        assert await post(client, 1) == 503
        spool.release.set()


@pytest.mark.parametrize("secret", ["", "with space", "x" * 257, "4242:a-token"])
def test_a_secret_that_telegram_would_refuse_fails_at_once(secret):
    with pytest.raises(ValueError, match="secret_token"):
        TelegramWebhook(secret)
