"""A real Apache Kafka: one node in KRaft mode."""

import os
import ssl
import subprocess
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from typing import Self

import trustme
from cryptography.hazmat.primitives.serialization import (
    Encoding,
    NoEncryption,
    PrivateFormat,
    load_pem_private_key,
)

from tests.support.kafka_jars import java_with_kafka
from tests.support.ports import free_port
from tests.support.proxy import Proxy
from tests.support.server import Server

_CLUSTER_ID = "aGVhZHJhY2UtdGVzdGluZw"
_JVM_OPTIONS = [
    "-Xms256m",
    "-Xmx512m",
    # One collector thread and the quick compiler alone: a short start, and cores left for tests.
    "-XX:+UseSerialGC",
    "-XX:TieredStopAtLevel=1",
    "-XX:-UsePerfData",
    "-Djava.net.preferIPv4Stack=true",
    # Compression libraries unpack themselves there, and a killed broker would leave them behind.
    "-Djava.io.tmpdir=.",
    "-Dorg.slf4j.simpleLogger.showDateTime=true",
]
_SETTINGS = {
    "process.roles": "broker,controller",
    "node.id": 1,
    "log.dirs": "data",
    "controller.listener.names": "CONTROLLER",
    "auto.create.topics.enable": "false",
    # Internal topics that fit a single node.
    "offsets.topic.num.partitions": 1,
    "offsets.topic.replication.factor": 1,
    "transaction.state.log.num.partitions": 1,
    "transaction.state.log.replication.factor": 1,
    "transaction.state.log.min.isr": 1,
    # Quick rebalances and restarts. A broker is not let back in until its old session ends.
    "group.initial.rebalance.delay.ms": 0,
    "group.min.session.timeout.ms": 1000,
    "broker.heartbeat.interval.ms": 500,
    "broker.session.timeout.ms": 4000,
    # By default the log cleaner takes 128 MiB.
    "log.cleaner.dedupe.buffer.size": 4 * 2**20,
}


class KafkaBroker(Server):
    """Kafka on free loopback ports. It creates no topic unasked. `settings` override ours.

    There are three ways in: `bootstrap` (plain text), `sasl_bootstrap` (SASL/PLAIN, with
    `username` and `password`) and `ssl_bootstrap` (TLS, trusted through `ca_file`).
    """

    ready_line = "Kafka Server started"
    username = "headrace"
    password = "mill-wheel"
    proxy: Proxy

    def __init__(self, settings: Mapping[str, object] | None = None) -> None:
        super().__init__()
        self.port = free_port()
        self.bootstrap = f"127.0.0.1:{self.port}"
        self.sasl_bootstrap = f"127.0.0.1:{free_port()}"
        self.ssl_bootstrap = f"127.0.0.1:{free_port()}"
        self.url = f"kafka://{self.bootstrap}"
        self.ca_file = self.directory / "ca.pem"
        self._settings = {**_SETTINGS, **self._listeners(), **(settings or {})}

    @classmethod
    @contextmanager
    def behind_proxy(cls, settings: Mapping[str, object] | None = None) -> Iterator[Self]:
        """A running broker whose `url` leads through its `proxy`, as does all that it advertises.

        Clients go where a broker tells them to, so a proxy that it did not name would be bypassed.
        """
        broker = cls(settings)
        with Proxy(broker.port) as broker.proxy:
            detour = f"127.0.0.1:{broker.proxy.port}"
            listeners = str(broker._settings["advertised.listeners"])
            broker._settings["advertised.listeners"] = listeners.replace(
                f"{broker.bootstrap},", f"{detour},"
            )
            broker.bootstrap, broker.url = detour, f"kafka://{detour}"
            with broker:
                yield broker

    def companion(self) -> Self:
        """A second broker for this one's cluster. This one stays the only controller."""
        other = type(self)()
        listeners = str(other._settings["advertised.listeners"])
        own = {"listeners": listeners, "advertised.listeners": listeners}
        other._settings = self._settings | own | {"node.id": 2, "process.roles": "broker"}
        return other

    @classmethod
    @contextmanager
    def cluster(cls, size: int, settings: Mapping[str, object]) -> Iterator[list[Self]]:
        """Running brokers with the ids from 1 on, all of them controllers too."""
        brokers = [cls(settings) for _ in range(size)]
        voters = ",".join(
            str(broker._settings["controller.quorum.voters"]).replace("1@", f"{node}@")
            for node, broker in enumerate(brokers, 1)
        )
        with ExitStack() as stack:
            for node, broker in enumerate(brokers, 1):
                broker._settings |= {"node.id": node, "controller.quorum.voters": voters}
                stack.push(broker)
            with ThreadPoolExecutor(size) as threads:  # None is ready until most of them run.
                list(threads.map(cls.start, brokers))
            yield brokers

    def ssl_context(self) -> ssl.SSLContext:
        """For a client of `ssl_bootstrap`."""
        return ssl.create_default_context(cafile=self.ca_file)

    def _listeners(self) -> dict[str, str]:
        controller = f"127.0.0.1:{free_port()}"
        clients = (
            f"PLAINTEXT://{self.bootstrap},"
            f"SASL_PLAINTEXT://{self.sasl_bootstrap},"
            f"SSL://{self.ssl_bootstrap}"
        )
        return {
            "controller.quorum.voters": f"1@{controller}",
            "listeners": f"{clients},CONTROLLER://{controller}",
            "advertised.listeners": clients,
            "listener.security.protocol.map": (
                "PLAINTEXT:PLAINTEXT,SASL_PLAINTEXT:SASL_PLAINTEXT,SSL:SSL,CONTROLLER:PLAINTEXT"
            ),
            "sasl.enabled.mechanisms": "PLAIN",
            "listener.name.sasl_plaintext.plain.sasl.jaas.config": (
                "org.apache.kafka.common.security.plain.PlainLoginModule required "
                f'user_{self.username}="{self.password}";'
            ),
            "ssl.keystore.type": "PEM",
            "ssl.keystore.location": "broker.pem",
        }

    def _prepare(self) -> list[str]:
        java = [*java_with_kafka(), *_JVM_OPTIONS]
        if not (self.directory / "data").exists():
            self._issue_certificate()
            self._format(java)
        return [*java, "kafka.Kafka", "server.properties"]

    def _issue_certificate(self) -> None:
        authority = trustme.CA()
        authority.cert_pem.write_to_path(self.ca_file)
        leaf = authority.issue_cert("127.0.0.1")
        # Java reads keys only as PKCS #8, which is not what trustme writes.
        key = load_pem_private_key(leaf.private_key_pem.bytes(), password=None)
        pkcs8 = key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
        (self.directory / "broker.pem").write_bytes(pkcs8 + leaf.cert_chain_pems[0].bytes())

    def _format(self, java: list[str]) -> None:
        lines = (f"{name}={value}\n" for name, value in self._settings.items())
        (self.directory / "server.properties").write_text("".join(lines))
        tool = ["kafka.tools.StorageTool", "format", "-t", _CLUSTER_ID, "-c", "server.properties"]
        result = subprocess.run([*java, *tool], cwd=self.directory, capture_output=True, text=True)
        if result.returncode:
            raise RuntimeError(f"Kafka could not format its storage:\n{result.stderr[-4000:]}")


@contextmanager
def shared_kafka() -> Iterator[str]:
    """The URL of a Kafka that tests may share: $HEADRACE_KAFKA_URL, else a fresh broker's."""
    if url := os.environ.get("HEADRACE_KAFKA_URL"):
        yield url
    else:
        with KafkaBroker() as broker:
            yield broker.url
