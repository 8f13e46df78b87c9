from functools import partial

import pytest

from headrace import Router
from headrace.pubsub.telegram import TelegramPublisher, TelegramSubscriber
from headrace.pubsub.telegram.testing import FakeTelegram


@pytest.fixture
def telegram():
    with FakeTelegram() as fake:
        yield fake


@pytest.fixture
def subscriber(telegram):
    """Makes subscribers to the fake."""
    return partial(TelegramSubscriber, telegram.token, spool="memory://", api_url=telegram.url)


@pytest.fixture
def publisher(telegram):
    """Makes publishers to the fake, which do not pace themselves unless told to."""
    unpaced = {"chat_limit": None, "group_limit": None, "overall_limit": None}
    return partial(TelegramPublisher, telegram.token, api_url=telegram.url, **unpaced)


@pytest.fixture
def bot(subscriber):
    """Makes a router that polls the fake, with the given options for its subscriber."""
    return lambda **options: Router("bot", subscriber(**options))


@pytest.fixture(params=["memory", "sqlite", "redis", "postgres"])
def spool_url(request):
    """An empty spool."""
    if request.param == "redis":
        return request.getfixturevalue("own_redis").url
    if request.param == "memory":
        return "memory://"
    return request.getfixturevalue(f"{request.param}_url")
