from contextlib import closing

import pytest

from headrace import Router
from headrace.pubsub import from_url
from tests.support.databases import connect


@pytest.fixture(params=["sqlite", "postgres"])
def url(request):
    return request.getfixturevalue(f"{request.param}_url")


@pytest.fixture
async def bus(url):
    async with from_url(url) as bus:
        yield bus


@pytest.fixture
def query(url):
    """Runs a statement on a connection of its own. `{}` is what goes before our tables' names."""

    def run(statement):
        with closing(connect(url)) as connection:
            prefix = "headrace_" if url.startswith("sqlite") else "headrace."
            cursor = connection.execute(statement.replace("{}", prefix))
            return cursor.fetchall() if cursor.description else None

    return run


@pytest.fixture
def service():
    def make(bus, func, **options):
        router = Router("test", bus, close_pubsubs=False)
        router.work = router.add_handler("h", func, **{"topic": "t", "group": "g"} | options)
        return router

    return make
