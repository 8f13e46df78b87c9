from contextlib import asynccontextmanager

import pytest

from headrace.pubsub import from_url
from headrace.pubsub.conformance import PubSubConformance
from tests.support.availability import or_skip
from tests.support.databases import backed_up
from tests.support.postgres_server import PgBouncer


class SqlConformance(PubSubConformance):
    @pytest.fixture
    async def pubsub(self, url):
        async with from_url(url) as bus:
            yield bus

    @pytest.fixture
    def rewind(self, url):
        @asynccontextmanager
        async def rewind(_topic):
            restore = backed_up(url)

            async def go_back():
                restore()

            yield go_back

        return rewind


class TestSqlite(SqlConformance):
    @pytest.fixture
    def url(self, sqlite_url):
        return sqlite_url


@pytest.mark.broker
class TestPostgres(SqlConformance):
    @pytest.fixture
    def url(self, request):
        if "restart_broker" in request.fixturenames:
            return request.getfixturevalue("own_postgres").url
        return request.getfixturevalue("postgres_url")

    @pytest.fixture
    def restart_broker(self, own_postgres):
        return lambda: (own_postgres.kill(), own_postgres.start())


class TestBehindPgBouncer(SqlConformance):
    @pytest.fixture
    def url(self, postgres_url):
        with or_skip(), PgBouncer(postgres_url) as pooler:
            yield pooler.url
