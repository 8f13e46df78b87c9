import shutil
from pathlib import Path

import pytest

from headrace.pubsub import from_url
from tests.cli.command import HEADRACE, Command


@pytest.fixture
def headrace(tmp_path):
    """Starts the command in an empty directory. Whatever is left running is killed."""
    started = []

    def start(*arguments, **options):
        started.append(Command(HEADRACE, *arguments, **{"cwd": tmp_path} | options))
        return started[-1]

    yield start
    for command in started:
        command.process.kill()
        command.process.wait()


@pytest.fixture(params=["redis", "kafka", "sqlite", "postgres"])
def url(request):
    """Each broker in turn. Kafka's topics have three partitions."""
    url = request.getfixturevalue(f"{request.param}_url")
    if request.param != "kafka":
        return url
    return f"{url.partition('?')[0]}?create_topics=true&partitions=3"


@pytest.fixture
async def bus(url):
    async with from_url(url) as bus:
        yield bus


@pytest.fixture
async def redis_bus(redis_url):
    async with from_url(redis_url) as bus:
        yield bus


@pytest.fixture
def run(headrace, tmp_path, topic):
    """Starts `headrace run` beside a copy of app.py."""
    shutil.copy(Path(__file__).with_name("app.py"), tmp_path)

    def start(*arguments, url="memory://", env=None, **options):
        return headrace(
            "run", *arguments, env={"URL": url, "TOPIC": topic} | (env or {}), **options
        )

    return start
