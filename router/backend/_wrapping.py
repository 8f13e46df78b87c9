"""Wrapping a publisher without hiding what it can do."""

from typing import Any, Self

from headrace._checks import check_backend
from headrace._message import Message
from headrace.backend._contract import Publisher


class PublisherWrapper:
    """Stands for `publisher` in every way. Subclass it, and override `publish`.

    `inspect.unwrap` gives the backend inside. With `atomic=True`, outputs go straight to that.
    """

    def __init__(self, publisher: Publisher) -> None:
        check_backend("publisher", publisher, "publish")
        self.__wrapped__ = publisher
        # From Python 3.12, a check against a protocol does not consult `__getattr__`.
        for name in dir(publisher):
            is_live = isinstance(getattr(type(publisher), name, None), property)
            if not (name.startswith("_") or is_live or hasattr(type(self), name)):
                setattr(self, name, getattr(publisher, name, None))

    async def publish(self, topic: str, *messages: Message) -> None:
        """Pass the messages on."""
        await self.__wrapped__.publish(topic, *messages)

    async def aclose(self) -> None:
        """Close the publisher inside."""
        await self.__wrapped__.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.aclose()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)
