import json
import subprocess

import pytest

from headrace.pubsub import from_url
from tests.go.program import built
from tests.support import or_skip
from tests.support.kafka_clients import OtherClients
from tests.support.waiting import until

# They need Go, so they run only when their files are named, as `make test-go` does.
collect_ignore_glob = ["test_*.py"]


class Service:
    """The Go program in one of its roles."""

    def __init__(self, command, inputs, output):
        self._output = output
        with output.open("w") as file:
            self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=file, text=True)
        with self.process.stdin as stdin:
            stdin.write("\n".join(map(json.dumps, inputs)))

    def lines(self):
        """What it has printed so far."""
        assert not self.process.poll(), "the Go program failed"
        return [json.loads(line) for line in self._output.read_bytes().split(b"\n")[:-1]]

    async def printed(self, count):
        await until(lambda: len(self.lines()) >= count, 60)
        return self.lines()

    async def finished(self):
        await until(lambda: self.process.poll() is not None, 60)
        return self.lines()


@pytest.fixture(params=["redis", "kafka"])
async def url(request, topic):
    """Each broker in turn. Watermill creates no Kafka topic, so those of a test are made here."""
    url = request.getfixturevalue(f"{request.param}_url")
    if request.param == "kafka":
        async with OtherClients(url) as clients:
            for suffix in ("", ".out", ".replies", ".poison", ".poison.resolved"):
                await clients.create(topic + suffix)
    return url


@pytest.fixture
async def bus(url):
    async with from_url(url) as bus:
        yield bus


@pytest.fixture
def go(url, tmp_path):
    """Starts the program. Whatever is left running is killed."""
    with or_skip():
        program = built()
    started = []

    def start(role, topic, *flags, inputs=()):
        command = [program, role, url, topic, *flags]
        started.append(Service(command, inputs, tmp_path / f"{len(started)}.jsonl"))
        return started[-1]

    yield start
    for service in started:
        service.process.kill()
        service.process.wait()
