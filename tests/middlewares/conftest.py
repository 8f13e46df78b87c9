import pytest

from tests.middlewares.service import Service


@pytest.fixture
def service(logs):
    return Service()


@pytest.fixture(params=["local", "redis", "sqlite", "postgres"])
def state(request):
    """The arguments that keep a middleware's state here, or in a store."""
    if (name := request.param) == "local":
        return {}
    return {"redis" if name == "redis" else "store": request.getfixturevalue(f"{name}_url")}
