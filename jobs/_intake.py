"""Reading a queue's topic.

Jobs are taken from the store, so the topic is read for two other reasons. A message that did not
come through `submit`, or whose submit died halfway, has to be admitted. And a message is acked once
its job has ended, so that the group's lag shows the work that is left. That gives way when so many
are held that they hide others while a worker is idle: their jobs are stored, and need them no more.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial

import anyio

from headrace import BrokerError, Message
from headrace.backend import SharesKeys, Subscription, retry
from headrace.jobs._store import ACK, ADMIT, Store, admission, job_id_of
from headrace.lowlevel import Log, Notifier

_MOST_HELD = 1000
_MOST_BYTES = 16 * 2**20
_ACK_INTERVAL = 0.02


class Intake:
    """Run `keep_reading` and `keep_acking` side by side.

    Args:
        in_hurry: Whether unread messages may be what the workers are waiting for.
    """

    def __init__(
        self, subscription: Subscription, store: Store, log: Log, in_hurry: Callable[[], bool]
    ) -> None:
        self._subscription = subscription
        self._store = store
        self._log = log
        self._in_hurry = in_hurry
        self._held: dict[str, list[Message]] = {}
        self._count = self._bytes = self._ended_elsewhere = 0
        self._to_check: set[str] = set()
        self._changed = Notifier()
        if isinstance(subscription, SharesKeys):
            subscription.order_by(lambda message: message.key, lambda: _MOST_HELD)

    def check(self, job_ids: Sequence[str] | None = None) -> None:
        """These jobs have ended; with None, any may have."""
        here = self._held.keys() & (job_ids or ())
        # If other members hold the messages of our jobs, we hold those of theirs.
        self._ended_elsewhere += len(job_ids or ()) - len(here)
        if job_ids is None or self._ended_elsewhere >= _MOST_HELD:
            here, self._ended_elsewhere = set(self._held), 0
        self._to_check |= here
        self._changed.notify()

    async def keep_reading(self) -> None:
        """Raises `anyio.EndOfStream` when the bus closes."""
        while True:
            await self._changed.until(lambda: not self._is_full())
            fetch = partial(self._subscription.fetch, _MOST_HELD - self._count)
            if not (messages := await retry(fetch, self._failed)):
                await anyio.sleep(_ACK_INTERVAL)
                continue
            ids = [job_id_of(message) for message in messages]
            [verdicts] = await retry(
                partial(self._store.take, ("check_messages", ids, False)), self._failed
            )
            new = [m for m, verdict in zip(messages, verdicts, strict=True) if verdict == ADMIT]
            if steps := [admission(message, from_topic=True) for message in new]:
                await retry(partial(self._store.take, *steps), self._failed)
            for job_id, message, verdict in zip(ids, messages, verdicts, strict=True):
                self._held.setdefault(job_id, []).append(message)
                self._count, self._bytes = self._count + 1, self._bytes + len(message.payload)
                if verdict in (ADMIT, ACK) or len(messages) < _MOST_HELD // 10:
                    self._to_check.add(job_id)  # It may have ended since the verdict.
            self._changed.notify()

    async def keep_acking(self) -> None:
        while True:
            await self._changed.until(lambda: self._to_check or self._must_make_room())
            ids, self._to_check = self._to_check, set()
            await retry(partial(self._ack, ids, hurry=False), self._failed)
            if self._must_make_room():
                await retry(partial(self._ack, self._held, hurry=True), self._failed)
            await anyio.sleep(_ACK_INTERVAL)

    async def ack_ended(self) -> None:
        """Once, at the close."""
        await self._ack(self._held, hurry=False)

    async def _ack(self, job_ids: Iterable[str], *, hurry: bool) -> None:
        if not (ids := [job_id for job_id in job_ids if job_id in self._held]):
            return
        [verdicts] = await self._store.take(("check_messages", ids, hurry))
        # One that is unknown by now has been forgotten, and must not be admitted again.
        ids = [job_id for job_id, each in zip(ids, verdicts, strict=True) if each in (ACK, ADMIT)]
        acked = [(job_id, len(self._held[job_id])) for job_id in ids]
        messages = [message for job_id in ids for message in self._held[job_id]]
        if ours := [message for message in messages if not message.withdrawn]:
            await self._subscription.commit(ours)
        for job_id, count in acked:
            if rest := self._held.pop(job_id)[count:]:
                self._held[job_id] = rest
        self._count -= len(messages)
        self._bytes -= sum(len(message.payload) for message in messages)
        self._changed.notify()

    def _is_full(self) -> bool:
        return self._count > _MOST_HELD * 2 // 3 or self._bytes >= _MOST_BYTES

    def _must_make_room(self) -> bool:
        return self._is_full() and self._in_hurry()

    def _failed(self, error: BrokerError, _failures: int) -> None:
        self._log.warning("cannot read the queue's topic; trying again", error=str(error))
