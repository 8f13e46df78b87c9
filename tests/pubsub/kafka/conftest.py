import secrets

import pytest

from headrace.pubsub import from_url
from tests.support import KafkaBroker, or_skip
from tests.support.kafka_clients import OtherClients


@pytest.fixture
def group():
    """Groups span topics in Kafka, so tests that shared one would rebalance each other."""
    return f"group-{secrets.token_hex(6)}"


@pytest.fixture
def connect(kafka_url):
    """Makes backends on the shared broker. Short sessions mean quick heartbeats and rebalances."""
    return lambda **options: from_url(
        kafka_url, **{"create_topics": True, "session_timeout": 3.0, **options}
    )


@pytest.fixture
async def bus(connect):
    async with connect() as bus:
        yield bus


@pytest.fixture
async def others(kafka_url):
    async with OtherClients(kafka_url) as clients:
        yield clients


@pytest.fixture(scope="package")
def own_kafka():
    """A broker that tests may break, if they mend it. Its plain listener is behind a proxy."""
    settings = {
        "auto.create.topics.enable": "true",
        "offset.metadata.max.bytes": 1024,  # as on Azure Event Hubs
        "sasl.enabled.mechanisms": "PLAIN,SCRAM-SHA-512,OAUTHBEARER",
        "listener.name.sasl_plaintext.oauthbearer.sasl.jaas.config": (
            "org.apache.kafka.common.security.oauthbearer.OAuthBearerLoginModule required "
            'unsecuredLoginStringClaim_sub="broker";'
        ),
        "listener.name.sasl_plaintext.scram-sha-512.sasl.jaas.config": (
            "org.apache.kafka.common.security.scram.ScramLoginModule required;"
        ),
        "listener.name.sasl_plaintext.scram-sha-512.connections.max.reauth.ms": 1000,
    }
    with or_skip(), KafkaBroker.behind_proxy(settings) as broker:
        yield broker
