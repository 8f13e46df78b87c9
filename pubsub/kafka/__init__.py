"""Apache Kafka, in Go Watermill's record format. Needs the `kafka` extra, and asyncio."""

from headrace.lowlevel import needs_extra

with needs_extra("kafka"):
    from headrace.pubsub.kafka._pubsub import KafkaPubSub
    from headrace.pubsub.kafka._wire import TOMBSTONE

__all__ = ["TOMBSTONE", "KafkaPubSub"]
