import socket

import anyio
import httpx
import pytest
from fastapi import FastAPI

from headrace import HeadraceError, Router
from headrace.plugins import Health
from headrace.pubsub import from_url
from tests.middlewares.functions import Flaky
from tests.support.ports import free_port
from tests.support.waiting import until

pytestmark = pytest.mark.anyio


def on_port(port):
    return httpx.AsyncClient(base_url=f"http://127.0.0.1:{port}", trust_env=False)


def mounted(health):
    app = FastAPI()
    app.mount("/health", health.app)
    return httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://app/health")


async def probe(client):
    return (await client.get("/live")).status_code, (await client.get("/ready")).status_code


async def test_mounted_it_follows_the_router_from_before_start_to_after_close(service):
    began, finish = anyio.Event(), anyio.Event()

    async def slow(message):
        began.set()
        await finish.wait()

    service.router.add_plugin(health := Health())
    handler = service.add(slow)
    async with mounted(health) as client:
        assert await probe(client) == (200, 503)
        async with service.router, anyio.create_task_group() as tasks:
            assert await probe(client) == (200, 200)
            await service.send("x")
            await began.wait()
            tasks.start_soon(service.router.close)
            await until(lambda: handler.state == "stopping")
            assert await probe(client) == (200, 503)
            finish.set()
        assert await probe(client) == (503, 503)


async def test_a_stalled_handler_is_live_but_not_ready(service):
    service.router.add_plugin(Health(port := free_port()))
    handler = service.add(Flaky(), prefetch=1)
    async with service.router, on_port(port) as client:
        await service.send("x")
        await until(lambda: handler.state == "stalled")
        assert await probe(client) == (200, 503)
        report = (await client.get("/ready?verbose")).json()
    assert report == {"live": True, "ready": False, "handlers": {"work": "stalled"}}


async def test_a_handler_stays_stalled_while_it_tries_other_messages_in_vain(service):
    handler = service.add(Flaky(), prefetch=1)
    async with service.router:
        await service.send(*"xyz")
        await until(lambda: handler.state == "stalled")
        await until(lambda: handler.state != "stalled" or handler.stats().received == 3)
        assert handler.state == "stalled"


async def test_it_is_not_ready_while_the_broker_is_down(own_redis, logs):
    router = Router("app", from_url(own_redis.url))
    router.add_plugin(Health(port := free_port()))
    handler = router.add_handler("work", Flaky(0), topic="in")
    async with router, on_port(port) as client:
        own_redis.kill()
        await until(lambda: handler.state == "reconnecting")
        assert await probe(client) == (200, 503)
        await anyio.to_thread.run_sync(own_redis.start)
        await until(lambda: handler.state == "running")
        assert await probe(client) == (200, 200)


async def test_odd_requests_disturb_nothing_and_the_port_is_freed(service):
    service.router.add_plugin(Health(port := free_port()))
    service.add(Flaky(0))
    async with service.router, on_port(port) as client:
        for junk in (b"", b"\xff\r\n\r\n", b"x" * 20_000):
            with socket.create_connection(("127.0.0.1", port)) as stranger:
                stranger.sendall(junk)
        assert (await client.get("/")).status_code == 404
        assert (await client.post("/live")).status_code == 405
        assert (await client.head("/live")).status_code == 200
        silent = socket.create_connection(("127.0.0.1", port))
        assert await probe(client) == (200, 200)
    silent.close()
    socket.create_server(("127.0.0.1", port)).close()


async def test_a_port_in_use_fails_the_start(service):
    with socket.create_server(("127.0.0.1", port := free_port())):
        service.router.add_plugin(Health(port))
        with pytest.raises(HeadraceError, match=f"Health cannot listen on 127.0.0.1:{port}"):
            await service.router.run()
