"""Reading an update: its kind, its chat and its user. The rest is left as it came."""

import re
from collections.abc import Callable
from typing import Any, TypeVar

import msgspec

from headrace.backend import decode_text
from headrace.lowlevel import Log

T = TypeVar("T")

UNREADABLE = (ValueError, RecursionError, msgspec.DecodeError)

EVERY_KIND = "*"
# Telegram sends these only when `allowed_updates` names them.
OPT_IN_KINDS = frozenset({"chat_member", "message_reaction", "message_reaction_count"})
DEFAULT_KINDS = frozenset(
    {
        "business_connection",
        "business_message",
        "callback_query",
        "channel_post",
        "chat_boost",
        "chat_join_request",
        "chosen_inline_result",
        "deleted_business_messages",
        "edited_business_message",
        "edited_channel_post",
        "edited_message",
        "guest_message",
        "inline_query",
        "managed_bot",
        "message",
        "my_chat_member",
        "poll",
        "poll_answer",
        "pre_checkout_query",
        "purchased_paid_media",
        "removed_chat_boost",
        "shipping_query",
        "stopped_message_generation",
        "subscription",
    }
)
_STOP_BUTTON = "stopped_message_generation"
_STOP_COMMAND = re.compile(rb'"\\?/stop(@\w+)?[ "]')  # as JSON, in which Telegram escapes a slash
_ALBUM_KINDS = ("message", "channel_post", "business_message")
# Group 1 is a sound escape. The rest is half a surrogate pair, or a byte that is not UTF-8.
_BROKEN_TEXT = re.compile(
    r"(?i)(\\\\|\\ud[89ab]..\\ud[c-f]..)|\\ud[89a-f][0-9a-f]{2}|[\udc80-\udcff]"
)


class _Party(msgspec.Struct, gc=False):
    id: int


class Event(msgspec.Struct, gc=False):
    """The fields that say where an update happened, whatever its kind.

    A button's message and a boost's source are nested in it, and are read the same way.
    """

    chat: _Party | None = None
    voter_chat: _Party | None = None
    user_chat_id: int | None = None
    sender: _Party | None = msgspec.field(default=None, name="from")
    user: _Party | None = None
    message: "Event | None" = None
    boost: "Event | None" = None
    source: "Event | str | None" = None
    date: int | None = None
    edit_date: int | None = None
    media_group_id: Any = None
    text: msgspec.Raw = msgspec.Raw()

    @property
    def chat_id(self) -> int | None:
        if chat := self.chat or self.voter_chat:
            return chat.id
        return self.message.chat_id if self.message else self.user_chat_id

    @property
    def user_id(self) -> int | None:
        if user := self.sender or self.user:
            return user.id
        inner = self.boost or self.source
        return inner.user_id if isinstance(inner, Event) else None

    @property
    def sent_at(self) -> int | None:
        # A business connection's date is that of its beginning, not of this update.
        return None if self.user_chat_id else self.edit_date or self.date


decode_fields = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
_decode_id = msgspec.json.Decoder(int).decode
_decode_event = msgspec.json.Decoder(Event).decode
_decode_usual = msgspec.json.Decoder(dict[str, int | Event]).decode


class Update(msgspec.Struct, gc=False):
    """One update."""

    id: int
    kind: str
    event: Event
    payload: bytes

    @property
    def is_ordered(self) -> bool:
        """The stop button is not, or it would wait behind the call that it is to stop."""
        return self.kind != _STOP_BUTTON

    @property
    def key(self) -> str | None:
        """The chat's id, else the user's."""
        party = self.event.chat_id or self.event.user_id
        return str(party) if party and self.kind != _STOP_BUTTON else None

    @property
    def speaker(self) -> str:
        """The chat and the user. The stop button names no user, but is only in private chats."""
        return f"{self.event.chat_id}:{self.event.user_id or self.event.chat_id}"

    @property
    def stops(self) -> bool:
        """Whether it asks the bot to stop answering."""
        is_command = self.kind == "message" and _STOP_COMMAND.match(self.event.text)
        return self.kind == _STOP_BUTTON or bool(is_command)

    @property
    def album(self) -> str | None:
        """The album that it is a part of."""
        album = self.event.media_group_id
        is_part = isinstance(album, str) and self.kind in _ALBUM_KINDS
        return f"{self.event.chat_id}:{album:.100}" if is_part else None


def check_kind(topic: str, log: Log) -> None:
    """Warn of a topic that is probably misspelt. It is no error, since Telegram adds kinds."""
    if topic not in DEFAULT_KINDS | OPT_IN_KINDS | {EVERY_KIND}:
        log.warning("the topic is no known kind of update: check its name", topic=topic)


def read_update(payload: bytes, *, refuse_deep: bool = False) -> Update | None:
    """The update in `payload`, or None if it has no id. Any other flaw is left to its handler.

    With `refuse_deep`, one that is nested too deeply to find its chat gives None too.
    """
    try:  # Nearly every update is an id and one sound event, which takes one pass.
        (name, number), (kind, event) = _decode_usual(payload).items()
        if name == "update_id" and isinstance(number, int) and isinstance(event, Event):
            return Update(number, kind, event, payload)
    except UNREADABLE:
        pass
    try:
        payload, fields = decode_leniently(lambda data: (data, decode_fields(data)), payload)
        update_id = _decode_id(fields.pop("update_id"))
    except (KeyError, *UNREADABLE):
        return None
    kind = next(iter(fields), "unknown")
    if kind not in DEFAULT_KINDS:  # A field that is new to us may stand before the real kind.
        kind = min(fields.keys() & (DEFAULT_KINDS | OPT_IN_KINDS), default=kind)
    try:
        return Update(update_id, kind, _decode_event(fields[kind]), payload)
    except (KeyError, *UNREADABLE) as error:
        if refuse_deep and isinstance(error, RecursionError):
            return None
        return Update(update_id, kind, Event(), payload)


def decode_leniently(decode: Callable[[bytes], T], content: bytes) -> T:
    """Decode JSON even if it holds broken Unicode: one user's text must not spoil a whole batch."""
    try:
        return decode(content)
    except UNREADABLE:
        mended = _BROKEN_TEXT.sub(lambda found: found[1] or "\ufffd", decode_text(content))
        return decode(mended.encode())
