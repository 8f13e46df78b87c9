import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from headrace.pubsub import from_url
from tests.cli.topics import refuse_writes, stored
from tests.support.waiting import until

pytestmark = pytest.mark.anyio

LINES = ['{"id": 1, "name": "Zoë\u2028🙂"}', '{"id": 12345678901234567890123, "x": 1.10}', '"007"']
PAYLOADS = [line.encode() for line in LINES]


async def test_one_message_is_sent_as_it_is(headrace, url, bus, topic):
    options = ["--key", "007", "--metadata", "a=b=c", "--metadata", "d=", "--json"]
    command = await headrace("publish", url, topic, "not JSON: é", *options).ended()

    [message] = await stored(bus, topic)
    assert command.objects == [{"topic": topic, "published": 1, "uuid": message.uuid}]
    assert (message.payload.decode(), message.key) == ("not JSON: é", "007")
    assert message.metadata == {"a": "b=c", "d": ""}


async def test_a_large_file_keeps_each_keys_order(headrace, url, bus, topic, tmp_path):
    lines = (f'{{"n": {n}, "user": {n % 7}, "pad": "{"é" * 20}"}}\r\n' for n in range(12_000))
    (tmp_path / "in").write_bytes("".join(lines).encode())
    command = await headrace("publish", url, topic, "--file", "in", "--key-field", "user").ended()

    assert (command.out, command.err) == (f"Published 12,000 messages to {topic}.\n", "")
    messages = await stored(bus, topic)
    for user in range(7):
        numbers = [message.json()["n"] for message in messages if message.key == str(user)]
        assert numbers == list(range(user, 12_000, 7))


@pytest.mark.parametrize(
    "saved",
    [
        "\r\n".join(LINES).encode("utf-8-sig"),
        "\r\n".join([*LINES, ""]).encode("utf-16"),
        "\n".join(LINES).encode("utf-16-be"),
        "\r".join(LINES).encode(),
        "\n \t\n\n".join(["", *LINES, ""]).encode(),
        b"".join(f"{line}\n".encode("utf-8-sig") for line in LINES),
    ],
    ids=["BOM and CRLF", "UTF-16", "UTF-16 without a BOM", "CR", "blank lines", "joined files"],
)
async def test_files_work_as_people_save_them(
    headrace, redis_url, redis_bus, topic, tmp_path, saved
):
    (tmp_path / "in").write_bytes(saved)
    await headrace("publish", redis_url, topic, "--file", "in").ended()
    assert [message.payload for message in await stored(redis_bus, topic)] == PAYLOADS


@pytest.mark.parametrize(
    ("bad", "complaint"),
    [
        (b'{"id": 1,}', "one whole JSON value"),
        ('{"id": "é"}'.encode("cp1252"), "save the file as UTF-8"),
        (b"[", "jq -c"),
        (b'{"id": null}', "'id' is a string or a whole number"),
    ],
)
async def test_a_bad_line_is_named_before_anything_is_sent(
    headrace, redis_url, redis_bus, topic, tmp_path, bad, complaint
):
    (tmp_path / "in").write_bytes(b'{"id": 1}\r\n\r\n' * 30_000 + bad)
    command = headrace("publish", redis_url, topic, "--file", "in", "--key-field", "id")

    line = await command.refused(2)
    assert "line 60001: " in line
    assert complaint in line
    assert await stored(redis_bus, topic) == []


async def test_a_named_pipe_is_checked_like_a_file(headrace, redis_url, redis_bus, topic, tmp_path):
    os.mkfifo(tmp_path / "in")
    command = headrace("publish", redis_url, topic, "--file", "in")
    (tmp_path / "in").write_text("1\n2\noops\n")
    assert "line 3: " in await command.refused(2)
    assert await stored(redis_bus, topic) == []


async def test_piped_lines_go_as_they_come_until_a_bad_one(headrace, redis_url, redis_bus, topic):
    command = headrace("publish", redis_url, topic, stdin=subprocess.PIPE)
    with command.process.stdin as pipe:
        os.write(pipe.fileno(), b"1\n")
        await until(lambda: stored(redis_bus, topic))
        os.write(pipe.fileno(), b"2\noops\n4\n")
        line = await command.refused(2)

    assert "line 3: " in line
    assert "2 messages went before it" in line
    assert [message.payload for message in await stored(redis_bus, topic)] == [b"1", b"2"]


@pytest.mark.parametrize("options", [[], ["--file", "/dev/stdin"]])
async def test_an_endless_line_is_refused(headrace, redis_url, topic, options):
    with subprocess.Popen(["cat", "/dev/zero"], stdout=subprocess.PIPE) as endless:
        command = headrace("publish", redis_url, topic, *options, stdin=endless.stdout)
        await until(lambda: command.status, progress=lambda: has_written(endless.pid))
        assert "line 1: longer than" in await command.refused(2)


def has_written(pid: int) -> str:
    return Path(f"/proc/{pid}/io").read_text() if sys.platform == "linux" else ""


async def test_ctrl_c_ends_the_wait_for_a_pipe_and_says_where_to_resume(
    headrace, redis_url, redis_bus, topic
):
    async def both_are_stored():
        return len(await stored(redis_bus, topic)) == 2

    command = headrace("publish", redis_url, topic, stdin=subprocess.PIPE)
    with command.process.stdin as pipe:
        os.write(pipe.fileno(), b"1\n")
        await until(lambda: stored(redis_bus, topic))
        os.write(pipe.fileno(), b"2\n")
        await until(both_are_stored)
        command.process.send_signal(signal.SIGINT)
        # The signal may come before the broker's answer for line 2.
        assert re.search("resume from line [23]:", (await command.ended(130)).err)


async def test_a_failed_publish_says_where_to_resume(headrace, own_redis, topic):
    command = headrace("publish", own_redis.url, topic, stdin=subprocess.PIPE)
    async with from_url(own_redis.url) as bus:
        with command.process.stdin as pipe:
            os.write(pipe.fileno(), b"1\n\n")
            await until(lambda: stored(bus, topic))
            refuse_writes(own_redis)
            os.write(pipe.fileno(), b"3\n")
    assert "resume from line 3" in await command.refused(3)


async def test_a_terminal_gets_a_progress_bar(headrace, redis_url, topic, tmp_path):
    (tmp_path / "in").write_text("1\n2\n")
    command = await headrace("publish", redis_url, topic, "--file", "in", terminal=True).ended()
    assert "100%" in command.out


async def test_delayed_messages_wait_and_show_in_stats(headrace, redis_url, redis_bus, topic):
    await headrace("publish", redis_url, topic, "1", "--delay", "30m").ended()
    await headrace("publish", redis_url, topic, "2", "--at", "2100-01-01T00:00+01:00").ended()
    await headrace("publish", redis_url, topic, "3", "--at", "2000-01-01T00:00Z").ended()
    assert [message.payload for message in await stored(redis_bus, topic)] == [b"3"]
    titles, row = (await headrace("stats", redis_url, topic).ended()).out.splitlines()
    assert (titles.split()[-1], row.split()[-1]) == ("Delayed", "2")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--delay", "soon"], "no duration"),
        (["--delay", "-1"], "no duration"),
        (["--at", "2030-01-01T09:00"], "with a zone"),
        (["--delay", "1", "--at", "2030-01-01T09:00Z"], "not both"),
    ],
)
async def test_a_bad_delay_is_refused(headrace, options, cause):
    assert cause in await headrace("publish", "memory://", "t", "1", *options).refused(2)
