"""Apache Kafka, in Go Watermill's record format. Needs the `kafka` extra, and asyncio."""

# aiokafka supplies the connections, logins, wire formats and codecs. Its consumer and producer are
# not used: they retry without a deadline, keep outages and refused logins from their caller, and
# leave heartbeats running when they are cancelled.

from headrace.lowlevel import needs_extra

with needs_extra("kafka"):
    from headrace.pubsub.kafka._pubsub import KafkaPubSub
    from headrace.pubsub.kafka._wire import TOMBSTONE

__all__ = ["TOMBSTONE", "KafkaPubSub"]
