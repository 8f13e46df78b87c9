"""Treating some errors as success."""

from collections.abc import Sequence

from headrace import HandlerFunc, Message, RetryLater
from headrace.lowlevel import describe, handler_context
from headrace.middlewares._callbacks import check_error_classes


class IgnoreErrors:
    """Logs and acks a message whose call raises one of `types`. `RetryLater` passes through."""

    def __init__(self, *types: type[Exception]) -> None:
        self._types = check_error_classes("IgnoreErrors", types)

    def __call__(self, handle: HandlerFunc) -> HandlerFunc:
        log = handler_context().log

        async def ignore_errors(message: Message) -> Sequence[Message]:
            try:
                return await handle(message)
            except Exception as error:
                if isinstance(error, RetryLater) or not isinstance(error, self._types):
                    raise
                log.info("error ignored", uuid=message.uuid, error=describe(error))
                return ()

        return ignore_errors
