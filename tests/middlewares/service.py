"""The smallest service that middleware and plugins can be tried on."""

from headrace import Backoff, Message, Router
from headrace.pubsub.memory import MemoryPubSub


class Service:
    """A router on a memory bus, whose handlers read "in", write "out" and redeliver promptly."""

    def __init__(self):
        self.bus = MemoryPubSub()
        self.router = Router("app", self.bus)

    def add(self, func, *middlewares, name="work", **options):
        defaults = {"topic": "in", "publish_to": "out", "redelivery": Backoff(0.001, 0.001)}
        return self.router.add_handler(name, func, middlewares=middlewares, **defaults | options)

    async def send(self, *messages, topic="in"):
        await self.bus.publish(
            topic, *(m if isinstance(m, Message) else Message(m) for m in messages)
        )

    async def settle(self, *messages):
        await self.send(*messages)
        await self.bus.join(max_failures=1000)

    async def run(self, *messages):
        async with self.router:
            await self.settle(*messages)

    def payloads(self, topic):
        return [message.payload.decode() for message in self.bus.messages(topic)]
