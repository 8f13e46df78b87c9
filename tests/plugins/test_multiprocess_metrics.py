"""Prometheus with PROMETHEUS_MULTIPROC_DIR, which it reads when it is imported."""

import math
import os
import signal
import sys
from collections import Counter

import httpx
import pytest
from prometheus_client.multiprocess import MultiProcessCollector

from tests.cli.command import HEADRACE, Command
from tests.support.ports import free_port
from tests.support.waiting import until

pytestmark = [pytest.mark.anyio, pytest.mark.slow]

APP = """
import os, pathlib, time, warnings, anyio
from prometheus_client import CollectorRegistry, multiprocess
from headrace import Message, Router
from headrace.plugins import Prometheus
from headrace.pubsub import from_url

warnings.simplefilter("error", UserWarning)

async def appears(name):
    while not pathlib.Path(name).exists():
        await anyio.sleep(0.05)

async def wait(_: bytes):
    await appears("go")

async def make():
    router = Router("app", bus := from_url("memory://"))
    router.add_handler("work", wait, topic="in", concurrency=2)
    if port := os.environ.get("PORT"):
        multiprocess.MultiProcessCollector(registry := CollectorRegistry())
        router.add_plugin(Prometheus(int(port), registry))
    else:
        router.add_plugin(Prometheus())
    await bus.publish("in", *(Message() for _ in range(5)))
    return router

async def main():
    async with await make():
        await appears("go")
    print("has closed", flush=True)
    await appears("exit")

if __name__ == "__main__":
    anyio.run(main)
"""


class Metrics:
    def __init__(self, folder):
        self.folder, self.commands = folder, []
        (folder / "app.py").write_text(APP)

    def start(self, *command, **env):
        env["PROMETHEUS_MULTIPROC_DIR"] = str(self.folder)
        self.commands.append(Command(*command, cwd=self.folder, env=env))
        return self.commands[-1]

    def of(self, name):
        families = MultiProcessCollector(None, str(self.folder)).collect()
        return [s.value for family in families for s in family.samples if s.name == name]

    async def reach(self, name, values):
        await until(lambda: self.of(name) == values, 60)


@pytest.fixture
def metrics(tmp_path):
    yield (metrics := Metrics(tmp_path))
    (tmp_path / "go").touch()
    for command in metrics.commands:
        command.process.kill()
        command.process.wait()


async def test_workers_add_up_and_a_killed_one_stops_counting(metrics):
    command = metrics.start(HEADRACE, "run", "app:make", "--workers", 2)
    await metrics.reach("headrace_calls_running", [4])
    await metrics.reach("headrace_queue_length", [5, 5])
    await until(lambda: metrics.of("headrace_longest_call_seconds")[0] > 0)
    os.kill(command.logged("worker started")[1]["pid"], signal.SIGKILL)
    await command.said("router running", times=3)
    await metrics.reach("headrace_calls_running", [4])
    await metrics.reach("headrace_queue_length", [5, 5])

    command.process.terminate()
    (metrics.folder / "go").touch()
    await command.ended()
    assert metrics.of("headrace_calls_running") == metrics.of("headrace_queue_length") == []


async def test_a_closed_router_runs_nothing_and_knows_no_queue(metrics):
    command = metrics.start(sys.executable, "app.py")
    await metrics.reach("headrace_calls_running", [2])
    await metrics.reach("headrace_queue_length", [5])
    (metrics.folder / "go").touch()
    await command.said("has closed")
    assert metrics.of("headrace_calls_running") == [0]
    assert math.isnan(*metrics.of("headrace_queue_length"))

    (metrics.folder / "exit").touch()
    await command.ended()
    assert metrics.of("headrace_queue_length") == []


async def test_a_registry_that_reads_the_files_shows_each_family_once(metrics):
    metrics.start(HEADRACE, "run", "app:make", PORT=str(port := free_port()))
    await metrics.reach("headrace_calls_running", [2])
    async with httpx.AsyncClient(trust_env=False, timeout=30) as client:
        page = (await client.get(f"http://127.0.0.1:{port}/metrics")).text.splitlines()
    assert 'headrace_calls_running{handler_name="work"} 2.0' in page
    assert set(Counter(line for line in page if line.startswith("# TYPE")).values()) == {1}
