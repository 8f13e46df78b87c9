"""Keeping hold of fetched entries, and noticing when that has failed."""

from collections.abc import Iterable
from time import monotonic

import anyio

from headrace import Message
from headrace.pubsub.redis import _scripts
from headrace.pubsub.redis._server import Argument, Server

_KEEP = -1
_TRUSTED_SHARE = 0.9  # of a lease; the rest allows for clocks that tick at different rates


class Lease:
    """One consumer's pending entries. Others may claim any that go unrenewed for `seconds`.

    Attributes:
        held: What has been fetched and not committed, by entry id.
        has_unheld: Whether Redis may list entries for this consumer that are not in `held`.
        attributes_crashes: Whether a crash is to count against one chosen entry alone.
        claiming: Held from when a claim is sent until its entries are in `held`.
    """

    def __init__(
        self, server: Server, topic: str, group: str, consumer: str, seconds: float
    ) -> None:
        self.seconds = seconds
        self.held: dict[bytes, Message] = {}
        self.has_unheld = False
        self.attributes_crashes = False
        self.claiming = anyio.Lock(fast_acquire=True)
        self._server = server
        self._topic = topic
        self._names = (group, consumer)
        self._trusted_until = 0.0
        self._suspects: list[Message] | None = None

    async def run(self, script: str, *arguments: Argument) -> list[bytes]:
        """Run a script whose first arguments are the group and the consumer."""
        result: list[bytes] = await self._server.run(
            script, [self._topic], *self._names, *arguments
        )
        return result

    def take(self, messages: list[Message], asked_at: float) -> list[Message]:
        """Hold what a command sent at `asked_at` brought, and return what is new here."""
        held = self.held
        if held:
            messages = [message for message in messages if message.receipt not in held]
        else:
            self._trust(asked_at)
        held.update({message.receipt: message for message in messages})
        return messages

    def drop(self, ids: Iterable[bytes]) -> None:
        """Stop renewing entries that have been acked."""
        for entry_id in ids:
            self.held.pop(entry_id, None)

    async def renew(self) -> None:
        """Renew what is still ours, and withdraw what is not."""
        if not self.held:
            return
        asked_at, asked = monotonic(), dict(self.held)
        for entry_id in await self.run(_scripts.RENEW, *asked):
            if self.held.get(entry_id) is asked[entry_id]:
                self.held.pop(entry_id).withdraw()
        self._trust(asked_at)

    def withdraw_expired(self) -> None:
        """Past the lease, start nothing that is held. What is still ours is fetched again."""
        if monotonic() > self._trusted_until:
            for entry_id, message in list(self.held.items()):
                if message.withdraw(unless_started=True):
                    del self.held[entry_id]
                    self.has_unheld = True

    async def release_unheld(self) -> None:
        """Make the entries that are listed for us, but not held, claimable at once."""
        self.has_unheld = False
        try:
            await self.renew()
            await self._run_on_counts(_scripts.RELEASE, [(id_, _KEEP) for id_ in self.held])
        except BaseException:
            self.has_unheld = True
            raise

    async def release_all(self) -> None:
        """Make every entry claimable at once, as if it had never been delivered here."""
        counts = [(entry_id, message.deliveries or 1) for entry_id, message in self.held.items()]
        self.held.clear()
        await self._run_on_counts(_scripts.RELEASE, counts)

    async def blame(self, message: Message | None) -> None:
        """Count the present delivery of `message`, and uncount that of the others."""
        suspects = [] if message is None else [message]
        self.attributes_crashes = True
        async with self.claiming:  # One that is on its way has counted what it brings.
            spared = self.held.values() if self._suspects is None else self._suspects
        counts = {m.receipt: (m.deliveries or 1) - 1 for m in spared}
        counts |= {m.receipt: m.deliveries or 1 for m in suspects}
        if counts:
            await self._run_on_counts(_scripts.RECOUNT, counts.items())
        self._suspects = suspects

    async def _run_on_counts(self, script: str, counts: Iterable[tuple[bytes, int]]) -> None:
        await self.run(script, *(value for pair in counts for value in pair))

    def _trust(self, renewed_at: float) -> None:
        self._trusted_until = renewed_at + self.seconds * _TRUSTED_SHARE
