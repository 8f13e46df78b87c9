import pytest

from tests.middlewares.service import Service


@pytest.fixture
def service(logs):
    return Service()
