from tests.support.broker_fixtures import amqp_server, amqp_url, nats_server, nats_url  # noqa: F401
