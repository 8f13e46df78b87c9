"""NATS JetStream, in Go Watermill's wire format. Needs the `nats` extra, and asyncio."""

from headrace.lowlevel import needs_extra

with needs_extra("nats"):
    from headrace.pubsub.nats._pubsub import NatsPubSub

__all__ = ["NatsPubSub"]
