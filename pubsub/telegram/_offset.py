"""The offset: how far a bot's updates may be confirmed."""

from collections.abc import Sequence

from headrace.pubsub.telegram._updates import Update

WINDOW = 100  # Telegram shows this many updates, beginning with the oldest unconfirmed one.


class Unconfirmed:
    """The updates that Telegram has shown and will show again, oldest first.

    Telegram's answer is the only authority on what exists, since updates expire and ids may jump
    or begin again lower. So nothing is remembered of an update once it is confirmed.
    """

    def __init__(self) -> None:
        self._updates: dict[int, Update] = {}

    def __len__(self) -> int:
        return len(self._updates)

    @property
    def oldest_unfinished(self) -> Update | None:
        return next((update for update in self._updates.values() if update.owed), None)

    @property
    def unfinished(self) -> int:
        return sum(update.owed > 0 for update in self._updates.values())

    @property
    def offset(self) -> int:
        """What confirms all that may be. With nothing to confirm it is 0, which hides no id."""
        if (update := self.oldest_unfinished) is not None:
            return update.id
        return next(reversed(self._updates), -1) + 1

    @property
    def confirmable(self) -> int:
        """How many updates `offset` would confirm."""
        owed = (index for index, update in enumerate(self._updates.values()) if update.owed)
        return next(owed, len(self._updates))

    def merge(self, shown: Sequence[Update]) -> list[Update]:
        """Take in an answer to getUpdates, and return the updates that are new.

        The answer may be cut short, so it says nothing of the ids above its last.
        """
        known = self._updates
        new = [update for update in shown if update.id not in known]
        if not shown or (new and known and new[0].id < next(reversed(known))):
            known = {}
        self._updates = {number: known[number] for number in known if number >= shown[0].id}
        self._updates.update((update.id, update) for update in new)
        return new
