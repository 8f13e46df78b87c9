"""One id for everything that a message sets off."""

from collections.abc import Sequence
from contextvars import Context

from structlog.contextvars import bind_contextvars

from headrace import HandlerFunc, Message
from headrace.lowlevel import handler_context

_NAME = "correlation_id"


class CorrelationId:
    """Passes the `correlation_id` in a message's metadata to its outputs and its log lines.

    A message without one begins a chain, under its own uuid. An output that has one keeps it.
    """

    def __call__(self, handle: HandlerFunc) -> HandlerFunc:
        fill_in = handler_context().fill_in
        # Each call has a context of its own, so there is nothing to unbind.
        bind = Context().run(bind_contextvars, correlation_id=None)[_NAME].var.set

        async def correlation_id(message: Message) -> Sequence[Message]:
            if not (chain := message.metadata.get(_NAME)):
                chain = message.metadata[_NAME] = message.uuid
            bind(chain)
            if not (outputs := await handle(message)):
                return outputs
            return [_in_chain(output, chain) for output in fill_in(outputs, message)]

        return correlation_id


def _in_chain(output: Message, chain: str) -> Message:
    if not output.metadata.get(_NAME):
        output = output.copy()  # The function may return the same object from every call.
        output.metadata[_NAME] = chain
    return output
