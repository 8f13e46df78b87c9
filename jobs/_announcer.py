"""What follows a job's end, off the path of the calls: publishing it, and letting its steps go."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import msgspec

from headrace import BrokerError, Message, PublishError
from headrace.backend import derived_uuid
from headrace.jobs._requests import JOB_ID
from headrace.jobs._store import JobStore
from headrace.lowlevel import HandlerContext, Steps, task_group

Holding = tuple[str, str]
"""A job's id, and the ticket under which a member holds it."""

_CARRIED = ("correlation_id", "traceparent", "tracestate")
_FORGETTING = 30.0  # A job may be forgotten so many seconds later than `keep_for` says.


class Announcer:
    """Gathers endings, and publishes them together.

    Args:
        sent: Gets each job whose ending has been published, and its state.
        unsent: Gets each job whose ending is left for a later try.
    """

    def __init__(
        self,
        bus: Any,
        store: JobStore,
        context: HandlerContext,
        sent: Callable[[Holding, str], object],
        unsent: Callable[[Holding], object],
    ) -> None:
        self.waiting: list[tuple[Holding, str, list[Message]]] = []
        self._bus, self._context, self._sent, self._unsent = bus, context, sent, unsent
        self._topics = f"{store.queue}.finished", f"{store.queue}.failed"
        self._store, self._steps = store, list[Steps]()

    def add(
        self, holding: Holding, source: Message, ending: list[Any], steps: Steps | None
    ) -> None:
        """`ending` begins with the state, the attempts and the error. `steps` are any it used."""
        job_id, (state, attempts, error, _), metadata = holding[0], ending, source.metadata
        summary = {JOB_ID: job_id, "state": state, "attempts": attempts, "error": error or None}
        carried = {n: metadata[n] for n in _CARRIED if n in metadata} if len(metadata) > 1 else {}
        outputs = [self._output(0, source, msgspec.json.encode(summary), carried)]
        if state == "failed":
            details = carried | {JOB_ID: job_id, "attempts": str(attempts), "error": error}
            outputs.append(self._output(1, source, source.payload, details))
        if steps is not None or state != "done" or attempts > 1:  # Another call may have had some.
            self._steps.append(steps or self._store.steps_of(source))
        self.waiting.append((holding, state, outputs))

    async def publish(self) -> None:
        """Publish all that waits. If this is cancelled, that goes on waiting."""
        endings, unsent = self.waiting[:], set[Message]()
        for index, topic in enumerate(self._topics):
            if outputs := [each[index] for _, _, each in endings if len(each) > index]:
                try:
                    await self._bus.publish(topic, *outputs)
                except Exception as error:
                    unsent.update((isinstance(error, PublishError) and error.unsent) or outputs)
                    self._context.log.warning("cannot announce a job's end yet", error=str(error))
        del self.waiting[: len(endings)]
        for holding, state, outputs in endings:
            if unsent.isdisjoint(outputs):
                self._sent(holding, state)
            else:
                self._unsent(holding)
        async with task_group() as tasks:
            for steps in (spent := self._steps[:]):
                tasks.start_soon(self._expire, steps)
        del self._steps[: len(spent)]

    async def _expire(self, steps: Steps) -> None:
        with suppress(BrokerError):  # They expire later.
            await steps.keep_for(self._store.keep_for / 1000 + _FORGETTING)

    def _output(
        self, index: int, source: Message, body: bytes, metadata: dict[str, str]
    ) -> Message:
        uuid = derived_uuid(f"{self._topics[index]}\0{source.uuid}")
        return Message.received(body, uuid=uuid, metadata=metadata, key=source.key)
