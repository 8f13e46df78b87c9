"""What `headrace run` does with its processes: the log, a hang-up and the garbage collector."""

import gc
import os
import signal

import pytest

from headrace import Router
from tests.support.waiting import until

pytestmark = pytest.mark.anyio

APP = """
import gc, logging, os, pathlib, anyio, structlog
from headrace import Message, Router, in_processes
from headrace.pubsub import from_url

exec(os.environ.get("SETUP", ""))

async def work(message):
    logging.getLogger("shop").debug("a debug line")
    logging.getLogger("shop").info("an info line")
    logging.getLogger("httpx").info("a URL with a token")
    structlog.get_logger().info("began", threshold=gc.get_threshold()[0], pid=os.getpid())
    if "FAIL" in os.environ and message.attempt == 1:
        raise OSError("cannot reach redis://:hunter" + "2@127.0.0.1")
    while "WAIT" in os.environ and not pathlib.Path("go").exists():
        await anyio.sleep(0.05)
    while "FREEZE" in os.environ and not gc.get_freeze_count():
        await anyio.sleep(0.05)
    structlog.get_logger().info("finished")

async def here(function=work):
    router = Router("app", bus := from_url("memory://"))
    router.add_handler("work", function, topic="in")
    await bus.publish("in", Message())
    return router

async def in_a_pool():
    return await here(in_processes(work, workers=1))
"""

WAYS = {
    "alone": ["shop:here"],
    "workers": ["shop:here", "--workers", 1],
    "pool": ["shop:in_a_pool"],
}


@pytest.fixture(params=WAYS)
def way(request):
    return WAYS[request.param]


@pytest.fixture
def start(headrace, tmp_path):
    (tmp_path / "shop.py").write_text(APP)
    # The tests may run under nohup, and a child would inherit that.
    inherited = signal.signal(signal.SIGHUP, signal.SIG_DFL)
    yield lambda *arguments, **env: headrace("run", *arguments, env=env)
    signal.signal(signal.SIGHUP, inherited)
    (tmp_path / "go").touch()


async def finished(command):
    await command.said('"finished"')
    command.process.terminate()
    return await command.ended()


async def test_the_level_covers_logging_in_every_process(start, way):
    command = await finished(start(*way, "--log-level", "debug"))
    lines = command.logged("a debug line") + command.logged("an info line")
    assert [(each["level"], each["handler"]) for each in lines] == [
        ("debug", "work"),
        ("info", "work"),
    ]
    assert "token" not in command.err
    assert command.logged("began")[0]["threshold"] == 10_000


async def test_the_programs_log_file_gets_handler_errors_from_every_process(start, way, tmp_path):
    command = await finished(start(*way, FAIL="", SETUP="logging.basicConfig(filename='log')"))
    text = (tmp_path / "log").read_text()
    assert text.count("headrace:message failed") == len(command.logged("message failed")) == 1
    assert 'shop.py", line' in text
    assert "INFO:shop:an info line" in text
    assert not any(hidden in text for hidden in ("debug line", "hunter2", "token"))


async def test_a_console_handler_doubles_no_line(start):
    command = await finished(start("shop:here", SETUP="logging.basicConfig()"))
    assert command.err.count("router running") == len(command.logged("router running")) == 1


async def test_hang_ups_drain_and_never_force(start, way, tmp_path):
    command = start(*way, WAIT="")
    [began] = await until(lambda: command.logged("began"), 60)
    for _ in range(2):
        for pid in {command.process.pid, began["pid"]}:
            os.kill(pid, signal.SIGHUP)
        await command.said("draining")
    (tmp_path / "go").touch()
    assert (await command.ended()).logged("finished")
    assert not command.logged("forcing") + command.logged("failed")


@pytest.mark.parametrize("way", ["alone", "workers"], indirect=True)
async def test_start_ups_objects_are_frozen_and_the_programs_threshold_stays(start, way):
    command = await finished(start(*way, FREEZE="", SETUP="gc.set_threshold(1234)"))
    assert command.logged("began")[0]["threshold"] == 1234


async def test_the_library_leaves_the_collector_alone(logs):
    before = gc.get_threshold(), gc.get_freeze_count()
    async with Router("app"):
        assert (gc.get_threshold(), gc.get_freeze_count()) == before
