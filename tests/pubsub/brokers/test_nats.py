"""What is particular to NATS."""

import shutil
from contextlib import ExitStack, suppress

import anyio
import nats
import pytest

from headrace import ArgumentError, BrokerError, Message, PublishError, Reject, Router, consume
from headrace.backend import SeekResult
from headrace.middlewares import PoisonQueue
from headrace.pubsub import from_url
from tests.cli.command import HEADRACE
from tests.support import free_port, or_skip
from tests.support.nats_server import NatsServer
from tests.support.waiting import until

pytestmark = [pytest.mark.anyio, pytest.mark.broker]


@pytest.fixture
def server(nats_server):
    return nats_server


@pytest.fixture
async def client(nats_url):
    async with await nats.connect(nats_url) as client:
        yield client


async def fetch(member, count):
    messages = []
    with anyio.fail_after(20):
        while len(messages) < count:
            messages += await member.fetch(count - len(messages))
    return messages


async def payloads(bus, topic):
    return [message.payload async for batch in bus.history(topic) for message in batch]


@pytest.mark.parametrize(
    "name", ["a b", "a.*", "a.>", "a..b", "a.", ".a", "$JS.API", "a\n", "_INBOX.a"]
)
def test_a_topic_must_be_one_subject(name):
    with pytest.raises(ArgumentError, match="cannot be a topic on NATS"):
        from_url("nats://127.0.0.1").subscribe(name, group="g")


async def test_topics_use_a_stream_that_already_covers_them(bus, client, topic):
    await client.jetstream().add_stream(name=topic, subjects=[f"{topic}.>"], max_msg_size=1000)
    for part in ("a", "b", "a"):
        await client.jetstream().publish(f"{topic}.{part}", part.encode())

    for part, count in [("a", 2), ("b", 1)]:
        async with bus.subscribe(f"{topic}.{part}", group="g") as member:
            await member.commit(messages := await fetch(member, count))
        again = [m async for batch in bus.history(f"{topic}.{part}") for m in batch]
        assert [(m.uuid, m.payload) for m in again] == [(m.uuid, part.encode()) for m in messages]

    assert (await bus.topics())[f"{topic}.a"] == ["g"]
    assert await bus.seek(f"{topic}.a", "g", "earliest") == SeekResult(2, 0)
    with pytest.raises(PublishError, match="the limit is 984"):
        await bus.publish(f"{topic}.a", Message(bytes(1000)))


async def test_a_full_stream_refuses_a_publish(bus, client, topic):
    await client.jetstream().add_stream(name=topic, subjects=[topic], max_msgs=1, discard="new")
    with pytest.raises(PublishError, match="maximum messages exceeded"):
        await bus.publish(topic, Message("fits"), Message("does not"))


async def test_a_consumer_whose_acks_cover_other_messages_is_refused(bus, client, topic):
    await bus.publish(topic, Message())
    await client.jetstream().add_consumer(topic, durable_name="g", ack_policy="all")
    with pytest.raises(BrokerError, match="explicit acks"):
        async with bus.subscribe(topic, group="g"):
            pass


async def test_more_than_a_thousand_messages_can_be_held(bus, topic):
    await bus.publish(topic, *(Message() for _ in range(1500)))
    async with bus.subscribe(topic, group="g") as member:
        assert len(await fetch(member, 1500)) == 1500


async def test_runs_shorter_than_a_lease_take_over_from_a_member_that_crashed(
    brief_bus, client, topic
):
    async def short_run():
        async with consume(brief_bus, topic, group="g") as messages:
            with anyio.move_on_after(brief_bus.lease / 2):
                return await anext(messages)

    await brief_bus.publish(topic, Message("1"))
    await until(short_run)
    await client.request(f"_headrace.v1.turn.{topic}.g", b'{"member": "crashed", "lease": 2}')
    crashed_at = anyio.current_time()
    await until(short_run, 8)
    assert anyio.current_time() - crashed_at > 1.5


