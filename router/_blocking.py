"""Calling async objects from code that has no event loop."""

import inspect
from collections.abc import AsyncGenerator, Callable, Iterator
from functools import wraps
from types import MethodType
from typing import Any, Self, TypeVar

from headrace._errors import ArgumentTypeError
from headrace._loops import wait_on_shared_loop

F = TypeVar("F", bound=Callable[..., Any])


def blocking(target: object) -> Any:
    """A view of a backend or a job queue in which each async method is a plain one.

    It serves any number of threads, also after a fork. The calls run on one background event loop,
    so connections stay open between them. An async generator, such as `JobQueue.watch`, becomes a
    plain one, and `with` closes the target at its end.
    """
    if isinstance(target, str | type) or inspect.isawaitable(target):
        raise ArgumentTypeError(
            "blocking takes a backend or a job queue, as in blocking(from_url(url)).publish(...)"
        )
    return target if isinstance(target, _Blocking) else _Blocking(target)


def when_blocking(plain: Callable[..., object]) -> Callable[[F], F]:
    """A decorator for an async method: `blocking` calls `plain` instead, on the caller's thread.

    It is for a method whose arguments belong to that thread, as a database connection may.
    """

    def decorate(method: F) -> F:
        vars(method)["_plain_form"] = plain
        return method

    return decorate


def plain_form_of(method: Any) -> Callable[..., Any] | None:
    """What `when_blocking` gave a bound method, bound to the same object."""
    plain = getattr(method, "_plain_form", None)
    return None if plain is None else MethodType(plain, method.__self__)


class _Blocking:
    def __init__(self, target: Any) -> None:
        self._target = target

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if not inspect.isroutine(member := getattr(self._target, name)):
            return member
        if (plain := plain_form_of(member)) is not None:
            return plain

        @wraps(member)
        def call(*args: object, **kwargs: object) -> object:
            result = member(*args, **kwargs)
            if isinstance(result, AsyncGenerator):
                return _items_of(result)
            return wait_on_shared_loop(result) if inspect.isawaitable(result) else result

        return call

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.aclose()

    def __repr__(self) -> str:
        return f"blocking({self._target!r})"


def _items_of(generator: AsyncGenerator[object, None]) -> Iterator[object]:
    """If it is dropped half way, so is `generator`, which its event loop then closes."""
    end = object()
    while (item := wait_on_shared_loop(anext(generator, end))) is not end:
        yield item
