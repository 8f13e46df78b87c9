"""`make brokers`: every broker to try the examples on, until Ctrl-C."""

import shlex
import signal
import sys
from contextlib import ExitStack, suppress

from tests.support import BrokerUnavailable, KafkaBroker, PostgresServer, RedisServer
from tests.support.nats_server import NatsServer
from tests.support.rabbitmq_server import RabbitServer

_BROKERS = {
    "REDIS": (RedisServer, ""),
    "POSTGRES": (PostgresServer, ""),
    "NATS": (NatsServer, ""),
    "AMQP": (RabbitServer, ""),
    "KAFKA": (KafkaBroker, "?create_topics=true"),
}


def main() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt), ExitStack() as running:
        print("# The first start of each downloads it.", flush=True)
        for name, (server, query) in _BROKERS.items():
            url = running.enter_context(server()).url
            print(f"export HEADRACE_{name}_URL={shlex.quote(url + query)}", flush=True)
        print("# Ctrl-C stops them and deletes their data.", flush=True)
        signal.pause()


if __name__ == "__main__":
    try:
        main()
    except BrokerUnavailable as reason:
        sys.exit(str(reason))
