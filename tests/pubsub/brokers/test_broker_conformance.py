import time
from contextlib import nullcontext

import anyio
import nats
import pytest

from headrace import ArgumentError
from headrace.pubsub import from_url
from headrace.pubsub.conformance import PubSubConformance

pytestmark = pytest.mark.broker


class KeysWaitInTheWindow(PubSubConformance):
    @pytest.mark.skip(reason="a key that waits stays in the window; test_groups.py covers that")
    def test_a_key_that_waits_holds_up_no_other_and_returns_in_order(self):
        pass

    @pytest.fixture
    def restart_broker(self, server):
        def restart():
            time.sleep(1)  # RabbitMQ cannot recover a queue that it made just before a crash.
            server.kill()
            server.start()

        return lambda: anyio.to_thread.run_sync(restart)

    @pytest.fixture
    async def pubsub(self, server):
        async with from_url(server.url) as bus:
            yield bus


class TestNats(KeysWaitInTheWindow):
    @pytest.fixture
    def server(self, nats_server):
        return nats_server

    @pytest.fixture
    def rewind(self, nats_url):
        """Another replica has made the group again by the time that the old verdict is sent."""

        async def make_again(topic):
            async with await nats.connect(nats_url) as client, from_url(nats_url) as other:
                await client.jetstream().delete_stream(topic)
                async with other.subscribe(topic, group="g"):
                    pass

        return lambda topic: nullcontext(lambda: make_again(topic))


class TestRabbitMq(KeysWaitInTheWindow):
    """RabbitMQ keeps no history, so where a test has several groups, they are made first."""

    @pytest.fixture
    def server(self, amqp_server):
        return amqp_server

    @pytest.fixture
    def rewind(self, pubsub):
        return lambda topic: nullcontext(lambda: pubsub.delete_group(topic, "g"))

    async def test_after_a_rewind_a_running_reader_skips_no_new_message(
        self, pubsub, topic, rewind
    ):
        test = super().test_after_a_rewind_a_running_reader_skips_no_new_message
        await test(pubsub, topic, rewind, "g")

    async def make_groups(self, pubsub, topic, *groups):
        for group in groups:
            async with pubsub.subscribe(topic, group=group):
                pass

    async def test_a_message_is_stored_as_it_was_when_published(self, pubsub, topic):
        await self.make_groups(pubsub, topic, "first", "second")
        await super().test_a_message_is_stored_as_it_was_when_published(pubsub, topic)

    async def test_each_group_gets_everything(self, pubsub, topic):
        await self.make_groups(pubsub, topic, "one", "two")
        await super().test_each_group_gets_everything(pubsub, topic)

    async def test_private_readers_each_get_everything(self, pubsub, topic):
        await self.make_groups(pubsub, topic, "g")
        await super().test_private_readers_each_get_everything(pubsub, topic)

    @pytest.mark.parametrize(
        ("group", "start", "expected"),
        [("g", None, [0, 1]), ("g", "latest", [1]), (None, None, [1])],
    )
    async def test_start_says_where_a_new_reader_begins(
        self, pubsub, topic, group, start, expected
    ):
        test = super().test_start_says_where_a_new_reader_begins
        await test(pubsub, topic, group, start, expected)

    async def test_a_private_reader_cannot_start_at_the_earliest(self, pubsub, topic):
        with pytest.raises(ArgumentError, match="RabbitMQ keeps no history"):
            pubsub.subscribe(topic, start="earliest")

    @pytest.mark.skip(reason="what a group has acked is gone; test_rabbitmq.py deletes groups")
    def test_a_deleted_group_starts_afresh(self):
        pass
