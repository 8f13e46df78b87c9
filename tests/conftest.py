import secrets
import signal

import pytest
import structlog
from hypothesis import settings

from tests.support.availability import or_skip
from tests.support.kafka_broker import shared_kafka
from tests.support.redis_server import RedisServer, shared_redis

pytest.register_assert_rewrite("headrace.pubsub.conformance")

# A shell starts a background job with SIGINT ignored, which child processes would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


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
    """A Redis that the test may break. What it has stored survives a kill."""
    with or_skip(), RedisServer("--appendonly", "yes", "--appendfsync", "always") as server:
        yield server
