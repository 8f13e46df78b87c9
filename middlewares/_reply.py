"""Answering requests."""

import time
from collections.abc import Sequence
from contextlib import suppress

from headrace import HandlerFunc, Message, Reject
from headrace.lowlevel import (
    ReplyMetadata,
    check_name,
    delivery_of,
    describe,
    handler_context,
    printable,
)

_NOTHING = b"null"  # Go decodes every reply as JSON, and only null fits every type.
_LONGEST_ERROR = 2000


class Reply:
    """Sends the function's result to the `Requester` that asked.

    A `Reject` is sent too, and the request is acked. Other errors are retried while the caller
    still waits. Outputs that have a `to` go there, and a message that is no request passes through.

    Args:
        reply_topic: Where replies go, in place of `<topic>.replies`.

    Attributes:
        reply_topic: As it was given.
    """

    def __init__(self, reply_topic: str | None = None) -> None:
        self.reply_topic = None if reply_topic is None else check_name("reply_topic", reply_topic)

    def __call__(self, handle: HandlerFunc) -> HandlerFunc:
        context = handler_context()
        topic = self.reply_topic or f"{context.info.subscribe_topic}.replies"

        async def reply(request: Message) -> Sequence[Message]:
            if ReplyMetadata.ID not in request.metadata:
                return await handle(request)
            if _is_overdue(request):
                context.log.warning(
                    "dropped a request whose caller has timed out", uuid=request.uuid
                )
                return ()
            try:
                outputs = context.fill_in(await handle(request), request)
                if not outputs and (delivery := delivery_of(request)) and not delivery.returned:
                    if not delivery.poisoned or delivery.last_error is None:
                        return ()  # Middleware skipped the call, or hid its error.
                    raise Reject(_reason_of(delivery.last_error))
                answer, *more = [output for output in outputs if output.to is None] or [_nothing()]
                if more:
                    raise Reject(f"the function returned {len(more) + 1} replies to one request")
                outputs, answer = [output for output in outputs if output.to], answer.copy()
                answer.metadata[ReplyMetadata.HAS_ERROR] = "0"
            except Reject as error:
                context.log.info("rejected a request", uuid=request.uuid, error=str(error))
                details = {
                    ReplyMetadata.HAS_ERROR: "1",
                    ReplyMetadata.ERROR: printable(str(error), keep="\n")[:_LONGEST_ERROR],
                }
                outputs, answer = [], Message(_NOTHING, metadata=details)
            answer.to, answer.key = topic, ""
            answer.metadata[ReplyMetadata.ID] = request.metadata[ReplyMetadata.ID]
            if chain := request.metadata.get("correlation_id"):
                answer.metadata.setdefault("correlation_id", chain)
            return [*outputs, answer]

        return reply


def _reason_of(error: Exception) -> str:
    return str(error) if isinstance(error, Reject) else describe(error)


def _nothing() -> Message:
    return Message(_NOTHING, metadata={ReplyMetadata.NO_RESULT: "1"})


def _is_overdue(request: Message) -> bool:
    with suppress(KeyError, ValueError):
        return time.time() > float(request.metadata[ReplyMetadata.DEADLINE])
    return False
