"""SCRAM, tokens, and logins that expire."""

import hashlib
import logging
import struct

import anyio
import pytest
from aiokafka.abc import AbstractTokenProvider

from headrace import BrokerError, Message, Router
from headrace.pubsub import from_url
from headrace.pubsub.kafka import KafkaPubSub
from tests.support.waiting import drained, lines, until

pytestmark = pytest.mark.anyio

PASSWORD = "sluice-gate"


@pytest.fixture
async def scram_url(own_kafka):
    """Makes a user, whose logins last a second."""
    await add_scram_user(own_kafka.port, "ada", PASSWORD)
    options = "security_protocol=SASL_PLAINTEXT&sasl_mechanism=SCRAM-SHA-512&create_topics=true"
    url = f"kafka://ada:{PASSWORD}@{own_kafka.sasl_bootstrap}?{options}"

    async def is_known():
        async with from_url(url) as bus:
            try:
                await bus.check_connection()
            except BrokerError:
                return False
        return True

    await until(is_known)
    return url


async def add_scram_user(port, name, password):
    """Sends AlterUserScramCredentials, which aiokafka lacks."""

    def compact(data):
        return bytes([len(data) + 1]) + data

    salt, iterations, sha_512, no_tags = b"salt", 4096, 2, b"\0"
    salted = hashlib.pbkdf2_hmac("sha512", password.encode(), salt, iterations)
    header = struct.pack(">hhih", 51, 0, 1, -1) + no_tags
    user = compact(name.encode()) + struct.pack(">bi", sha_512, iterations)
    no_deletions, one_addition = b"\1", b"\2"
    body = no_deletions + one_addition + user + compact(salt) + compact(salted) + no_tags * 2
    async with await anyio.connect_tcp("127.0.0.1", port) as stream:
        await stream.send(struct.pack(">i", len(header + body)) + header + body)
        await stream.receive()


async def test_scram_works_and_the_password_reaches_no_log(scram_url, topic, logs, caplog):
    caplog.set_level(logging.DEBUG)
    async with from_url(scram_url) as bus:
        await bus.publish(topic, Message())
    async with from_url(scram_url.replace(PASSWORD, f"not-{PASSWORD}")) as bus:
        with pytest.raises(BrokerError, match="check the user name and password"):
            await bus.check_connection()
    assert PASSWORD not in f"{caplog.text} {logs}"


async def test_a_login_that_expires_is_renewed_unnoticed(scram_url, topic, group, logs):
    router, seen = Router("r", bus := from_url(scram_url)), []

    @router.handler("h", topic=topic, group=group)
    async def handle(number: int) -> None:
        seen.append(number)

    async with router:
        for number in range(3):
            await anyio.sleep(1.1)
            await bus.check_connection()
            await bus.publish(topic, Message.of(number))
            await drained(bus, topic, group)
    assert seen == [0, 1, 2]
    assert not lines(logs, "failed")


async def test_a_token_provider_that_fails_is_an_outage_like_any_other(own_kafka):
    class Tokens(AbstractTokenProvider):
        outages = 1

        async def token(self):
            if self.outages:
                self.outages -= 1
                raise RuntimeError("no tokens today")
            return "eyJhbGciOiJub25lIn0.eyJzdWIiOiJhZGEiLCJleHAiOjk5OTk5OTk5OTl9."  # unsigned

    login = {"sasl_mechanism": "OAUTHBEARER", "sasl_oauth_token_provider": Tokens()}
    async with KafkaPubSub(
        own_kafka.sasl_bootstrap, security_protocol="SASL_PLAINTEXT", **login
    ) as bus:
        with pytest.raises(BrokerError, match=r"could not log in.*no tokens today"):
            await bus.check_connection()
        await bus.check_connection()


@pytest.mark.parametrize("way", ["url", "arguments", "scram"])
async def test_a_login_turns_on_tls(way):
    async def note(stream):
        async with stream:
            first_bytes.append(await stream.receive())

    first_bytes = []
    listener = await anyio.create_tcp_listener(local_host="127.0.0.1")
    server = f"127.0.0.1:{listener.extra(anyio.abc.SocketAttribute.local_port)}"
    buses = {
        "url": from_url(f"kafka://ada:{PASSWORD}@{server}"),
        "arguments": KafkaPubSub(server, sasl_plain_username="ada", sasl_plain_password=PASSWORD),
        "scram": from_url(f"kafka://ada:{PASSWORD}@{server}?sasl_mechanism=SCRAM-SHA-256"),
    }
    async with listener, buses[way] as bus, anyio.create_task_group() as tasks:
        tasks.start_soon(listener.serve, note)
        with pytest.raises(BrokerError, match="security_protocol SASL_SSL"):
            await bus.check_connection()
        tasks.cancel_scope.cancel()
    assert {data[:2] for data in first_bytes} == {b"\x16\x03"}  # a TLS handshake