async def test_a_trim_spares_what_a_group_needs(bus, topic):
    await bus.publish(topic, Message("acked"), Message("held"), Message("acked too"))
    async with bus.subscribe(topic, group="g") as member:
        await bus.trim(topic, 0)
        assert len(await payloads(bus, topic)) == 3
        await member.commit((await fetch(member, 3))[::2])
        await bus.trim(topic, 60)
        assert len(await payloads(bus, topic)) == 3
        await bus.trim(topic, 0)
    assert await payloads(bus, topic) == [b"held", b"acked too"]


async def test_a_trim_spares_unresolved_poison_entries(bus, topic):
    for name in (f"{topic}.{n}" for n in range(10)):  # Their times round up as often as down.
        await bus.publish(name, Message("old"), Message("entry", metadata={"topic_poisoned": "t"}))
        await bus.trim(name, 0)
        assert (await payloads(bus, name))[-1:] == [b"entry"]


async def test_after_a_restored_backup_an_old_ack_touches_no_new_message(tmp_path):
    with or_skip(), NatsServer() as server:
        async with from_url(server.url, lease=20) as bus, from_url(server.url, lease=20) as other:
            async with bus.subscribe("t", group="g") as member:
                shutil.copytree(server.store, tmp_path / "backup")
                await bus.publish("t", Message("old"))
                old = await fetch(member, 1)
                server.kill()
                shutil.rmtree(server.store)
                shutil.copytree(tmp_path / "backup", server.store)
                server.start()
                await other.publish("t", Message("new"))
                async with other.subscribe("t", group="g") as second:
                    await fetch(second, 1)
                    await member.commit(old)
                    assert old[0].withdrawn
                    assert (await other.backlog("t", "g")).pending == 1


async def test_a_cluster_goes_on_in_order_when_the_leader_is_lost():
    ports = [free_port() for _ in range(3)]
    routes = ",".join(f'"nats://127.0.0.1:{port}"' for port in ports)
    with or_skip(), ExitStack() as stack:
        servers = {}
        for port in ports:
            cluster = f"cluster {{ name: c, listen: 127.0.0.1:{port}, routes: [{routes}] }}"
            servers[f"n{port}"] = stack.enter_context(NatsServer(f"server_name: n{port}", cluster))
        hosts = ",".join(f"127.0.0.1:{server.port}" for server in servers.values())
        seen = {}

        async def publish(numbers):
            with suppress(BrokerError):
                await bus.publish("t", *(Message(str(n), key="k") for n in numbers))
                return True

        async def work(number: int):
            seen[number] = await anyio.sleep(0.002)

        async with from_url(f"nats://{hosts}", replicas=3, lease=3, timeout=4) as bus:
            await until(lambda: publish(range(300)), 60)
            router = Router("r", bus)
            router.add_handler("work", work, topic="t")
            async with router:
                await until(lambda: len(seen) > 50)
                async with await nats.connect(f"nats://{hosts.partition(',')[0]}") as client:
                    leader = (await client.jetstream().stream_info("t")).cluster.leader
                servers[leader].kill()
                await until(lambda: publish(range(300, 400)), 60)
                await until(lambda: len(seen) == 400, 60)
    assert list(seen) == list(range(400))


async def test_the_command_requeues_a_poisoned_message(nats_url, bus, topic):
    calls = []

    async def fail_once(payload: bytes):
        calls.append(payload)
        if len(calls) == 1:
            raise Reject("not yet")

    router = Router("r", bus, close_pubsubs=False)
    router.add_middleware(PoisonQueue(f"{topic}.poison", max_attempts=1))
    router.add_handler("work", fail_once, topic=topic)
    async with router:
        await bus.publish(topic, Message("twice"))
        await until(lambda: payloads(bus, f"{topic}.poison"))
        await bus.trim(f"{topic}.poison", 0)
        await anyio.run_process(
            [HEADRACE, "poison", "requeue", nats_url, f"{topic}.poison", "--all"]
        )
        await until(lambda: calls == [b"twice"] * 2)


async def test_the_command_reads_a_period(nats_url, bus, topic):
    await bus.publish(topic, Message("recent"))
    command = [HEADRACE, "tail", nats_url, topic, "--since", "5m", "--no-follow"]
    assert b"recent" in (await anyio.run_process(command)).stdout
