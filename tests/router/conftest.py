import anyio
import pytest

from headrace import Router
from headrace.pubsub.memory import MemoryPubSub
from tests.support.loops import anyio_backend  # noqa: F401


@pytest.fixture
def bus():
    return MemoryPubSub()


@pytest.fixture
def router(bus):
    """A router that leaves the bus open, so that a test can look at it or start another."""
    return Router("test", bus, close_pubsubs=False)


@pytest.fixture
def url(request, broker):
    """For a test with the parameter `broker`. Kafka creates the topics that it is asked for."""
    url = "memory://" if broker == "memory" else request.getfixturevalue(f"{broker}_url")
    return f"{url.partition('?')[0]}?create_topics=true" if broker == "kafka" else url


@pytest.fixture
def no_task_survives():
    """A function to call before a router starts; it returns the check to make afterwards."""

    def begin():
        before = {task.id for task in anyio.get_running_tasks()}

        def check():
            assert [task for task in anyio.get_running_tasks() if task.id not in before] == []

        return check

    return begin
