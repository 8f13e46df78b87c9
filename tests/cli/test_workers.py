import os
import signal

import pytest

from headrace import Message
from headrace.pubsub.telegram.testing import FakeTelegram
from tests.support.waiting import drained

pytestmark = pytest.mark.anyio


def pids(command) -> list[int]:
    return [line["pid"] for line in command.logged("worker started")]


def warnings(command) -> list[str]:
    return [
        line["event"]
        for line in command.logged()
        if "handlers" in line and line["level"] == "warning"
    ]


async def test_workers_share_the_messages_and_drain_together(run, url, bus, topic):
    command = run("app:router", "--workers", 2, url=url)
    await command.said("router running", times=2)
    await bus.publish(topic, *(Message(str(n), key=str(n)) for n in range(50)))
    await drained(bus, topic, f"{topic}.obey")
    command.process.terminate()

    await command.ended()
    assert {line["order"] for line in command.logged("finished")} == set(map(str, range(50)))
    assert sorted(line["worker"] for line in command.logged("router closed")) == [1, 2]
    assert warnings(command) == []


async def test_a_worker_that_is_killed_is_replaced(run):
    command = run("app:router", "--workers", 2)
    await command.said("router running", times=2)
    os.kill(pids(command)[1], signal.SIGKILL)
    await command.said("router running", times=3)
    command.process.send_signal(signal.SIGINT)

    [death] = (await command.ended()).logged("worker died")
    assert (death["worker"], death["status"]) == (2, -signal.SIGKILL)
    [warning] = warnings(command)
    assert "its own memory backend" in warning


async def test_a_worker_that_is_killed_while_it_starts_stops_no_other(run):
    command = run("app:router", "--workers", 2)
    await command.said("worker started", times=2)
    os.kill(pids(command)[1], signal.SIGKILL)
    await command.said("worker started", times=3)
    await command.said("router running", times=2)
    assert not command.logged("router closed")
    command.process.send_signal(signal.SIGINT)
    await command.ended()


async def test_workers_that_cannot_share_a_bots_spool_are_warned_of(run):
    with FakeTelegram() as telegram:
        command = run(
            "app:bot", "--workers", 2, env={"TOKEN": telegram.token, "API_URL": telegram.url}
        )
        await command.said("its own memory backend")
        command.process.terminate()
        await command.ended()


async def test_a_fatal_error_in_one_worker_stops_them_all(run):
    command = await run("app:doomed", "--workers", 2).ended(3)
    assert len(pids(command)) == len(command.logged("router closed")) == 2


async def test_a_mistake_is_reported_once(run):
    command = await run("app:absent", "--workers", 4).ended(2)
    assert command.err.count("has no 'absent'") == 1


async def test_a_signal_to_every_process_at_once_still_drains(
    run, redis_url, redis_bus, topic, tmp_path
):
    await redis_bus.publish(topic, Message("wait"))
    command = run("app:router", "--workers", 1, url=redis_url)
    await command.said("began")
    for pid in (command.process.pid, *pids(command)):
        os.kill(pid, signal.SIGTERM)
    await command.said("draining", times=2)
    (tmp_path / "go").touch()
    assert (await command.ended()).logged("finished")


async def test_a_log_that_has_lost_its_reader_spoils_no_drain(
    run, redis_url, redis_bus, topic, tmp_path
):
    await redis_bus.publish(topic, Message("wait"))
    reader, writer = os.pipe()
    command = run("app:router", "--workers", 1, url=redis_url, stderr=writer)
    os.close(writer)
    with os.fdopen(reader) as log:  # As in `2>&1 | jq`, where Ctrl-C ends jq first.
        assert any("began" in line for line in log)
    command.process.send_signal(signal.SIGINT)
    (tmp_path / "go").touch()

    await command.ended()
    await drained(redis_bus, topic, f"{topic}.obey")


async def test_a_second_signal_forces_the_workers(run, redis_url, redis_bus, topic):
    await redis_bus.publish(topic, Message("wait"))
    command = run("app:router", "--workers", 1, url=redis_url)
    await command.said("began")
    command.process.terminate()
    await command.said("draining")
    command.process.terminate()
    assert (await command.ended(1)).logged("forcing the close")


async def test_a_killed_supervisor_leaves_no_orphans(run):
    command = run("app:router", "--workers", 2)
    await command.said("router running", times=2)
    command.process.kill()
    assert len((await command.ended(-signal.SIGKILL)).logged("router closed")) == 2


async def test_reload_follows_edits_and_outlives_a_broken_one(
    run, redis_url, redis_bus, topic, tmp_path
):
    app = tmp_path / "app.py"
    source = app.read_text()
    command = run("app:router", "--reload", url=redis_url)
    await command.said("router running")
    app.write_text(source + "(")
    await command.said("SyntaxError")
    await command.said("waiting for a file to change")
    app.write_text(source.replace("first", "later"))
    await redis_bus.publish(topic, Message("hello"))
    await command.said("finished")
    command.process.send_signal(signal.SIGINT)

    assert [line["version"] for line in (await command.ended()).logged("began")] == ["later"]
