import socket
from contextlib import asynccontextmanager

import anyio
import pytest
import uvicorn
from starlette.routing import Mount, Router

from headrace import _fleet
from headrace.admin import Admin
from headrace.pubsub import from_url
from tests.support.availability import or_skip
from tests.support.programs import provide
from tests.support.redis_server import RedisServer

_QUIET = "gpu quic background-networking component-update sync"


@pytest.fixture(autouse=True)
def quick_reports(monkeypatch):
    monkeypatch.setattr(_fleet, "_INTERVAL", 0.05)


@pytest.fixture(params=["sqlite", "redis", "postgres"])
def url(request):
    """A broker with nothing else on it, since the page shows all that there is."""
    if request.param != "redis":
        yield request.getfixturevalue(f"{request.param}_url")
    else:
        with or_skip(), RedisServer() as server:
            yield server.url


@pytest.fixture
async def bus(url):
    async with from_url(url) as bus:
        yield bus


@pytest.fixture
def admin(bus):
    return Admin(bus)


@pytest.fixture
def serve():
    """Serves an `Admin`'s page under /ops on loopback, and gives its address."""

    @asynccontextmanager
    async def serving(admin, access="write"):
        app = Router([Mount("/ops", admin.app(authorize=lambda _: access))])
        server = uvicorn.Server(uvicorn.Config(app, log_config=None, lifespan="off", ws="none"))
        with socket.create_server(("127.0.0.1", 0)) as listener:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(server.serve, [listener])
                try:
                    yield f"http://127.0.0.1:{listener.getsockname()[1]}/ops/"
                finally:
                    server.should_exit = True

    return serving


@pytest.fixture
async def page():
    """A tab in Chromium. The test fails if a script breaks, or the page breaks its own policy."""
    from playwright.async_api import async_playwright

    with or_skip():
        chromium = provide("chromium", debian="chromium", conda=None)
    flags = ["--no-first-run", *(f"--disable-{name}" for name in _QUIET.split())]
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=chromium, args=flags)
        page, faults = await browser.new_page(), []
        page.on("pageerror", faults.append)
        page.on("console", lambda line: "Policy" in line.text and faults.append(line.text))
        yield page
        await browser.close()
    assert faults == []
