"""What Telegram's refusal of a call means, whichever library made the call."""

import re
from http import HTTPStatus
from typing import Literal

from headrace.pubsub.telegram._params import Params, chat_of

Verdict = Literal["outage", "pointless", "invalid"]

_OF_THE_CALL = (400, 403, 404, 413)
# A 400 or a 403 that every call would get, until the bot or its server is mended.
_OF_THE_BOT = re.compile(
    r"(?i)(bad request: |forbidden: )?(logged out|frozen_|auth_key_|access_token_|session_revoked"
    r"|peer_flood|flood_wait|too many requests)"
)
# What a call meets when it is repeated after a redelivery, or comes too late to matter.
_NOTHING_TO_DO = re.compile(
    r"(?i)(bad request: )?(message is not modified|message to delete not found|query is too old)"
)
_USER_IS_GONE = re.compile(r"Forbidden: (bot was blocked by the user|user is deactivated)")
_GROUP_IS_GONE = re.compile(
    r"Forbidden: (bot was kicked from|bot is not a member of|the group chat was deleted)"
)


def verdict_on(code: int, description: str) -> Verdict:
    """Whether the call may succeed later, has nobody to reach or nothing to do, or is wrong."""
    if code not in _OF_THE_CALL or _OF_THE_BOT.match(description):
        return "outage"
    if code == HTTPStatus.FORBIDDEN:  # Without that word, it is a gateway's and not Telegram's.
        return "pointless" if description.startswith("Forbidden: ") else "outage"
    return "pointless" if _NOTHING_TO_DO.match(description) else "invalid"


def lost_chat(params: Params, description: str) -> int | str | None:
    """The call's chat, if the refusal says that this very chat has blocked or removed the bot."""
    if (chat := chat_of(params)) is None or params.get("business_connection_id"):
        return None
    if chat.startswith(("-", "@")):
        quoted = params.get("reply_parameters")
        quoted = (
            quoted.get("chat_id") if isinstance(quoted, dict) else getattr(quoted, "chat_id", 0)
        )
        others = (params.get("from_chat_id"), params.get("sender_chat_id"), quoted)
        sign = _GROUP_IS_GONE
    else:
        others, sign = (params.get("user_id"), None, None), _USER_IS_GONE
    if not sign.match(description) or any(other and str(other) != chat for other in others):
        return None
    return int(chat) if re.fullmatch("-?[0-9]{1,19}", chat) else chat
