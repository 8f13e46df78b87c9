import signal
import subprocess
from datetime import UTC, datetime

import anyio
import pytest

from headrace import Message
from headrace.pubsub import from_url
from tests.cli.command import HEADRACE
from tests.cli.topics import stored, take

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
    assert first.pop("position") != second["position"]
    assert first == {"uuid": text.uuid, "key": "k", "metadata": {"a": "b"}, "payload": "é"}
    assert second["payload_base64"] == "/w=="


async def test_it_searches_a_period_or_follows_from_a_time(headrace, url, bus, topic):
    for hour in "123":
        await bus.publish(topic, *(Message(hour + key, key=key, uuid=hour + key) for key in "ab"))
        await anyio.sleep(0.02)
    messages = {message.uuid: message for message in await stored(bus, topic)}
    starts = [min(messages[hour + key].published_at for key in "ab") - 0.005 for hour in "23"]
    since, until = (datetime.fromtimestamp(start, UTC).isoformat() for start in starts)

    search = headrace("tail", url, topic, "--since", since, "--until", until, "--key", "b")
    [line] = (await search.ended()).out.splitlines()
    assert line.split()[2:] == [bus.position_of(messages["2b"]), "2b", "b", "2b"]

    command = headrace("tail", url, topic, "--since", until, "--key", "a", "--count", 2, "--json")
    await command.said('"3a"')
    await bus.publish(topic, Message("4b", key="b"), Message("4a", key="a"))
    assert [each["payload"] for each in (await command.ended()).objects] == ["3a", "4a"]


async def test_without_following_it_reads_from_the_start_and_ends(headrace, sqlite_url, topic):
    async with from_url(sqlite_url) as bus:
        await bus.publish(topic, *(Message(str(n), uuid=f"u{n}") for n in range(3000)))
    found = await headrace("tail", sqlite_url, topic, "--no-follow", "--uuid", "u2500").ended()
    assert found.out.split()[2:] == ["2501", "u2500", "-", "2500"]
    assert (await headrace("tail", sqlite_url, topic, "--until", "1h").ended()).out == ""
    assert "no topic 'typo'" in await headrace("tail", sqlite_url, "typo", "--no-follow").refused(1)


async def test_an_ascii_terminal_gets_escapes(headrace, redis_url, redis_bus, topic):
    await redis_bus.publish(topic, Message("é🙂", key="ключ"))
    ascii_only = {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}
    command = await headrace("tail", redis_url, topic, "--no-follow", env=ascii_only).ended()
    assert command.out.split()[-2:] == [r"\u043a\u043b\u044e\u0447", r"\xe9\U0001f642"]


async def test_a_message_cannot_act_on_the_terminal(headrace, redis_url, redis_bus, topic):
    payload = "\x1b[2J\x9b\u202e\r\n[red]é[/] :smile:".encode() + b"\xff"
    await redis_bus.publish(topic, Message(payload, uuid="\x1b]0;u\x07", key="\x08\udcff"))
    command = headrace("tail", redis_url, topic, "--from-start", "--count", 1, terminal=True)

    _, line = (await command.ended()).out.splitlines()
    assert line.endswith(r"\x1b]0;u\x07  \x08\udcff  \x1b[2J\x9b\u202e\r\n[red]é[/] :smile:\udcff")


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


async def test_it_does_not_begin_in_the_future(headrace, sqlite_url):
    tail = headrace("tail", sqlite_url, "orders", "--since", "2999-01-31T09:00Z")
    assert "is in the future" in await tail.refused(2)
