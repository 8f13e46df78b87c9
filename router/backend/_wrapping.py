"""Wrapping a backend or a subscription without hiding what it can do."""

import inspect
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import wraps
from types import MethodType
from typing import Any, Self, TypeVar

from headrace._blocking import plain_form_of, when_blocking
from headrace._checks import check_backend
from headrace._message import Message
from headrace.backend._contract import Publisher

T = TypeVar("T", bound=type)

_TOPIC_PARAMETERS = ("topic", "space")

_ability_members: set[str] = set()
_intercepted: ContextVar[tuple[object, list[tuple[str, Sequence[Message]]]]] = ContextVar(
    "headrace.intercepted"
)


def ability(protocol: T) -> T:
    """Marks a protocol as an ability, whose members every `Wrapper` passes on."""
    members = (*vars(protocol), *inspect.get_annotations(protocol))
    _ability_members.update(name for name in members if not name.startswith("_"))
    return protocol


class Wrapper:
    """Stands for `inner` in every public member that a subclass does not define.

    `inspect.unwrap` gives what is inside.
    """

    def __init__(self, inner: Any) -> None:
        self.__wrapped__ = inner
        # From Python 3.12, a check against a protocol does not consult `__getattr__`.
        for name in _ability_members:
            if hasattr(inner, name) and not hasattr(type(self), name):
                setattr(self, name, getattr(self, name))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)


class PublisherWrapper(Wrapper):
    """A `Wrapper` for a backend. Subclass it, and override `publish`, `rename` or both."""

    def __init__(self, publisher: Publisher) -> None:
        check_backend("publisher", publisher, "publish")
        super().__init__(publisher)

    def rename(self, topic: str) -> str:
        """The name that a topic has in the backend inside. Every method that takes one uses it."""
        return topic

    async def publish(self, topic: str, *messages: Message) -> None:
        """Pass the messages on."""
        backend, calls = _intercepted.get((None, []))
        if backend is self.__wrapped__:
            calls.append((self.rename(topic), messages))
        else:
            await self.__wrapped__.publish(self.rename(topic), *messages)

    async def aclose(self) -> None:
        """Close the backend inside."""
        await self.__wrapped__.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.aclose()

    def __getattr__(self, name: str) -> Any:
        member = super().__getattr__(name)
        if type(self).rename is PublisherWrapper.rename or not inspect.ismethod(member):
            return member
        method = _renaming(member)
        if (plain := plain_form_of(member)) is not None:
            when_blocking(_renaming(plain))(method)
        return MethodType(method, self)


def _renaming(method: Any) -> Callable[..., Any]:
    """A bound method of a backend, as a function for its wrapper."""
    signature = inspect.signature(method)

    @wraps(method.__func__)
    def renamed(wrapper: PublisherWrapper, /, *args: Any, **kwargs: Any) -> Any:
        call = signature.bind(*args, **kwargs)
        for name in _TOPIC_PARAMETERS:
            if isinstance(topic := call.arguments.get(name), str):
                call.arguments[name] = wrapper.rename(topic)
        return method(*call.args, **call.kwargs)

    return renamed


async def through_wrappers(
    publisher: Any, topic: str, messages: Sequence[Message]
) -> list[tuple[str, Sequence[Message]]]:
    """What the backend inside `publisher` would be given for a publish. It is not given it."""
    if not isinstance(publisher, PublisherWrapper):
        return [(topic, messages)]
    calls: list[tuple[str, Sequence[Message]]] = []
    token = _intercepted.set((inspect.unwrap(publisher), calls))  # type: ignore[arg-type]
    try:
        await publisher.publish(topic, *messages)
    finally:
        _intercepted.reset(token)
    return calls
