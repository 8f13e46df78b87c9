"""Where the answer to an update must go, for each kind of chat."""

import msgspec

from headrace import Reject
from headrace.pubsub.telegram._params import Params
from headrace.pubsub.telegram._splitting import split_message
from headrace.pubsub.telegram._updates import UNREADABLE, Update, decode_fields

_CONTENT = ("parse_mode", "entities", "link_preview_options")


class _Topic(msgspec.Struct):
    topic_id: int


class _Place(msgspec.Struct):
    """A message, or an update of another kind. A button's message is nested in its query."""

    id: int | str | None = None
    message: "_Place | None" = None
    is_topic_message: bool | None = None
    message_thread_id: int | None = None
    draft_id: int | None = None
    direct_messages_topic: _Topic | None = None
    business_connection_id: str | None = None
    ephemeral_message_id: int | None = None
    guest_query_id: str | None = None


_decode_place = msgspec.json.Decoder(_Place).decode


def address_of(update: Update) -> Params:
    """The parameters that say where an answer goes. Those that do not apply may be None."""
    event = update.event
    try:
        outer = _decode_place(decode_fields(update.payload)[update.kind])
    except (KeyError, *UNREADABLE):
        # To guess could put a private answer before a whole group.
        return {"chat_id": None}
    place = outer.message or outer
    address: Params = {
        "chat_id": event.chat_id or event.user_id,
        "business_connection_id": place.business_connection_id,
        "guest_query_id": outer.guest_query_id,
    }
    if place.direct_messages_topic:
        address["direct_messages_topic_id"] = place.direct_messages_topic.topic_id
    elif place.is_topic_message or place.draft_id:  # Other threads are mere chains of replies.
        address["message_thread_id"] = place.message_thread_id
    if place.ephemeral_message_id:
        private: Params = {"receiver_user_id": event.user_id}
        if place is outer:
            address["reply_parameters"] = {"ephemeral_message_id": place.ephemeral_message_id}
        else:
            private["callback_query_id"] = outer.id
        address["ephemeral_message_parameters"] = private
    return address


def guest_answer(params: Params) -> Params:
    """A `sendMessage` as an `answerGuestQuery`, the only way into a chat that the bot is not in."""
    if len(split_message(params)) > 1:
        raise Reject("a guest message takes one answer of at most 4,096 characters: shorten it")
    content = {name: params[name] for name in _CONTENT if name in params}
    result: Params = {"type": "article", "id": "reply", "title": "Reply"}
    result["input_message_content"] = content | {"message_text": params["text"]}
    if "reply_markup" in params:
        result["reply_markup"] = params["reply_markup"]
    return {"guest_query_id": params["guest_query_id"], "result": result}
