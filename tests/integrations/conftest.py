import pytest

from tests.integrations.registry import StubRegistry
from tests.middlewares.service import Service


@pytest.fixture
def service(logs):
    return Service()


@pytest.fixture
def registry():
    with StubRegistry() as stub:
        yield stub
        stub.mend()
        stub.shutdown()
