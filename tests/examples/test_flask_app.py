import sys
from pathlib import Path

import anyio
import httpx
import pytest

from headrace.pubsub import from_url
from tests.cli.command import HEADRACE, Command
from tests.support.ports import free_port
from tests.support.waiting import until

pytestmark = pytest.mark.anyio

EXAMPLES = Path(__file__).parents[2] / "examples"

# gunicorn calls `when_ready` in the master, before it forks.
CONFIG = """
import os

control_socket_disable = True

def when_ready(server):
    app = server.app.wsgi()

    @app.after_request
    def name_the_worker(response):
        response.headers["Worker"] = os.getpid()
        return response

    reply = app.test_client().post("/signups", json={"email": "master"})
    print(reply.json["id"], flush=True)

def post_worker_init(worker):
    print("worker ready", flush=True)
"""


@pytest.fixture
def start(own_redis, tmp_path):
    """Starts a program that can import the example. Whatever is left running is killed."""
    env = {"HEADRACE_URL": own_redis.url, "PYTHONPATH": str(EXAMPLES)}
    started = []

    def start(*command):
        started.append(Command(*command, cwd=tmp_path, env=env))
        return started[-1]

    yield start
    for command in started:
        command.process.kill()  # gunicorn's workers follow their master.
        command.process.wait()


@pytest.fixture
def port():
    return free_port()


@pytest.fixture
async def gunicorn(start, port, tmp_path):
    (tmp_path / "gunicorn.conf.py").write_text(CONFIG)
    options = ["--preload", "--workers", 2, "--threads", 4, "--bind", f"127.0.0.1:{port}"]
    server = start(sys.executable, "-m", "gunicorn", "flask_app:app", *options)
    await server.said("worker ready", times=2)
    return server


@pytest.fixture
async def client(gunicorn, port):
    """Each request has its own connection, so that either worker may get it."""
    async with httpx.AsyncClient(
        base_url=f"http://127.0.0.1:{port}",
        headers={"Connection": "close"},
        timeout=30,
        trust_env=False,
    ) as client:
        yield client


async def test_forked_workers_store_each_signup_once_and_stop_promptly(gunicorn, client, own_redis):
    confirmed, workers = [gunicorn.out.splitlines()[0]], set()

    async def sign_up():
        reply = await client.post("/signups", json={"email": "ada@example.com"})
        assert reply.status_code == 202, gunicorn.err
        confirmed.append(reply.json()["id"])
        workers.add(reply.headers["Worker"])

    async def both_workers_have_served_a_crowd():
        async with anyio.create_task_group() as crowd:
            for _ in range(32):
                crowd.start_soon(sign_up)
        return len(confirmed) > 300 and len(workers) >= 2

    await until(both_workers_have_served_a_crowd, 60)
    gunicorn.process.terminate()
    # A worker that could not end would be killed after gunicorn's grace of 30 s.
    await until(lambda: gunicorn.status is not None, 10)
    await gunicorn.ended()

    async with from_url(own_redis.url) as bus:
        stored = [message.uuid async for batch in bus.history("signups") for message in batch]
    assert sorted(stored) == sorted(set(confirmed)) == sorted(confirmed)
    assert len(workers) == 2
    assert "Traceback" not in gunicorn.err


async def test_the_router_in_the_same_file_follows_up(start, client):
    router = start(HEADRACE, "run", "flask_app:router")
    assert (await client.post("/signups", json={"name": "Ada"})).status_code == 400
    assert (await client.post("/signups", json={"email": "ada@example.com"})).status_code == 202
    await router.said("Welcome, ada@example.com!")
    router.process.terminate()
    await router.ended()
