"""What handlers use on updates, whether those come from Telegram or through a broker."""

from collections.abc import Awaitable, Callable

from headrace import ArgumentError, ArgumentTypeError, Message, Reject
from headrace.lowlevel import check_name
from headrace.pubsub.telegram._addressing import address_of, guest_answer
from headrace.pubsub.telegram._params import plain
from headrace.pubsub.telegram._splitting import split_message
from headrace.pubsub.telegram._updates import Update, read_update


def reply(message: Message, text: str, **params: object) -> list[Message]:
    """The calls that answer an update, for its handler to return.

    They go to the update's chat and topic, else to its user. An ephemeral message is answered for
    its user's eyes only, and a guest message with `answerGuestQuery`. The text is sent as it is,
    unless `parse_mode` is given, and in several messages if it is too long for one.

    They keep the update's business connection. Telegram lets an ephemeral message be answered for
    15 seconds. In a text that is split, the quote goes with the first part, and the keyboard with
    the last.

    Args:
        message: The update.
        text: What to say.
        params: Further parameters of `sendMessage`, such as `reply_markup`. Another `chat_id`
            makes it an ordinary message to that chat.
    """
    update = _update_in(message)
    if not check_name("text", text).strip():
        raise ArgumentError("text must not be blank: to say nothing, return None")
    address = address_of(update)
    if params.get("chat_id", address["chat_id"]) != address["chat_id"]:
        address = {}
    whole = plain(address | params | {"text": text})
    if "guest_query_id" in whole:
        return [Message.of(guest_answer(whole), to="answerGuestQuery")]
    if "chat_id" not in whole:
        raise Reject("the update has no chat or user to reply to: pass chat_id=")
    return [Message.of(part, to="sendMessage") for part in split_message(whole)]


def chat_and_user(message: Message) -> tuple[str, ...]:
    """An `order_by` under which neither a chat nor a user has two updates handled at once."""
    update = _update_in(message)
    parties = (update.event.chat_id, update.event.user_id) if update.is_ordered else ()
    return tuple(str(party) for party in dict.fromkeys(parties) if party)


def by_kind(prefix: str) -> Callable[[Message], Awaitable[Message]]:
    """A handler function that passes each update on to the topic `"<prefix>.<kind>"`.

    The update keeps its uuid and key, so the same handlers can read it there.
    """
    check_name("prefix", prefix)

    async def relay(message: Message) -> Message:
        output = message.copy()
        output.to = f"{prefix}.{_update_in(message).kind}"
        return output

    return relay


def _update_in(message: Message) -> Update:
    if not isinstance(message, Message):
        raise ArgumentTypeError(
            f"pass the headrace Message that carries the update, not {type(message).__name__}: "
            "a handler gets it through a second parameter annotated Message"
        )
    if (update := read_update(message.payload)) is None:
        raise Reject("the payload is not a Telegram update")
    return update
