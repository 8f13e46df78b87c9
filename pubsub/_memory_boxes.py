"""The memory backend's outbox and inbox, with which code for a SQL bus runs in tests.

Memory cannot join a transaction, so it acts when that is known to have committed. SQLAlchemy's
sessions and Django say so. For any other connection, the ack of the running call stands in.
"""

import sys
from collections.abc import Callable
from typing import Any

from headrace.lowlevel import current_message


def on_commit(transaction: Any, action: Callable[[], object]) -> None:
    """Call `action` unless the transaction is rolled back; at once if nothing can tell."""
    session = getattr(transaction, "sync_session", transaction)
    if isinstance(session, getattr(sys.modules.get("sqlalchemy.orm"), "Session", ())):
        _on_session_commit(session, action)
    elif hasattr(transaction, "in_atomic_block"):
        transaction.on_commit(action)
    elif (message := current_message()) is not None:
        message.on_settled(lambda acked: _call_if(acked, action))
    else:
        action()


def _call_if(condition: bool, action: Callable[[], object]) -> None:
    if condition:
        action()


def _on_session_commit(session: Any, action: Callable[[], object]) -> None:
    is_new = __name__ not in session.info
    # For each open transaction or savepoint, its actions.
    waiting: dict[object, list[Callable[[], object]]] = session.info.setdefault(__name__, {})
    if is_new:

        def committed(_session: object) -> None:
            ended = session.get_nested_transaction() or session.get_transaction()
            for each in waiting.pop(ended, ()):
                if ended.parent is None:
                    each()
                else:
                    waiting.setdefault(ended.parent, []).append(each)

        listen = sys.modules["sqlalchemy.event"].listen
        listen(session, "after_commit", committed)
        listen(session, "after_transaction_end", lambda _, ended: waiting.pop(ended, None))
    current = session.get_nested_transaction() or session.get_transaction() or session.begin()
    waiting.setdefault(current, []).append(action)
