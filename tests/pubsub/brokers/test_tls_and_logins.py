import subprocess
from contextlib import contextmanager

import anyio
import pytest

from headrace import BrokerError, Message
from headrace.pubsub import from_url
from tests.support import free_port, or_skip
from tests.support.nats_server import NatsServer
from tests.support.programs import provide
from tests.support.rabbitmq_server import RabbitServer

pytestmark = [pytest.mark.anyio, pytest.mark.broker]

LOGIN = "ada:p%40ss%2Fword"


@contextmanager
def rabbitmq(certificate, key):
    settings = [f"listeners.ssl.1 = 127.0.0.1:{(port := free_port())}"]
    settings += [f"ssl_options.certfile = {certificate}", f"ssl_options.keyfile = {key}"]
    with RabbitServer(*settings, "default_user = ada", "default_pass = p@ss/word"):
        yield f"amqps://{LOGIN}@127.0.0.1:{port}/?name=test"


@contextmanager
def nats(certificate, key):
    tls = f'tls {{ cert_file: "{certificate}", key_file: "{key}" }}'
    with NatsServer(tls, 'authorization { user: ada, password: "p@ss/word" }') as server:
        yield f"nats://{LOGIN}@127.0.0.1:{free_port()},127.0.0.1:{server.port}?tls=true"


@pytest.mark.parametrize("serve", [rabbitmq, nats])
async def test_the_certificate_and_the_password_are_both_checked(serve, tmp_path, caplog):
    certificate, key = tmp_path / "certificate.pem", tmp_path / "key.pem"
    command = "req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    openssl = provide("openssl", debian="openssl", conda="openssl")
    files = ["-keyout", key, "-out", certificate]
    await anyio.run_process([openssl, *command.split(), *files], stderr=subprocess.DEVNULL)

    with or_skip(), serve(certificate, key) as untrusted:
        url = f"{untrusted}&cafile={certificate}"
        async with from_url(url) as bus, bus.subscribe("t", group="g") as member:
            await bus.publish("t", Message("secret"))
            assert (await member.fetch(1))[0].payload == b"secret"

        wrong_password = url.replace("word", "wort")
        for bad, reason in [(untrusted, "certificate"), (wrong_password, "REFUSED|Authorization")]:
            async with from_url(bad) as bus:
                with pytest.raises(BrokerError, match=reason) as caught:
                    await bus.check_connection()
            assert "ss/wor" not in (shown := f"{caught.value} {caplog.text}")
            assert "2Fwor" not in shown


async def test_nats_takes_a_token():
    with or_skip(), NatsServer('authorization { token: "s3cret" }') as server:
        async with from_url(server.url.replace("//", "//s3cret@")) as bus:
            await bus.publish("t", Message())
            assert await bus.written("t") == 1
