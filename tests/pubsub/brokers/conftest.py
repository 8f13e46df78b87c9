import pytest

from headrace.pubsub import from_url
from tests.support import Proxy
from tests.support.broker_fixtures import amqp_server, amqp_url, nats_server, nats_url  # noqa: F401


@pytest.fixture(params=["amqp", "nats"])
def server(request):
    return request.getfixturevalue(f"{request.param}_server")


@pytest.fixture
async def bus(server):
    async with from_url(server.url) as bus:
        yield bus


@pytest.fixture
async def brief_bus(server):
    """Only for tests that wait for a lease, since a busy machine can make so short a one lapse."""
    async with from_url(server.url, lease=2) as bus:
        yield bus


@pytest.fixture
def proxy(server):
    with Proxy(server.port) as proxy:
        yield proxy


@pytest.fixture
async def distant_bus(server, proxy):
    """Reaches the same broker through `proxy`."""
    url = server.url.replace(f":{server.port}", f":{proxy.port}")
    async with from_url(url, lease=2, timeout=2) as bus:
        yield bus
