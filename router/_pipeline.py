"""A handler's stages, assembled: flow, workers and outbox."""

import inspect
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack
from functools import partial

from headrace._atomic import AtomicOutbox
from headrace._context import HandlerContext, HandlerFunc, Middleware
from headrace._errors import ArgumentTypeError, HeadraceError
from headrace._flow import Flow
from headrace._message import Message
from headrace._observer import Audience
from headrace._outbox import Outbox
from headrace._source import Source
from headrace._workers import Workers
from headrace.backend import Subscription

# Once calls are out of time, clean-up gets five more seconds. Each step must end by its own mark,
# so that one that hangs leaves time for the next.
PUBLISH_GRACE = 1.5
COMMIT_GRACE = 2.5
RELEASE_GRACE = 4.0
PLUGIN_GRACE = 4.5
CLEAN_UP_GRACE = 5.0

_NAMED_CALLS = 10


def compose(handle: HandlerFunc, middlewares: Sequence[Middleware]) -> HandlerFunc:
    """Wrap `handle` in the middlewares, the first outermost. The result is an `async def`."""
    for middleware in reversed(middlewares):
        handle = middleware(handle)
        if not callable(handle):
            raise ArgumentTypeError(
                f"the middleware {middleware!r} must take a handler function and return one, "
                f"but returned {type(handle).__name__}"
            )
    if inspect.iscoroutinefunction(handle):
        return handle

    async def as_coroutine(message: Message) -> Sequence[Message]:
        return await handle(message)

    return as_coroutine


class Pipeline:
    """Carries one subscription's messages through one function."""

    def __init__(
        self,
        source: Source,
        subscription: Subscription,
        handle: HandlerFunc,
        context: HandlerContext,
        audience: Audience,
    ) -> None:
        self.flow = Flow(source, subscription, context.log)
        self._context = context
        outbox = AtomicOutbox if context.atomic else Outbox
        self._outbox = outbox(self.flow, context, partial(audience.tell, "published"))
        self._workers = Workers(self.flow, handle, self._outbox)
        self.flow.hooks.runnable = self._workers.rouse

    async def run(self, on_end: Callable[[Exception | None], None]) -> None:
        """Work until the handler is closing, then drain the stages from the inside out.

        `on_end` is told if the source ends or fails for good.
        """
        closing, overdue = self._context.closing, self._context.overdue
        async with AsyncExitStack() as stages:
            for stage, grace in (
                (self.flow, COMMIT_GRACE),
                (self._outbox, PUBLISH_GRACE),
                (self._workers, 0.0),
            ):
                stages.enter_context(overdue.scope(grace))
                await stages.enter_async_context(stage.running())
            with closing.scope():
                try:
                    await self.flow.fill()
                except Exception as error:
                    on_end(error)
                else:
                    on_end(None)
        if not closing.passed:
            raise HeadraceError("one of the handler's tasks was cancelled from outside")

    def hold(self, held: bool) -> None:
        """Stop or resume fetching and starting calls."""
        self.flow.paused = held
        self.flow.changed.ring()
        self._workers.rouse()

    def unfinished(self) -> list[str]:
        """In words, what a close that ran out of time has left undone."""
        undone = []
        if calls := self._workers.interrupted:
            more = f" and {len(calls) - _NAMED_CALLS} more" if len(calls) > _NAMED_CALLS else ""
            undone.append(f"was still running {', '.join(calls[:_NAMED_CALLS])}{more}")
        if count := self.flow.window.unpublished:
            undone.append(
                f"had not published the outputs of {count} message(s), lost if acked early"
            )
        if count := self.flow.window.uncommitted:
            undone.append(f"had not committed {count} ack(s)")
        return undone
