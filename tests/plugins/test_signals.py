import signal
import subprocess
import sys

import pytest

from headrace import Router
from headrace.plugins import SignalsHandler

SERVICE = """
import signal, sys, time, anyio
from headrace import Message, Router
from headrace.plugins import SignalsHandler
from headrace.pubsub.memory import MemoryPubSub

def wait_for_a_line(message):
    print("in mid-call", flush=True)
    sys.stdin.buffer.raw.read(1)

async def main():
    router = Router("r", bus := MemoryPubSub())
    router.add_plugin(SignalsHandler())
    handler = router.add_handler("h", wait_for_a_line, topic="in")
    await bus.publish("in", Message(uuid="first"), Message())
    await router.run()
    print(handler.stats())

signal.signal(signal.SIGHUP, signal.SIG_DFL)  # in case the tests run under nohup
anyio.run(main, backend=sys.argv[1])
"""


@pytest.fixture(params=["asyncio", "trio"])
def service(request):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    command = [sys.executable, "-u", "-c", SERVICE, request.param]
    with subprocess.Popen(command, text=True, **pipes) as process:
        wait_for(process, "in mid-call")
        yield process
        process.kill()


def wait_for(process, text):
    assert any(text in line for line in process.stdout)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_the_first_signal_drains(service, number):
    service.send_signal(number)
    wait_for(service, "draining")
    output, _ = service.communicate("\n")
    assert service.returncode == 0
    assert "acked=1" in output


def test_the_second_forces_and_the_process_exits_though_a_thread_is_stuck(service):
    service.send_signal(signal.SIGTERM)
    wait_for(service, "draining")
    service.send_signal(signal.SIGINT)
    wait_for(service, "was still running first")
    assert service.wait(20) == 1


@pytest.mark.anyio
async def test_the_previous_handlers_are_put_back():
    original = signal.signal(signal.SIGTERM, print)
    try:
        router = Router("r")
        router.add_plugin(SignalsHandler())
        async with router:
            assert signal.getsignal(signal.SIGTERM) is not print
        assert signal.getsignal(signal.SIGTERM) is print
    finally:
        signal.signal(signal.SIGTERM, original)


@pytest.mark.anyio
@pytest.mark.parametrize("handler", [signal.SIG_IGN, print], ids=["nohup", "own"])
async def test_a_hang_up_that_the_program_ignores_or_handles_is_left_alone(handler):
    original = signal.signal(signal.SIGHUP, handler)
    try:
        router = Router("r")
        router.add_plugin(SignalsHandler())
        async with router:
            assert signal.getsignal(signal.SIGHUP) is handler
    finally:
        signal.signal(signal.SIGHUP, original)
