import json
import re
import signal
import subprocess
import sys
import threading
import time

import anyio
import pytest

from headrace import Message
from headrace.plugins import LoopMonitor
from tests.support.waiting import lines, until

pytestmark = pytest.mark.anyio


@pytest.fixture(
    params=["asyncio", ("asyncio", {"use_uvloop": True}), "trio"], ids=["asyncio", "uvloop", "trio"]
)
def anyio_backend(request):
    return request.param


def blamed(logs):
    return [line for line in lines(logs, "is blocked") if "handler" in line]


async def test_it_names_the_handler_and_the_line_while_the_loop_is_still_blocked(service, logs):
    def query():
        while not blamed(logs):
            threading.Event().wait(0.2)

    async def blocking(message):
        await anyio.sleep(0.001)
        query()

    service.router.add_plugin(LoopMonitor(0.1))
    service.add(blocking)
    async with service.router:
        await service.settle(Message(uuid="u"))
        await until(lambda: lines(logs, "runs again"))

    [line] = blamed(logs)
    assert (line["handler"], line["uuid"]) == ("work", "u")
    assert line["at"] == f"{__file__}:{query.__code__.co_firstlineno + 2}"
    assert line["code"] == "threading.Event().wait(0.2)"
    assert "in blocking" in line["stack"]
    assert not [thread for thread in threading.enumerate() if "watchdog" in thread.name]


async def test_c_code_that_keeps_the_gil_is_a_block_and_not_a_freeze(service, logs):
    async def backtrack(message):
        while not blamed(logs):
            re.match("(a+)+b", "a" * 22)

    service.router.add_plugin(LoopMonitor(0.05))
    service.add(backtrack)
    await service.run("x")
    [line] = blamed(logs)
    assert "re.match" in line["code"]


async def test_calls_that_await_or_run_in_threads_are_not_blamed(service, logs):
    async def waits(message):
        await anyio.sleep(0.4)

    service.router.add_plugin(LoopMonitor(0.2))
    service.add(waits)
    service.add(lambda message: time.sleep(0.4), name="threaded")
    await service.run("x")
    assert not blamed(logs)


@pytest.mark.parametrize(
    ("backend", "options"), [("asyncio", {}), ("asyncio", {"use_uvloop": True}), ("trio", {})]
)
def test_an_idle_loop_that_cannot_get_the_cpu_is_starved(backend, options, service, logs):
    def hog(message):
        while not lines(logs, "is starved") and time.monotonic() < deadline:
            re.match("(a+)+b", "a" * 20)

    deadline = time.monotonic() + 20
    service.router.add_plugin(LoopMonitor(0.02))
    service.add(hog, concurrency=4)
    # Not on the test runner's loop, which idles in the runner's own code.
    anyio.run(service.run, *"abcd", backend=backend, backend_options=options)
    assert "take the CPU" in lines(logs, "is starved")[0]["hint"]


BUSY_SERVICE = """
import anyio, structlog
from headrace import Message, Router
from headrace.plugins import LoopMonitor
from headrace.pubsub import from_url

async def echo(payload: bytes):
    return payload

async def main():
    structlog.configure(processors=[structlog.processors.JSONRenderer()])
    router = Router("app", bus := from_url("memory://"))
    router.add_plugin(LoopMonitor(0.5))
    router.add_handler("echo", echo, topic="loop", publish_to="loop")
    async with router:
        await bus.publish("loop", Message())
        await anyio.to_thread.run_sync(input)

anyio.run(main)
"""


def test_a_frozen_process_is_told_from_a_blocked_loop():
    command = [sys.executable, "-u", "-c", BUSY_SERVICE]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        log = map(json.loads, process.stdout)
        next(line for line in log if line["event"] == "router running")
        process.send_signal(signal.SIGSTOP)
        time.sleep(1.5)
        process.send_signal(signal.SIGCONT)
        frozen = next(log)
        process.stdin.write(b"\n")
        process.stdin.close()
        later = list(log)
    assert frozen["event"] == "the whole process was frozen"
    assert frozen["seconds"] >= 1
    assert not lines(later, "blocked")
