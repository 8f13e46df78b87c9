"""Being told of each failed call."""

from collections.abc import Sequence

from headrace import HandlerFunc, Message, RetryLater
from headrace.lowlevel import check_callable
from headrace.middlewares._callbacks import ErrorHook, Hook


class OnError:
    """Calls `callback(message, error)`, plain or async, when a call raises; the error goes on.

    A `RetryLater` is reported only if it `counts`.
    """

    def __init__(self, callback: ErrorHook) -> None:
        check_callable("callback", callback)
        self._callback = Hook("OnError's callback", callback, "message", "error")

    def __call__(self, handle: HandlerFunc) -> HandlerFunc:
        async def on_error(message: Message) -> Sequence[Message]:
            try:
                return await handle(message)
            except Exception as error:
                if not isinstance(error, RetryLater) or error.counts:
                    await self._callback(message, error)
                raise

        return on_error
