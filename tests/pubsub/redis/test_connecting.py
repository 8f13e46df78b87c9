"""URLs, clients, logins and outages."""

import asyncio
import traceback

import anyio
import pytest
import redis
import redis.asyncio
import trustme

from headrace import BrokerError, HeadraceError, Message, PublishError, Router
from headrace.pubsub import from_url
from headrace.pubsub.memory import MemoryPubSub
from headrace.pubsub.redis import RedisPubSub
from headrace.pubsub.redis._scripts import lua
from tests.support.availability import or_skip
from tests.support.messages import numbered, numbers
from tests.support.ports import free_port
from tests.support.redis_server import RedisServer
from tests.support.waiting import drained, lines, until

pytestmark = pytest.mark.anyio

PASSWORD = "hunter2/@#"


async def ignore(message): ...


async def round_trip(bus, topic):
    async with bus, bus.subscribe(topic, group="g") as subscription:
        await bus.publish(topic, Message(b"\xff", metadata={"a": "b"}))
        (message,) = await subscription.fetch(1)
        await subscription.commit([message])
        assert (message.payload, message.metadata) == (b"\xff", {"a": "b"})
        assert (await bus.backlog(topic, "g")).pending == 0


async def test_a_url_may_name_a_password_a_unix_socket_or_tls(tmp_path):
    authority, port = trustme.CA(), free_port()
    authority.cert_pem.write_to_path(ca := tmp_path / "ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(
        pem := tmp_path / "server.pem"
    )
    tls = ("--tls-port", port, "--tls-cert-file", pem, "--tls-key-file", pem)
    extra = (*tls, "--tls-auth-clients", "no", "--unixsocket", "redis.sock")
    with or_skip(), RedisServer(*extra, password=PASSWORD) as server:
        login = server.url.removeprefix("redis://").rpartition("@")[0]
        await round_trip(from_url(f"{server.url}/3"), "a")
        await round_trip(from_url(f"unix://{login}@{server.directory}/redis.sock"), "b")
        await round_trip(from_url(f"rediss://{login}@127.0.0.1:{port}?ssl_ca_certs={ca}"), "c")
        with pytest.raises(BrokerError, match="certificate"):
            await round_trip(from_url(f"rediss://{login}@127.0.0.1:{port}"), "d")


@pytest.mark.parametrize(
    "options",
    [{"decode_responses": True}, {"protocol": 2}, {"protocol": 3}, {"max_connections": 1}],
)
async def test_any_client_works_and_stays_open(redis_url, topic, options):
    async with redis.asyncio.from_url(redis_url, **options) as client:
        await round_trip(RedisPubSub(client), topic)
        assert await client.xlen(topic) == 1


@pytest.mark.parametrize(
    "wrong",
    [
        "localhost:6379",
        "redis://127.0.0.1/orders",
        "redis://:hunter2@127.0.0.1:port",
        "redis://user:hunter2#x@127.0.0.1",
        "redis://hunter2:123/x@127.0.0.1",
        "redis://:hunter2@127.0.0.1?no_such_option=1",
        redis.Redis("127.0.0.1"),
    ],
)
def test_a_bad_url_or_client_is_refused_without_being_quoted(wrong):
    with pytest.raises(HeadraceError, match="URL") as caught:
        RedisPubSub(wrong)
    assert "hunter2" not in "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("redis://hunter2#word@127.0.0.1", "%23"),
        ("redis://hunter2?word@127.0.0.1", "%3F"),
        ("redis://hunter2/word@127.0.0.1", "%2F"),
        ("redis://word?hunter2=x@127.0.0.1", "%3F"),
        ("redis://:word@hunter2#x@127.0.0.1", "%23"),
        ("unix://hunter2#word@/redis.sock", "%23"),
        ("unix://word/hunter2@/redis.sock", "%2F"),
        ("redis://127.0.0.1?password=word&hunter2=x", "%26"),
        ("rediss://:hunter2@127.0.0.1?ssl_cert_reqs=CERT_NONE", "ssl_cert_reqs: write none, opt"),
        ("redis://:hunter2@127.0.0.1?ssl_cert_reqs=none", "must begin with rediss://"),
        ("redis://:hunter2@127.0.0.1?db=1&socket_timeout=hunter2", "bad value .socket_timeout.:"),
        ("redis://:hunter2@127.0.0.1/orders", "no database number"),
    ],
)
def test_a_bad_url_is_refused_with_its_cause_and_without_its_secret(url, cause):
    with pytest.raises(HeadraceError, match=cause) as caught:
        RedisPubSub(url)
    assert "hunter2" not in "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize("url", ["redis://127.0.0.1?password=a@b", "unix:///run/redis@a.sock"])
def test_an_at_sign_may_be_in_an_option_or_a_file_name(url):
    RedisPubSub(url)


@pytest.mark.parametrize("role", ["subscriber", "publisher"])
@pytest.mark.parametrize("fault", ["cannot be reached", "refused the login", "did not answer"])
async def test_a_bad_start_names_the_address_and_never_the_password(logs, role, fault):
    with or_skip(), RedisServer(password="right") as server:
        if fault == "cannot be reached":
            server.kill()
        elif fault == "did not answer":
            server.freeze()
        timeout = 0.2 if fault == "did not answer" else 10
        bus = RedisPubSub(server.url.replace("right", "hunter2"), timeout=timeout)
        router = Router("r", MemoryPubSub())
        router.add_handler("h", ignore, topic="t", **{role: bus})
        with pytest.raises(BrokerError, match=f"127.0.0.1:{server.port} {fault}") as caught:
            await router.run()
    assert "hunter2" not in f"{traceback.format_exception(caught.value)} {logs} {bus!r}"


