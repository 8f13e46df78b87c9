"""Finding the bus that the settings name, at each use, since they may change after an import."""

from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from typing import Any, TypeVar
from urllib.parse import quote, urlencode

from django.conf import settings
from django.core.exceptions import ImproperlyConfigured
from django.db import DEFAULT_DB_ALIAS, connections

from headrace.integrations.django._testing import bus_of_test, is_testing
from headrace.pubsub import from_url
from headrace.pubsub.sql import PostgresPubSub, SqlitePubSub

T = TypeVar("T")

APP = "headrace.integrations.django"

_ADDRESS = "ENGINE", "NAME", "HOST", "PORT", "USER"


@dataclass(frozen=True, slots=True)
class Options:
    """The `OPTIONS` of an entry in `TASKS`."""

    URL: str | None = None
    DATABASE: str = DEFAULT_DB_ALIAS
    MAX_ATTEMPTS: int = 5
    KEEP_FOR: float | timedelta = timedelta(days=1)

    @classmethod
    def of(cls, entry: dict[str, Any]) -> "Options":
        given = entry.get("OPTIONS", {})
        if unknown := given.keys() - cls.__annotations__:
            raise ImproperlyConfigured(
                f"headrace has no option {min(unknown)!r}: use {', '.join(cls.__annotations__)}"
            )
        return cls(**given)

    @property
    def is_in_database(self) -> bool:
        """Whether the bus can join the transactions of `DATABASE`."""
        return not (self.URL or is_testing())

    def bus(self) -> Any:
        """The backend, which every thread of the process shares."""
        if is_testing():
            return bus_of_test()
        if self.URL:
            return _shared_by_url(self.URL)
        database = connections.settings[self.DATABASE]
        return _shared_by_address(self.DATABASE, *map(database.get, _ADDRESS))


def entries() -> dict[str, dict[str, Any]]:
    """The entries of `TASKS` that use our backend, by alias."""
    tasks = getattr(settings, "TASKS", {})
    return {alias: each for alias, each in tasks.items() if each.get("BACKEND") == f"{APP}.Backend"}


def main_options() -> Options:
    """Those that `bus` goes by: the default entry's, or else the first one's."""
    ours = entries()
    return Options.of(ours.get("default") or next(iter(ours.values()), {}))


def open_bus(connection: Any) -> SqlitePubSub | PostgresPubSub:
    """A new backend on the database of one of Django's connections."""
    if connection.vendor == "sqlite" and not connection.is_in_memory_db():
        return SqlitePubSub(connection.settings_dict["NAME"])
    if connection.vendor != "postgresql":
        raise ImproperlyConfigured(
            f"headrace needs Postgres or a SQLite file, and DATABASES[{connection.alias!r}] is "
            'neither: give the entry in TASKS "OPTIONS": {"URL": "redis://..."}'
        )
    given = connection.get_connection_params()
    options = {n: v for n, v in given.items() if v is not None and not _is_for_psycopg(n)}
    if role := connection.settings_dict["OPTIONS"].get("assume_role"):
        options["options"] = f"{options.get('options', '')} -c role=" + role.replace(" ", r"\ ")
    return PostgresPubSub(f"postgresql://?{urlencode(options, quote_via=quote)}")


def _is_for_psycopg(option: str) -> bool:
    return option in ("context", "cursor_factory", "row_factory", "autocommit")


_shared_by_url = cache(from_url)


@cache
def _shared_by_address(alias: str, *_address: object) -> object:
    return open_bus(connections[alias])


class JoinedSqlite(SqlitePubSub):
    """Reads jobs through a connection that is in `atomic()`, since it keeps all others out."""

    def __init__(self, connection: Any) -> None:
        super().__init__(connection.settings_dict["NAME"])
        self._native = connection.connection

    async def run_transaction(self, step: Callable[[Any], T], *, lock: str | None = None) -> T:
        return self.run_transaction_in(self._native, step)


class _Bus:
    """Stands for the backend that the settings name now."""

    @property
    def __wrapped__(self) -> Any:
        return main_options().bus()

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # so that `isinstance` finds the backend's abilities
        return type(self.__wrapped__)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def __repr__(self) -> str:
        return repr(self.__wrapped__)


bus: Any = _Bus()
