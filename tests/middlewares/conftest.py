import pytest

from tests.middlewares.service import Service


@pytest.fixture
def service(logs):
    return Service()


@pytest.fixture(params=["local", "redis"])
def state(request):
    """The arguments that keep a middleware's state here, or in Redis."""
    return {} if request.param == "local" else {"redis": request.getfixturevalue("redis_url")}
