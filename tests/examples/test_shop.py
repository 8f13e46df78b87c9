import os
import subprocess
import sys
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import httpx
import pytest

from tests.support.broker_fixtures import amqp_server, amqp_url, nats_server, nats_url  # noqa: F401
from tests.support.databases import connect
from tests.support.ports import free_port
from tests.support.waiting import wait_until

ROOT = Path(__file__).parents[2]

pytestmark = pytest.mark.slow


@contextmanager
def shop(folder, **settings):
    """A client of the shop, which is started as its first lines say."""
    port = free_port()
    command = [sys.executable, "-m", "uvicorn", "--app-dir", ROOT / "examples", "--factory"]
    command += ["shop.app:create_app", "--port", str(port)]
    inherited = {k: v for k, v in os.environ.items() if k not in ("HEADRACE_URL", "SHOP_DATABASE")}

    def is_up():
        assert server.poll() is None, (folder / "log").read_text()
        with suppress(httpx.TransportError):
            return client.get("/orders/0").status_code == 404

    with (
        (folder / "log").open("a") as log,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=30, trust_env=False) as client,
        subprocess.Popen(
            command, cwd=folder, env=inherited | settings, stdout=log, stderr=log
        ) as server,
    ):
        try:
            wait_until(is_up)
            yield client
        finally:
            server.terminate()


def place(client, order_id, count):
    order = {"id": order_id, "item": "tea", "count": count, "email": "ada@example.com"}
    return client.post("/orders", json=order).status_code


@pytest.mark.parametrize("backend", ["sqlite", "postgres", "redis", "amqp", "nats"])
def test_one_order_is_paid_and_another_is_cancelled(backend, request, tmp_path):
    url, settings = f"sqlite:///{tmp_path}/shop.db", {}
    if backend == "postgres":
        url = request.getfixturevalue("postgres_url")
        settings["SHOP_DATABASE"] = url.replace("postgresql:", "postgresql+asyncpg:")
    elif backend == "redis":
        settings["HEADRACE_URL"] = request.getfixturevalue("own_redis").url
    elif backend != "sqlite":
        settings["HEADRACE_URL"] = request.getfixturevalue(f"{backend}_url")

    def log():
        return (tmp_path / "log").read_text()

    with shop(tmp_path, **settings) as client:
        assert [place(client, 1, 2), place(client, 1, 2), place(client, 2, 11)] == [201, 409, 409]
        assert client.post("/orders/2/payment", json={"card": "good"}).status_code == 404
        assert client.post("/orders/1/payment", json={"card": "good"}).status_code == 202
        wait_until(lambda: "Order 1 is paid." in log())

    with shop(tmp_path, **settings, SHOP_PAY_WITHIN="0.5") as client, closing(connect(url)) as db:
        assert place(client, 2, 3) == 201
        wait_until(lambda: "Order 2 is cancelled." in log())
        assert [client.get(f"/orders/{n}").json()["state"] for n in (1, 2)] == ["paid", "cancelled"]
        wait_until(lambda: db.execute("SELECT count FROM shelves").fetchall() == [(8,)])

    assert log().count("To ada@example.com") == 2
    assert log().count("Application shutdown complete") == 2
    assert "Traceback" not in log()


@pytest.mark.parametrize(
    "options", ["-o anyio_mode=auto", "-p no:anyio -p asyncio -o asyncio_mode=auto"]
)
def test_its_unit_tests_pass_under_either_plugin(options):
    command = [sys.executable, "-m", "pytest", "examples/shop", *options.split()]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stdout + result.stderr
    assert " 5 passed in " in result.stdout
