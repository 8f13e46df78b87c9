"""Handlers that are declared apart from any router."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar, Unpack

from headrace._checks import check_callable, check_instances, check_name
from headrace._context import Middleware, Options
from headrace._errors import ArgumentError, ArgumentTypeError

F = TypeVar("F", bound=Callable[..., Any])


class Blueprint:
    """A module's handlers, for `Router.include`. It needs no router and no backend.

    It has no name, so a handler's group stays the same when it moves to another blueprint. It can
    be included in one router after another.

    Args:
        middlewares: For each of its handlers, inside the router's and outside the handler's own.
    """

    def __init__(self, middlewares: Iterable[Middleware] = ()) -> None:
        self._middlewares = _listed(middlewares)
        self._handlers: dict[str, tuple[Callable[..., Any], str, Options]] = {}

    def add_handler(
        self, name: str, func: Callable[..., Any], *, topic: str, **options: Unpack[Options]
    ) -> None:
        """As `Router.add_handler`, for each router that includes this from now on."""
        if check_name("a handler's name", name) in self._handlers:
            raise ArgumentError(f"this blueprint already has a handler named {name!r}")
        if unknown := options.keys() - Options.__optional_keys__:
            raise ArgumentTypeError(f"add_handler takes no {min(unknown)}=")
        check_callable("a handler's function", func)
        options["middlewares"] = self._middlewares + _listed(options.get("middlewares", ()))
        self._handlers[name] = func, check_name("topic", topic), options

    def handler(self, name: str, *, topic: str, **options: Unpack[Options]) -> Callable[[F], F]:
        """`add_handler` as a decorator, which gives the function back unchanged."""

        def register(func: F) -> F:
            self.add_handler(name, func, topic=topic, **options)
            return func

        return register


def _listed(middlewares: Iterable[Middleware]) -> tuple[Middleware, ...]:
    if not isinstance(middlewares, Iterable) or isinstance(middlewares, str):
        raise ArgumentTypeError("middlewares must be a list: put the middleware in brackets")
    check_instances("middleware", listed := tuple(middlewares))
    return listed
