"""aiokafka's own clients, as the other programs that share a cluster with ours."""

from typing import Self

from aiokafka import AIOKafkaConsumer, AIOKafkaProducer, TopicPartition
from aiokafka.admin import AIOKafkaAdminClient, NewTopic

from tests.support.waiting import until


class OtherClients:
    """Sets topics up and looks into them, with none of headrace's code."""

    def __init__(self, url: str) -> None:
        self.servers = url.removeprefix("kafka://").partition("?")[0]

    async def __aenter__(self) -> Self:
        self.admin = AIOKafkaAdminClient(bootstrap_servers=self.servers)
        await self.admin.start()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.admin.close()

    def producer(self, **options: object) -> AIOKafkaProducer:
        return AIOKafkaProducer(bootstrap_servers=self.servers, **options)

    def consumer(self, *topics: str, **options: object) -> AIOKafkaConsumer:
        return AIOKafkaConsumer(
            *topics,
            bootstrap_servers=self.servers,
            auto_offset_reset="earliest",
            enable_auto_commit=False,
            **options,
        )

    async def create(
        self, topic: str, partitions: int = 1, config: dict | None = None, replicas: int = 1
    ) -> None:
        new = NewTopic(topic, partitions, replicas, topic_configs=config)
        await self.admin.create_topics([new])

        async def is_listed() -> bool:
            return topic in await self.admin.list_topics()

        await until(is_listed)

    async def make_again(self, topic: str) -> None:
        """Delete a topic of one partition, and create an empty one of its name."""
        await self.admin.delete_topics([topic])
        await self.create(topic)

    async def committed(self, topic: str, group: str, partition: int = 0) -> int | None:
        offsets = await self.admin.list_consumer_group_offsets(group)
        mark = offsets.get(TopicPartition(topic, partition))
        return mark and mark.offset

    async def records(self, topic: str) -> list:
        """All that the topic holds, partition by partition."""
        async with self.consumer(topic) as consumer:
            ends = await consumer.end_offsets(list(consumer.assignment()))
            records = [await consumer.getone() for _ in range(sum(ends.values()))]
        return sorted(records, key=lambda record: (record.partition, record.offset))
