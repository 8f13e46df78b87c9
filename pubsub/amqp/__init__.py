"""RabbitMQ, in Go Watermill's wire format. Needs the `amqp` extra, and asyncio."""

from headrace.lowlevel import needs_extra

with needs_extra("amqp"):
    from headrace.pubsub.amqp._pubsub import AmqpPubSub

__all__ = ["AmqpPubSub"]