async def test_a_key_that_is_not_a_stream_is_a_clear_error(bus, client, topic, service):
    await client.set(topic, "text")
    with pytest.raises(PublishError, match=f"{topic}.*WRONGTYPE"):
        await bus.publish(topic, Message())
    with pytest.raises(BrokerError, match="WRONGTYPE"):
        await service(bus, ignore).run()


async def test_200_handlers_run_on_one_backend(bus, topic):
    router = Router(topic, bus)
    handlers = [router.add_handler(str(n), ignore, topic=topic) for n in range(200)]
    async with router:
        await bus.publish(topic, *numbered(5))
        await until(lambda: all(handler.stats().acked == 5 for handler in handlers))


async def test_idling_is_no_error_but_a_frozen_server_is_noticed(own_redis, topic, service, logs):
    client = redis.asyncio.from_url(own_redis.url, socket_timeout=0.1)
    async with RedisPubSub(client, lease=4, timeout=0.5) as bus, service(bus, ignore) as router:
        handler = router.handlers["h"]
        await anyio.sleep(1.2)
        assert (handler.state, lines(logs, "failed")) == ("running", [])
        own_redis.freeze()
        await until(lambda: handler.state == "reconnecting")
        with pytest.raises(PublishError, match="did not answer") as caught:
            await bus.publish(topic, *numbered(2))
        assert numbers(caught.value.unsent) == [0, 1]
        own_redis.thaw()
        await until(lambda: handler.state == "running")


async def test_the_first_publish_after_a_restart_works(own_redis, topic):
    async with RedisPubSub(own_redis.url) as bus:
        await bus.publish(topic, Message())
        own_redis.kill()
        await anyio.to_thread.run_sync(own_redis.start)
        await bus.publish(topic, Message())
    assert redis.from_url(own_redis.url).xlen(topic) == 2


@pytest.mark.parametrize("command", [b"XREADGROUP", lua("ack_lanes").encode()], ids=["read", "ack"])
async def test_a_lost_reply_leaves_nothing_pending_and_nothing_out_of_order(
    proxy, own_redis, topic, service, command
):
    seen = []

    async def func(number: int):
        seen.append(number)

    retrying = redis.asyncio.Redis(host="127.0.0.1", port=proxy.port)
    async with RedisPubSub(own_redis.url) as direct, RedisPubSub(retrying, lease=600) as bus:
        await direct.publish(topic, *numbered(100, keys=1))
        dropped = proxy.drop_reply_to(command)
        async with service(bus, func):
            await drained(direct, topic, "g")
    assert dropped.is_set()
    assert seen == list(range(100))


async def test_a_publish_whose_reply_is_lost_says_so_and_is_not_repeated(proxy, own_redis, topic):
    async with RedisPubSub(redis.asyncio.Redis(host="127.0.0.1", port=proxy.port)) as bus:
        await bus.publish(topic, Message())
        proxy.drop_reply_to(b"unconfirmed")
        with pytest.raises(PublishError) as caught:
            await bus.publish(topic, message := Message("unconfirmed"))
    assert (caught.value.unsent, caught.value.permanent) == ([message], False)
    assert redis.from_url(own_redis.url).xlen(topic) == 2


async def test_cancelling_one_publish_fails_none_that_travel_with_it(bus, client, topic):
    calls = [asyncio.ensure_future(bus.publish(topic, message)) for message in numbered(10)]
    await asyncio.sleep(0)
    await asyncio.sleep(0)
    calls[0].cancel()
    await asyncio.gather(*calls[1:])
    stored = [int(fields[b"payload"]) for _, fields in await client.xrange(topic)]
    assert stored[-9:] == list(range(1, 10))


async def test_a_huge_publish_is_stored_in_order(bus, client, topic):
    await bus.publish(topic, *numbered(9000), Message(bytes(5 * 2**20)))
    stored = [fields[b"payload"] for _, fields in await client.xrange(topic)]
    assert ([*map(int, stored[:-1])], len(stored[-1])) == (list(range(9000)), 5 * 2**20)


async def test_a_full_redis_refuses_a_publish_but_can_still_be_drained(own_redis, topic, service):
    async with RedisPubSub(own_redis.url) as bus, service(bus, ignore) as router:
        router.handlers["h"].pause()
        await bus.publish(topic, *numbered(3000))
        redis.from_url(own_redis.url).config_set("maxmemory", 1)
        with pytest.raises(PublishError, match=r"OOM|maxmemory"):
            await bus.publish(topic, Message())
        router.handlers["h"].resume()
        await until(lambda: router.handlers["h"].stats().acked == 3000)


async def test_a_server_that_echoes_the_login_does_not_leak_it():
    with or_skip(), RedisServer("--rename-command", "HELLO", "", password="hunter2") as server:
        with pytest.raises(BrokerError, match=r"HELLO|refused the login") as caught:
            await RedisPubSub(f"{server.url}?protocol=3").publish("t", Message())
    assert "hunter2" not in "".join(traceback.format_exception(caught.value))


def test_one_backend_serves_one_event_loop_after_another(redis_url, topic):
    bus = RedisPubSub(redis_url)
    for _ in range(2):
        asyncio.run(bus.publish(topic, Message()))
    assert redis.from_url(redis_url).xlen(topic) == 2
