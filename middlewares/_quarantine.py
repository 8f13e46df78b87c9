"""Finding the message that kills the process, by running each suspect alone."""

from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress

import anyio
from anyio.lowlevel import RunVar

from headrace import BrokerError, HandlerFunc, Message, Reject, RetryLater
from headrace.backend import AttributesCrashes
from headrace.lowlevel import HandlerContext, Notifier, delivery_of, describe, handler_context
from headrace.middlewares._attempts import stop_if_withdrawn

# The call that we wait for may itself be waiting for ours, so no wait here is without end.
_LONGEST_WAIT = 30.0
_PAUSE_AFTER_OUTAGE = 1.0


class _Quarantine:
    """Lets either ordinary calls run or one suspect, among all the handlers on an event loop."""

    def __init__(self) -> None:
        self.handlers: list[HandlerContext] = []
        self.ordinary = self.suspects = 0
        self.changed = Notifier()
        self._turn = anyio.Semaphore(1)
        self._waits: set[anyio.CancelScope] = set()

    def register(self, context: HandlerContext) -> None:
        self.handlers = [*(c for c in self.handlers if not c.stopping), context]

    async def wait_for_suspects(self, context: HandlerContext) -> None:
        with context.unless_stopping(), anyio.move_on_after(_LONGEST_WAIT):
            await self.changed.until(lambda: not self.suspects)

    @asynccontextmanager
    async def alone(self, message: Message, context: HandlerContext) -> AsyncIterator[None]:
        has_turn = False
        self.suspects += 1
        try:
            with context.unless_stopping():
                has_turn = await self._take_turn()
                with anyio.move_on_after(_LONGEST_WAIT):
                    await self.changed.until(lambda: not self.ordinary)
                delivery = delivery_of(message)
                await self._blame(message if delivery is None else delivery.fetched, context)
            try:
                stop_if_withdrawn(message)
                yield
            finally:
                # It has survived its turn, so a later crash is not its doing.
                with suppress(RetryLater):
                    await self._blame(None, context)
        finally:
            if has_turn:
                self._turn.release()
            self.suspects -= 1
            self.changed.notify()

    async def _take_turn(self) -> bool:
        """Wait for as long as the suspects ahead keep finishing."""
        with anyio.move_on_after(_LONGEST_WAIT) as wait:
            self._waits.add(wait)
            try:
                await self._turn.acquire()
            finally:
                self._waits.remove(wait)
            for other in self._waits:
                other.deadline = anyio.current_time() + _LONGEST_WAIT
            return True
        return False

    async def _blame(self, message: Message | None, context: HandlerContext) -> None:
        try:
            for other in self.handlers:
                if isinstance(other.subscription, AttributesCrashes) and not other.stopping:
                    suspect = message if other is context else None
                    await other.subscription.blame(suspect)
        except BrokerError as error:
            context.log.warning("a suspect waits for the broker", error=describe(error))
            raise RetryLater(_PAUSE_AFTER_OUTAGE) from error


_shared: RunVar[_Quarantine] = RunVar("headrace.quarantine")


def quarantined(handle: HandlerFunc, max_deliveries: int) -> HandlerFunc:
    """Run a message alone if it has been delivered before, and reject it past `max_deliveries`."""
    context = handler_context()
    if (quarantine := _shared.get(None)) is None:
        _shared.set(quarantine := _Quarantine())
    if context in quarantine.handlers:  # A second PoisonQueue must not wait for the first.
        return _limited(handle, max_deliveries)
    quarantine.register(context)

    async def isolate(message: Message) -> Sequence[Message]:
        if (message.deliveries or 1) > 1:
            async with quarantine.alone(message, context):
                return await handle(message)
        if quarantine.suspects:
            await quarantine.wait_for_suspects(context)
            stop_if_withdrawn(message)
        quarantine.ordinary += 1
        try:
            return await handle(message)
        finally:
            quarantine.ordinary -= 1
            if not quarantine.ordinary:
                quarantine.changed.notify()

    return _limited(isolate, max_deliveries)


def _limited(handle: HandlerFunc, max_deliveries: int) -> HandlerFunc:
    warned = False

    async def limit_deliveries(message: Message) -> Sequence[Message]:
        nonlocal warned
        if message.deliveries is None:
            if not warned:
                warned = True
                handler_context().log.warning(
                    "max_deliveries has no effect: this backend does not count deliveries"
                )
        elif message.deliveries > max_deliveries:
            raise Reject(f"delivered {message.deliveries} times: it seems to kill the process")
        return await handle(message)

    return limit_deliveries
