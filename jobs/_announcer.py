"""Publishing the ends of jobs, off the path of the calls."""

from collections.abc import Callable
from typing import Any

import msgspec

from headrace import Message, PublishError
from headrace.backend import derived_uuid
from headrace.jobs._requests import JOB_ID
from headrace.lowlevel import HandlerContext

Holding = tuple[str, str]
"""A job's id, and the ticket under which a member holds it."""

_CARRIED = ("correlation_id", "traceparent", "tracestate")


class Announcer:
    """Gathers endings, and publishes them together.

    Args:
        sent: Gets each job whose ending has been published, and its state.
        unsent: Gets each job whose ending is left for a later try.
    """

    def __init__(
        self,
        bus: Any,
        queue: str,
        context: HandlerContext,
        sent: Callable[[Holding, str], object],
        unsent: Callable[[Holding], object],
    ) -> None:
        self.waiting: list[tuple[Holding, str, list[Message]]] = []
        self._bus, self._context, self._sent, self._unsent = bus, context, sent, unsent
        self._topics = f"{queue}.finished", f"{queue}.failed"

    def add(self, holding: Holding, source: Message, ending: list[Any]) -> None:
        """`ending` begins with the state, the attempts and the error."""
        job_id, (state, attempts, error, _), metadata = holding[0], ending, source.metadata
        summary = {JOB_ID: job_id, "state": state, "attempts": attempts, "error": error or None}
        carried = {n: metadata[n] for n in _CARRIED if n in metadata} if len(metadata) > 1 else {}
        outputs = [self._output(0, source, msgspec.json.encode(summary), carried)]
        if state == "failed":
            details = carried | {JOB_ID: job_id, "attempts": str(attempts), "error": error}
            outputs.append(self._output(1, source, source.payload, details))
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

    def _output(
        self, index: int, source: Message, body: bytes, metadata: dict[str, str]
    ) -> Message:
        uuid = derived_uuid(f"{self._topics[index]}\0{source.uuid}")
        return Message.received(body, uuid=uuid, metadata=metadata, key=source.key)
