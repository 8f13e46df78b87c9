import signal
import socket
import subprocess
import sys
import time

import pytest
import redis
import trustme

from tests.support import BrokerUnavailable, RedisServer, free_port, or_skip, shared_redis


@pytest.fixture
def server():
    with or_skip(), RedisServer() as server:
        yield server


@pytest.mark.parametrize("end", [RedisServer.stop, RedisServer.kill])
@pytest.mark.parametrize(
    ("args", "kept"), [((), None), (("--appendonly", "yes", "--appendfsync", "always"), b"1")]
)
def test_data_survives_a_restart_only_when_asked_to(end, args, kept):
    with or_skip(), RedisServer(*args) as server, redis.from_url(server.url) as client:
        client.set("a", 1)
        end(server)
        server.start()
        assert client.get("a") == kept
    assert not server.directory.exists()


def test_a_frozen_server_answers_once_thawed(server):
    with redis.from_url(server.url, socket_timeout=0.2) as client:
        server.freeze()
        with pytest.raises(redis.TimeoutError):
            client.ping()
        server.thaw()
    with redis.from_url(server.url) as client:
        assert client.ping()


def test_the_url_carries_the_password():
    with or_skip(), RedisServer(password="p@ss/w rd") as server:
        with redis.from_url(server.url) as client:
            assert client.ping()
        with pytest.raises(redis.AuthenticationError):
            redis.from_url(f"redis://127.0.0.1:{server.port}").ping()


def test_it_serves_a_unix_socket_and_tls(tmp_path):
    authority, port = trustme.CA(), free_port()
    ca, pem = tmp_path / "ca.pem", tmp_path / "server.pem"
    authority.cert_pem.write_to_path(ca)
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    args = [
        *("--port", 0, "--unixsocket", "redis.sock", "--tls-port", port),
        *("--tls-cert-file", pem, "--tls-key-file", pem, "--tls-auth-clients", "no"),
    ]
    with or_skip(), RedisServer(*args) as server:
        unix = f"unix://{server.directory}/redis.sock"
        for url in (unix, f"rediss://127.0.0.1:{port}?ssl_ca_certs={ca}"):
            with redis.from_url(url) as client:
                assert client.ping()


@pytest.mark.usefixtures("server")
def test_a_failed_start_shows_the_log():
    with (
        pytest.raises(RuntimeError, match="no-such-option"),
        RedisServer("--no-such-option", "yes"),
    ):
        pass


@pytest.mark.usefixtures("server")
@pytest.mark.parametrize("action", ["pass", "server.freeze()"])
def test_it_dies_with_a_killed_test_run(action, pytestconfig, tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    script = f"""
import os, tests.support
with tests.support.RedisServer() as server:
    {action}
    print(server.port, flush=True)
    os.kill(os.getpid(), 9)
"""
    command = [sys.executable, "-c", script]
    run = subprocess.run(command, cwd=pytestconfig.rootpath, stdout=subprocess.PIPE)
    assert run.returncode == -signal.SIGKILL
    deadline = time.monotonic() + 10
    while is_listening(int(run.stdout)):
        assert time.monotonic() < deadline
        time.sleep(0.05)


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def test_a_redis_named_in_the_environment_is_used(server, monkeypatch):
    monkeypatch.setenv("HEADRACE_REDIS_URL", server.url)
    with shared_redis() as url:
        assert url == server.url


@pytest.mark.parametrize(
    ("ci", "outcome"), [("", pytest.skip.Exception), ("true", pytest.fail.Exception)]
)
def test_a_missing_binary_skips_except_in_ci(ci, outcome, monkeypatch, tmp_path):
    monkeypatch.setenv("CI", ci)
    monkeypatch.setenv("HEADRACE_REDIS_SERVER", str(tmp_path / "absent"))
    with pytest.raises(outcome, match="HEADRACE_REDIS_SERVER"), or_skip(), RedisServer():
        pass


def test_with_no_installer_the_error_says_what_to_install(monkeypatch, tmp_path):
    monkeypatch.delenv("HEADRACE_REDIS_SERVER", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    with pytest.raises(BrokerUnavailable, match="install redis-server"), RedisServer():
        pass
