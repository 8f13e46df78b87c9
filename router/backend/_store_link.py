"""Turning the `store=` and `redis=` arguments into a store, and closing it again."""

from collections.abc import Callable
from importlib import import_module
from typing import Any, Self

from headrace._errors import ArgumentError, ArgumentTypeError
from headrace.backend._store import Store

_CHOICES = "a Redis, SQLite or Postgres bus or its URL"


class StoreLink:
    """The store that something was given. It is false if there is none.

    `async with` counts users, and the last to leave calls `aclose`.
    """

    def __init__(self, owner: str, store: Any, reopen: Callable[[], Any] | None = None) -> None:
        self._owner = owner
        self._store = store
        self._reopen = reopen
        self._users = 0

    def __bool__(self) -> bool:
        return self._store is not None

    def get(self, needed_by: str | None = None) -> Store:
        """The store. If there is none, the error says that `needed_by` needs one."""
        if self._store is None:
            raise ArgumentError(
                f"{needed_by or self._owner} needs a store, and this bus has none: give "
                f"{self._owner} store= with {_CHOICES}"
            )
        store: Store = self._store
        return store

    async def aclose(self) -> None:
        """Close a store that was opened from a URL or a client. The next use opens it again."""
        if self._reopen is not None:
            used, self._store = self._store, self._reopen()
            await used.aclose()

    async def __aenter__(self) -> Self:
        self._users += 1
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        self._users -= 1
        if not self._users:
            await self.aclose()


def link_store(
    owner: str, store: object = None, *, redis: object = None, default: object = None
) -> StoreLink:
    """Check the arguments that `owner` was given. Nothing connects until it is used.

    Args:
        store: A bus, which stays its maker's to close, or a URL.
        redis: In place of `store`, a Redis URL or client.
        default: Used if neither is given and it is a `Store`.
    """
    if store is None and redis is None:
        return StoreLink(owner, default if isinstance(default, Store) else None)
    if store is not None and redis is not None:
        raise ArgumentError(f"{owner} takes store= or redis=, not both")

    def open_store() -> object:  # The backends are a layer above this one.
        if redis is not None:
            return import_module("headrace.pubsub.redis").RedisPubSub(redis)
        return import_module("headrace.pubsub").from_url(store)

    is_ours = redis is not None or isinstance(store, str)
    bus = open_store() if is_ours else store
    if isinstance(bus, type) or not isinstance(bus, Store):
        raise ArgumentTypeError(
            f"{owner}'s store= must be {_CHOICES}: a {type(bus).__name__} cannot keep records"
        )
    # A new memory bus would have forgotten everything, and the old one holds no connection.
    is_memory = isinstance(store, str) and store.startswith("memory://")
    return StoreLink(owner, bus, open_store if is_ours and not is_memory else None)
