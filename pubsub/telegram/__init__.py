"""A Telegram bot: updates in, Bot API calls out. Needs the `telegram` extra."""

from headrace.lowlevel import needs_extra

with needs_extra("telegram"):
    from headrace.pubsub.telegram._api import TelegramError
    from headrace.pubsub.telegram._handlers import by_kind, chat_and_user, reply
    from headrace.pubsub.telegram._live import LiveAnswer
    from headrace.pubsub.telegram._params import File
    from headrace.pubsub.telegram._publisher import TelegramPublisher
    from headrace.pubsub.telegram._subscriber import TelegramSubscriber
    from headrace.pubsub.telegram._webhook import TelegramWebhook

__all__ = [
    "File",
    "LiveAnswer",
    "TelegramError",
    "TelegramPublisher",
    "TelegramSubscriber",
    "TelegramWebhook",
    "by_kind",
    "chat_and_user",
    "reply",
]
