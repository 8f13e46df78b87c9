import secrets
import signal
from pathlib import Path

import pytest
import structlog
from hypothesis import settings

from tests.support.availability import or_skip
from tests.support.kafka_broker import shared_kafka
from tests.support.postgres_server import PostgresServer, new_database, shared_postgres
from tests.support.redis_server import RedisServer, shared_redis
from tests.support.server import Server

pytest.register_assert_rewrite("headrace.pubsub.conformance")

# A shell starts a background job with SIGINT ignored, which child processes would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

_BROKER_FIXTURES = {"redis_url", "kafka_url", "own_redis", "own_kafka", "postgres", "own_postgres"}
# A parameter with one of these values has its fixture looked up only when the test runs.
_BROKER_PARAMETERS = ("redis", "kafka", "postgres", "amqp", "nats")
# How the ids of tests begin, below this folder.
_MARKED = {
    "broker": (
        "chaos/test_short_runs.py",
        "pubsub/brokers/",
        "pubsub/kafka/",
        "pubsub/redis/",
        "pubsub/test_conformance.py::TestRedis",
        "support/test_kafka_broker.py",
        "support/test_redis_server.py",
    ),
    "slow": (
        "admin/",
        "cli/",
        "django_app/",
        "integrations/",
        "examples/test_chat_server.py",
        "examples/test_telegram_",
        "plugins/test_loop_monitor.py",
        "pubsub/sql/",
        "pubsub/telegram/test_aiogram",
        "pubsub/telegram/test_broadcasts.py",
        "pubsub/telegram/test_crashes.py",
        "pubsub/telegram/test_faults.py",
        "pubsub/telegram/test_handlers.py",
        "pubsub/telegram/test_live.py",
        "pubsub/telegram/test_polling.py",
        "pubsub/telegram/test_ptb.py",
        "pubsub/telegram/test_publisher.py",
        "pubsub/test_keys.py",
        "router/test_lifecycle_model.py",
        "router/test_processes.py",
        "test_memory_bounds.py",
        "test_third_party.py",
        "time/test_delays.py",
    ),
}


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="leave out `broker` and `slow` tests")


def pytest_ignore_collect(collection_path, config):
    """Spares each worker the import of files that `--quick` would leave out whole."""
    name = collection_path.as_posix().removeprefix(f"{Path(__file__).parent.as_posix()}/")
    if config.getoption("quick") and any(map(name.startswith, _MARKED.values())):
        return True
    return None


@pytest.hookimpl(tryfirst=True)  # so that `-m` sees the marks
def pytest_collection_modifyitems(config, items):
    for item in items:
        for mark in _marks_of(item):
            item.add_marker(mark)
    if config.getoption("quick"):
        left_out = {item for item in items if any(map(item.get_closest_marker, _MARKED))}
        config.hook.pytest_deselected(items=list(left_out))
        items[:] = [item for item in items if item not in left_out]


def _marks_of(item):
    name = item.nodeid.removeprefix(f"{Path(__file__).parent.name}/")
    marks = {mark for mark, beginnings in _MARKED.items() if name.startswith(beginnings)}
    parameters = item.callspec.params.values() if hasattr(item, "callspec") else ()
    if _BROKER_FIXTURES.intersection(item.fixturenames) or any(
        isinstance(value, str) and value in _BROKER_PARAMETERS for value in parameters
    ):
        marks.add("broker")
    if any(isinstance(value, str) and value == "sqlite" for value in parameters):
        marks.add("slow")
    return marks


@pytest.fixture(scope="session", autouse=True)
def no_broker_when_quick(pytestconfig):
    """A test that starts a broker in a way that the marks miss is skipped, and says so."""
    with pytest.MonkeyPatch.context() as patch:
        if pytestconfig.getoption("quick"):
            patch.setattr(Server, "start", lambda _: pytest.skip("it needs the mark `broker`"))
        yield


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def logs():
    """Every structlog line as a dict, with its context variables."""
    capture = structlog.testing.LogCapture()
    structlog.configure(processors=[structlog.contextvars.merge_contextvars, capture])
    yield capture.entries
    structlog.reset_defaults()


@pytest.fixture
def topic():
    """A name that no other test uses, since tests share a broker."""
    return f"topic-{secrets.token_hex(6)}"


@pytest.fixture(scope="session")
def redis_url():
    with or_skip(), shared_redis() as url:
        yield url


@pytest.fixture(scope="session")
def kafka_url():
    with or_skip(), shared_kafka() as url:
        yield url


@pytest.fixture
def own_redis():
    """A Redis that the test may break. What it has stored survives a kill.

    That takes no fsync, for which a busy disk could stop the server for seconds.
    """
    with or_skip(), RedisServer("--appendonly", "yes", "--appendfsync", "no") as server:
        yield server


@pytest.fixture(scope="session")
def postgres():
    with or_skip(), shared_postgres() as url:
        yield url


@pytest.fixture
def postgres_url(postgres):
    """An empty database."""
    with new_database(postgres) as url:
        yield url


@pytest.fixture
def sqlite_url(tmp_path):
    return f"sqlite:///{tmp_path}/bus.db"


@pytest.fixture
def own_postgres():
    """A Postgres that the test may break."""
    with or_skip(), PostgresServer() as server:
        yield server
