"""The assistant as three processes, against a Telegram that enforces its limits."""

import subprocess
import sys
from collections import defaultdict
from itertools import count
from pathlib import Path

import pytest

from headrace.pubsub.telegram.testing import FakeTelegram
from tests.support.waiting import until

pytestmark = pytest.mark.anyio

PATIENCE = 60


@pytest.fixture
def telegram():
    with FakeTelegram(flood_control=True) as telegram:
        yield telegram


@pytest.fixture(params=["redis", "postgres"])
def url(request):
    if request.param == "redis":
        return request.getfixturevalue("own_redis").url
    return request.getfixturevalue("postgres_url")


@pytest.fixture
def start(telegram, url, tmp_path):
    command = [sys.executable, "-m", "tests.examples.assistant_replica"]
    command, started = [*command, telegram.token, telegram.url, url, tmp_path], []
    (tmp_path / "bills").touch()

    async def start():
        started.append(process := subprocess.Popen(command, cwd=Path(__file__).parents[2]))
        await until((tmp_path / f"running-{process.pid}").exists, PATIENCE)
        return process

    yield start
    for process in started:
        process.kill()
        process.wait()


async def test_a_kill_and_a_rolling_deploy_bill_no_finished_step_twice_and_earn_no_429(
    telegram, start, tmp_path
):
    chats, awaited = count(1), []

    def bills():
        """For each request, who was billed for what, in order."""
        found = defaultdict(list)
        for line in (tmp_path / "bills").read_text().split("\n")[:-1]:
            pid, service, request = line.split()
            found[request].append((int(pid), service))
        return found

    def ask(users):
        """Each gets three results at about one time, and mostly from different replicas."""
        for chat in [next(chats) for _ in range(users)]:
            telegram.upload(chat, b"voice-%d" % chat, kind="voice")
            telegram.say(chat, f"/batch batch-{chat}")
            telegram.say(chat, f"a question of some length, text-{chat}")
            awaited.extend((chat, f"{kind}-{chat}") for kind in ("voice", "batch", "text"))

    def all_are_billed():
        return len(bills()) == len(awaited)

    def is_between_stages():
        stages = [(victim.pid, "transcribe"), (victim.pid, "complete")]
        if stages not in bills().values() and all_are_billed():
            ask(2)  # So far the others have taken them all.
        return stages in bills().values()

    victim = await start()  # The first one polls.
    (tmp_path / f"hang-{victim.pid}").touch()
    replicas = [await start(), await start()]
    ask(4)
    await until(is_between_stages, PATIENCE)
    victim.kill()
    replicas.append(await start())
    await until(all_are_billed, PATIENCE)

    for old in list(replicas):
        ask(4)
        await until(lambda: len(bills()) > len(awaited) - 6, PATIENCE)
        old.terminate()
        replicas.append(await start())
        await until(lambda old=old: old.poll() is not None, PATIENCE)
        assert old.returncode == 0
    for chat, request in awaited:
        await telegram.wait_for(chat, request, timeout=PATIENCE)

    expected = {"voice": ["transcribe", "complete"], "batch": ["batch"], "text": ["complete"]}
    for request, billed in bills().items():
        # Only the last step that the killed process began for a request may be unfinished.
        begun = [bill for bill in billed if bill[0] == victim.pid]
        services = expected[request.partition("-")[0]]
        repeated = services[: len(begun)] + services[len(begun) - 1 :] if begun else services
        assert [service for _, service in billed] in (services, repeated), (request, billed)
    assert 429 not in {call.status for call in telegram.calls("sendMessage")}

    telegram.say(chat := next(chats), "word " * 800)
    await until(lambda: telegram.draft(chat), PATIENCE)
    telegram.press_stop(chat)
    assert len(await telegram.wait_for(chat, "You")) < 2000
    telegram.say(chat := next(chats), "word " * 800)
    await until(lambda: telegram.draft(chat), PATIENCE)
    telegram.say(chat, "/stop")
    assert len(await telegram.wait_for(chat, "You")) < 2000
