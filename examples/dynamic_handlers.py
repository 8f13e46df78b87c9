"""Handlers come and go while the router runs: one for each tenant, for as long as it is a customer.

python examples/dynamic_handlers.py
"""

import anyio

from headrace import Message, Router, current_handler
from headrace.pubsub.memory import MemoryPubSub


async def record(event: str) -> None:
    print(f"{current_handler().name} got {event}")


async def main() -> None:
    bus = MemoryPubSub()
    # By default a router closes when its last handler stops. This one waits for more.
    router = Router("audit", bus, close_when_idle=False)

    async def admit(tenant: str) -> None:
        router.add_handler(tenant, record, topic=f"events.{tenant}")
        await router.run_handlers()  # It starts only the new one, and returns once that runs.

    async def suspend(tenant: str) -> None:
        handler = router.handlers[tenant]
        handler.stop()  # Its running calls finish. No other handler notices.
        await handler.wait_stopped()
        print(f"{tenant} is suspended")

    async with router:
        await admit("acme")
        await admit("globex")
        await bus.publish("events.acme", Message("login"))
        await bus.publish("events.globex", Message("login"))
        await bus.join()

        await suspend("acme")
        await bus.publish("events.globex", Message("upload"))
        await bus.join()
        await bus.publish("events.acme", Message("logout"))  # Its group keeps this for it.

        await admit("acme")  # The same name is the same group, so it goes on where it left off.
        await bus.join()


if __name__ == "__main__":
    anyio.run(main)
