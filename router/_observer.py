"""Watching a router from outside the message's path."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from headrace._message import Message
from headrace.backend import Publisher

HandlerState = Literal[
    "new", "running", "paused", "stalled", "reconnecting", "stopping", "stopped", "failed"
]


@dataclass(frozen=True, slots=True)
class HandlerInfo:
    """A handler's names, and its publisher."""

    name: str
    group: str | None
    subscriber_name: str
    publisher_name: str | None
    subscribe_topic: str
    publish_topic: str | None
    publisher: Publisher | None = field(repr=False)


class Observer:
    """Subclass it, override what you need, and pass an instance to `Router.observe`.

    The methods run on the event loop, so they must be quick. Their errors are logged and go no
    further.
    """

    def published(
        self,
        handler: HandlerInfo,
        topic: str,
        messages: Sequence[Message],
        seconds: float,
        error: Exception | None,
    ) -> None:
        """One call to the handler's publisher has ended. It may carry many inputs' outputs."""

    def settled(self, handler: HandlerInfo, message: Message, acked: bool) -> None:
        """An attempt has ended, its outputs published."""

    def state_changed(self, handler: HandlerInfo, state: HandlerState) -> None:
        """The handler's `state` has a new value."""

    def measured(self, handler: HandlerInfo, name: str, value: float) -> None:
        """A feature that is built on the handler reports a figure, by a name of its own."""
