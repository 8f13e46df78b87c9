"""The operators' page, beside 1,000,000 messages, 100,000 poison entries and 100,000 jobs"""

import html
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import anyio
import httpx

from benchmarks.orders import ORDER_JSON
from benchmarks.rounds import Comparison, sized, wanted
from tests.support import RedisServer

PACKAGES = ["starlette", "jinja2", "uvicorn", "redis", "hiredis", "redis-server"]

_BATCH = 1000
_TRACEBACK = 'Traceback (most recent call last):\n  File "app.py", line 10, in invoice\n' * 10
_PAGES = {
    "the first look at jobs that no worker has seen": "jobs",
    "overview": "",
    "topics": "topics",
    "newest messages": "topic?topic=orders",
    "search for a missing uuid": "topic?topic=orders&uuid=absent",
    "delayed": "delayed?topic=orders",
    "stuck keys": "stuck",
    "poison by reason": "poison",
    "poison entries": "entries?topic=poison&kind=KeyError:+order+%23",
    "requeue all, the question": "ask-requeue?topic=poison&all=1",
    "queues": "jobs",
    "queued jobs": "queue?queue=work&state=queued",
    "an owner's jobs": "queue?queue=work&owner=7",
    "replicas": "replicas",
}
_FIRST_ROW = {"one poison entry": ("poison entries", "entry"), "one job": ("queued jobs", "job")}


async def fill(url: str) -> None:
    from headrace import Message
    from headrace.jobs import JobQueue
    from headrace.pubsub import from_url

    def entry(number: int) -> Message:
        facts = {"topic": "orders", "group": "g", "handler": "invoice", "traceback": _TRACEBACK}
        facts["reason"] = f"KeyError: order {number}"
        metadata = {f"{name}_poisoned": value for name, value in facts.items()}
        return Message(ORDER_JSON, key=str(number), metadata=metadata)

    async with from_url(url) as bus, JobQueue("work", bus) as queue:
        async with bus.subscribe("orders", group="g"):
            await bus.publish("orders", *(Message(ORDER_JSON, delay=3600) for _ in range(_BATCH)))
        for _ in range(0, sized(1_000_000), _BATCH):
            await bus.publish("orders", *(Message(ORDER_JSON, key=str(n)) for n in range(_BATCH)))
        for first in range(0, sized(100_000), _BATCH):
            await bus.publish("poison", *map(entry, range(first, first + _BATCH)))
            await queue.submit_many(range(_BATCH), owner=first // _BATCH)


def run(rounds: int) -> Iterator[Comparison]:
    with RedisServer() as redis, tempfile.TemporaryDirectory() as folder:
        for name, url in {"Redis": redis.url, "SQLite": f"sqlite:///{folder}/bus.db"}.items():
            if wanted(name):
                anyio.run(fill, url)
                yield from _served(name, url, rounds)


def _served(backend: str, url: str, rounds: int) -> Iterator[Comparison]:
    command = [sys.executable, "-m", "headrace.cli", "ui", url, "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            link = server.stdout.readline().strip()
            with httpx.Client(base_url=link, trust_env=False, timeout=60) as browser:
                browser.get("page.css")
                yield from _pages(backend, browser, rounds)
            status = Path(f"/proc/{server.pid}/status").read_text()
        finally:
            server.terminate()
    peak = int(re.search(r"VmHWM:\s*(\d+)", status)[1]) / 1024
    yield Comparison(f"{backend}: the server's peak memory", "MiB", [peak])


def _pages(backend: str, browser: httpx.Client, rounds: int) -> Iterator[Comparison]:
    """A page that shows its progress is asked for again until it is whole, as its script does."""
    texts = {}
    for title, path in [*_PAGES.items(), *_FIRST_ROW.items()]:
        if title in _FIRST_ROW:
            listing, page = path
            path = html.unescape(re.search(rf'href="\./({page}\?[^"]*)"', texts[listing])[1])
        answers, wholes = zip(*(_until_whole(browser, path) for _ in range(rounds)), strict=True)
        texts[title] = browser.get(path).text if title.endswith(("entries", "jobs")) else ""
        yield Comparison(f"{backend}, {title}: the slowest answer", "ms", [max(answers) * 1000])
        if max(wholes) > 2 * max(answers):
            yield Comparison(f"{backend}, {title}: until it is whole", "s", [max(wholes)])


def _until_whole(browser: httpx.Client, path: str) -> tuple[float, float]:
    began, slowest = time.perf_counter(), 0.0
    while True:
        response = browser.get(path).raise_for_status()
        slowest = max(slowest, response.elapsed.total_seconds())
        if 'class="busy"' not in response.text:
            return slowest, time.perf_counter() - began
        time.sleep(0.5)
