import signal
import subprocess

import pytest

from headrace import Message
from headrace.pubsub import from_url
from tests.cli.command import HEADRACE
from tests.cli.topics import take

pytestmark = pytest.mark.anyio


async def test_it_shows_what_comes_next_and_disturbs_no_group(headrace, url, bus, topic):
    async with bus.subscribe(topic, group=topic) as subscription:
        await bus.publish(topic, Message("before", key="k"))
        command = headrace("tail", url, topic, "--count", 2, "--json")
        await command.said("Following")
        text = Message("é", key="k", metadata={"a": "b"})
        await bus.publish(topic, text, Message(b"\xff", key="k"), Message("one more", key="k"))

        first, second = (await command.ended()).objects
        assert len(await take(subscription, 4)) == 4
        assert (await bus.topics())[topic] in ([topic], [])
    assert first.pop("published_at") > 0
    assert first == {"uuid": text.uuid, "key": "k", "metadata": {"a": "b"}, "payload": "é"}
    assert second["payload_base64"] == "/w=="


async def test_a_message_cannot_act_on_the_terminal(headrace, redis_url, redis_bus, topic):
    payload = "\x1b[2J\x9b\u202e\r\n[red]é[/] :smile:".encode() + b"\xff"
    await redis_bus.publish(topic, Message(payload, uuid="\x1b]0;u\x07", key="\x08\udcff"))
    command = headrace("tail", redis_url, topic, "--from-start", "--count", 1, terminal=True)

    _, line = (await command.ended()).out.splitlines()
    assert line.endswith(r"\x1b]0;u\x07  \x08\udcff  \x1b[2J\x9b\u202e\r\n[red]é[/] :smile:\xff")


async def test_it_rides_out_an_outage_and_ends_on_ctrl_c(headrace, own_redis, topic):
    command = headrace("tail", own_redis.url, topic)
    await command.said("Following")
    own_redis.kill()
    await command.said("Waiting for the broker")
    own_redis.start()
    async with from_url(own_redis.url) as bus:
        await bus.publish(topic, Message("afterwards"))
    await command.said("afterwards")

    command.process.send_signal(signal.SIGINT)
    assert len((await command.ended(130)).err.strip().splitlines()) == 3


async def test_it_ends_quietly_when_its_reader_goes(url, bus, topic):
    await bus.publish(topic, *(Message("x" * 1000) for _ in range(500)))
    pipeline = ["sh", "-c", '"$@" | head -1', "sh", HEADRACE, "tail", url, topic, "--from-start"]
    result = subprocess.run(pipeline, capture_output=True, text=True, timeout=60)
    assert result.stderr == f"Following {topic}. Ctrl-C stops.\n"
