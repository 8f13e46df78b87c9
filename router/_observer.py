"""Watching a router from outside the message's path."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal

from headrace._context import HandlerInfo
from headrace._message import Message

if TYPE_CHECKING:
    from headrace._log import SparingLog

State = Literal[
    "new", "running", "paused", "stalled", "reconnecting", "stopping", "stopped", "failed"
]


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

    def state_changed(self, handler: HandlerInfo, state: State) -> None:
        """The handler's `state` has a new value."""


class Audience:
    """Tells a router's observers about one handler."""

    def __init__(self, observers: Sequence[Observer], info: HandlerInfo, log: SparingLog) -> None:
        self._observers = observers
        self._info = info
        self._log = log

    def tell(self, event: str, *details: object) -> None:
        """Call the method named `event` on each observer."""
        for observer in self._observers:
            try:
                getattr(observer, event)(self._info, *details)
            except Exception as error:
                self._log.error("an observer failed", error)
