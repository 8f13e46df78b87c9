"""All that a handler holds counts toward its 64 MiB."""

import subprocess
import sys

import pytest

from headrace import Message, blocking
from headrace.pubsub import from_url
from tests.support import RedisServer, or_skip

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="memory is read from /proc")

MEGABYTE = "x" * 1_000_000


@pytest.fixture
def url():
    with or_skip(), RedisServer() as server:
        yield server.url


def peak_mib(*arguments):
    command = [sys.executable, "-m", "tests.support.hungry", *arguments]
    output = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    print(peak := int(output.split()[-1]), "MiB")
    return peak


def test_tiny_inputs_with_big_outputs(url):
    with blocking(from_url(url)) as bus:
        bus.publish("in", *(Message("x") for _ in range(1500)))
    assert peak_mib("big_outputs", url, "in") < 256


@pytest.mark.parametrize(
    "big",
    [
        lambda n: Message(MEGABYTE),
        lambda n: Message(key=f"{n}{MEGABYTE}"),
        lambda n: Message(metadata={"note": MEGABYTE}),
    ],
    ids=["payloads", "keys", "metadata"],
)
def test_big_messages_just_after_small_ones(url, big):
    with blocking(from_url(url)) as bus:
        bus.publish("in", *(Message("x") for _ in range(5000)))
        for number in range(600):
            bus.publish("in", big(number))
    assert peak_mib("big_inputs", url, "in") < 256


def test_messages_that_are_withdrawn_while_they_back_off_are_let_go():
    assert peak_mib("withdrawals") < 256
