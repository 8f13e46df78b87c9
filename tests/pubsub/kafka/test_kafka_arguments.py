import ssl
import subprocess
import sys
import traceback
from datetime import timedelta

import anyio
import pytest

from headrace import BrokerError, HeadraceError, Message, PublishError
from headrace.pubsub import from_url
from headrace.pubsub.kafka import KafkaPubSub


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("kafka://localhost", "localhost:9092"),
        ("kafka://a:1,b.example:2/", "a:1,b.example:2"),
        ("kafka://[::1]:9093?create_topics=true&partitions=3", "[::1]:9093"),
        ("kafka://a?group_instance_id=pod-1&linger_ms=5&key_hash=crc32", "a:9092"),
        ("kafka://ada:s3%40cret@a:1,b:2?security_protocol=SASL_SSL", "a:1,b:2"),
    ],
)
def test_a_url_names_the_servers_and_its_login_is_not_shown(url, shown):
    assert repr(from_url(url)) == f"<KafkaPubSub {shown}>"


@pytest.mark.parametrize(
    "url",
    [
        "kafka://",
        "kafka://ada:s3cret",
        "kafka://ada:s3cret/x@host",
        "kafka://ada:12?s3cret@host",
        "kafka://ada:s3cret#@host",
        "kafka://ada:s3cret@x@host",
        "kafka://s3cret@host",
        "kafka://ada:s3cret@host:99999",
        "kafka://host/s3cret",
        "kafka://host?password=s3cret",
        "kafka://host?create_topics=s3cret",
        "kafka://host?sasl_mechanism=s3cret",
    ],
)
def test_a_malformed_url_is_refused_without_being_quoted(url):
    with pytest.raises(HeadraceError) as raised:
        from_url(url)
    assert "s3cret" not in "".join(traceback.format_exception(raised.value))


@pytest.mark.parametrize(
    ("options", "advice"),
    [
        ({"bootstrap_servers": "kafka://host"}, "from_url"),
        ({"bootstrap_servers": []}, "host:port"),
        ({"bootstrap_servers": 9092}, "list of strings"),
        ({"session_timeout": 0}, "session_timeout"),
        ({"timeout": timedelta(0)}, "timeout"),
        ({"rebalance_grace": timedelta(seconds=-1)}, "rebalance_grace"),
        ({"partitions": 3}, "create_topics=True"),
        ({"create_topics": "no"}, "create_topics"),
        ({"key_hash": "md5"}, "'crc32'"),
        ({"compression": "zip"}, "'zstd'"),
        ({"acks": 1}, "no option 'acks'"),
        ({"enable_auto_commit": True}, "would break a promise"),
        ({"compression_type": "gzip"}, "use compression"),
        ({"lingering": 5}, "no option 'lingering'"),
        ({"linger_ms": "5"}, "linger_ms must be a whole number"),
        ({"group_instance_id": "pod 1"}, "group_instance_id may hold only"),
        ({"sasl_plain_username": "ada"}, "sasl_plain_password"),
        ({"sasl_mechanism": "OAUTHBEARER"}, "sasl_oauth_token_provider"),
        ({"security_protocol": "SSL", "sasl_plain_username": "ada"}, "would ignore the login"),
        (
            {
                "security_protocol": "PLAINTEXT",
                "ssl_context": ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT),
            },
            "would ignore ssl_context",
        ),
    ],
)
def test_a_wrong_argument_says_what_to_change(options, advice):
    with pytest.raises(HeadraceError, match=advice):
        KafkaPubSub(**{"bootstrap_servers": "127.0.0.1", **options})


@pytest.mark.anyio
async def test_a_topic_name_that_kafka_forbids_is_refused_at_once(bus):
    with pytest.raises(ValueError, match="'orders:new'"):
        bus.subscribe("orders:new")
    with pytest.raises(PublishError, match="'orders:new'") as raised:
        await bus.publish("orders:new", Message())
    assert raised.value.permanent


@pytest.mark.anyio
async def test_a_closed_backend_says_so(bus, topic):
    await bus.aclose()
    with pytest.raises(BrokerError, match="is closed"):
        await bus.publish(topic, Message())


@pytest.mark.anyio
async def test_every_duration_may_be_a_timedelta(connect, topic, group):
    durations = dict.fromkeys(["timeout", "session_timeout", "rebalance_grace"], timedelta(0, 9))
    async with connect(**durations) as bus, bus.subscribe(topic, group=group) as subscription:
        await bus.publish(topic, Message("1"))
        assert [message.payload for message in await subscription.fetch(1)] == [b"1"]


def test_trio_is_refused_with_the_reason(connect, topic):
    async def subscribe():
        async with connect().subscribe(topic):
            pass

    with pytest.raises(HeadraceError, match="asyncio only"):
        anyio.run(subscribe, backend="trio")


def test_a_missing_extra_is_named():
    code = "import sys; sys.modules['aiokafka'] = None; import headrace.pubsub.kafka"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "headrace[kafka]" in result.stderr
