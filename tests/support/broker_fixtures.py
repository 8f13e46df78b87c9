"""RabbitMQ and NATS, for the tests that import these fixtures."""

import pytest

from tests.support.availability import or_skip
from tests.support.nats_server import NatsServer
from tests.support.rabbitmq_server import RabbitServer

__all__ = ["amqp_server", "amqp_url", "nats_server", "nats_url"]


@pytest.fixture(scope="session")
def amqp_server():
    """Unless told otherwise, it takes a message from a consumer after 2 s, not 30 minutes."""
    with or_skip(), RabbitServer("consumer_timeout = 2000") as server:
        yield server


@pytest.fixture(scope="session")
def nats_server():
    with or_skip(), NatsServer() as server:
        yield server


@pytest.fixture(scope="session")
def amqp_url(amqp_server):
    return amqp_server.url


@pytest.fixture(scope="session")
def nats_url(nats_server):
    return nats_server.url
