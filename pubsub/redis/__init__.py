"""Redis Streams, in Go Watermill's wire format. Needs the `redis` extra, and asyncio."""

from headrace.lowlevel import needs_extra

with needs_extra("redis"):
    from headrace.pubsub.redis._pubsub import RedisPubSub

__all__ = ["RedisPubSub"]
