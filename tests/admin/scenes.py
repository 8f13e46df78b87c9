"""Trouble for an operator to find."""

from headrace import Backoff, Message, Router
from headrace.admin import Choice

MARKUP = "<i id=x>'\"&{{7*7}}</i></textarea><script>throw 1</script>"


def service(bus, broken, handled, name="shop", topic="orders", **options) -> Router:
    """Fails the payloads that are in `broken`, and then waits an hour."""

    async def handle(message: Message) -> None:
        if message.payload.decode() in broken:
            raise ValueError(f"no {message.payload.decode()}")
        handled.append(message.payload.decode())

    router = Router(name, bus, close_pubsubs=False)
    router.add_handler("h", handle, topic=topic, redelivery=Backoff(3600, 3600), **options)
    return router


def entry(payload="{}", *, reason="Error", topic="orders", **options) -> Message:
    """As a `PoisonQueue` writes it."""
    facts = {"topic": topic, "group": "shop.h", "handler": "h", "reason": reason}
    return Message(payload, metadata={f"{k}_poisoned": v for k, v in facts.items()}, **options)


async def unresolved(admin, topic) -> list:
    return [each async for batch in admin.poison(topic).entries(Choice()) for each in batch]
