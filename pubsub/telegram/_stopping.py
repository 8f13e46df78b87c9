"""Hearing of a user's /stop while the call that it is to stop still runs.

That update waits for its turn in the chat, and the call may be on any replica. So the spool notes
the id of each user's last stop when it stores the update, and the call reads that record.
"""

from collections.abc import Callable
from contextlib import suppress

import anyio

from headrace import BrokerError
from headrace.backend import Store
from headrace.lowlevel import current_message, handler_context
from headrace.pubsub.telegram._spool import topic_of
from headrace.pubsub.telegram._updates import read_update

_INTERVAL = 0.5


async def on_stop(chat_id: object, stop: Callable[[], None]) -> None:
    """Call `stop` when the author of the running call's update, in this chat, asks to stop."""
    message, store = current_message(), getattr(handler_context().subscriber, "store", None)
    if message is None or not isinstance(store, Store):
        return None
    if (update := read_update(message.payload)) is None or update.key != str(chat_id):
        return None
    space, key = topic_of(message.uuid.partition(":")[0]), f"stop:{update.speaker}"
    while True:
        with suppress(BrokerError):  # The handler's fetch reports it.
            if int((await store.read_records(space, [key])).values.get(key, -1)) > update.id:
                return stop()
        await anyio.sleep(_INTERVAL)
