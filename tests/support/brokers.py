"""`make brokers`: Redis, Postgres and Kafka to try the examples on, until Ctrl-C."""

import signal
import sys
from contextlib import suppress

from tests.support import BrokerUnavailable, KafkaBroker, PostgresServer, RedisServer


def main() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt), RedisServer() as redis, PostgresServer() as postgres:
        print(f"export HEADRACE_REDIS_URL={redis.url}", flush=True)
        print(f"export HEADRACE_POSTGRES_URL={postgres.url}")
        print("# Starting Kafka. The first time, this downloads it.", flush=True)
        with KafkaBroker() as kafka:
            print(f"export HEADRACE_KAFKA_URL='{kafka.url}?create_topics=true'")
            print("# Ctrl-C stops them and deletes their data.", flush=True)
            signal.pause()


if __name__ == "__main__":
    try:
        main()
    except BrokerUnavailable as reason:
        sys.exit(str(reason))
