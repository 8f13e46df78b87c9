"""A real Postgres, and a real PgBouncer to put before it."""

import os
import secrets
import shutil
import signal
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.parse import urlsplit

from tests.support.databases import connect
from tests.support.ports import free_port
from tests.support.programs import provide
from tests.support.server import Server
from tests.support.waiting import wait_until

# Neither program runs as root.
_AS_NOBODY = ["setpriv", "--reuid=nobody", "--regid=nogroup", "--clear-groups"]
_UNPRIVILEGED = _AS_NOBODY if os.geteuid() == 0 else []


class PostgresServer(Server):
    """Postgres on a free loopback port, with its default durability unless `settings` change it.

    The user `postgres` needs no password, and every other does.
    """

    ready_line = "ready to accept connections"

    def __init__(self, **settings: object) -> None:
        super().__init__()
        self.port = free_port()
        self.url = f"postgresql://postgres@127.0.0.1:{self.port}/postgres"
        self._settings = {
            "listen_addresses": "127.0.0.1",
            "port": self.port,
            "unix_socket_directories": "",
            "max_connections": 200,
            # The others are files or segments that a killed server would leave behind.
            "dynamic_shared_memory_type": "mmap",
            **settings,
        }

    def stop(self) -> None:
        if self._process:
            self.thaw()
            self._signal(signal.SIGINT)  # SIGTERM would wait for every client to leave.
        super().stop()

    def kill(self) -> None:
        """Crash: nothing is written on the way out, and the next start has to recover."""
        if self._process and self._process.poll() is None:
            # Each session leads a process group of its own, and SIGKILL would leave them running.
            self.thaw()
            self._signal(signal.SIGQUIT)
            self._process.wait()
        super().kill()

    def make_read_only(self) -> None:
        """Stay up and refuse writes, as the old primary does in a planned switchover."""
        self.run("ALTER SYSTEM SET default_transaction_read_only = on")
        self.run("SELECT pg_reload_conf()")
        wait_until(lambda: self.run("SHOW transaction_read_only") == [("on",)])

    def run(self, statement: str) -> list[tuple]:
        """A statement's rows, from a connection of its own."""
        with connect(self.url) as connection:
            cursor = connection.execute(statement)
            return cursor.fetchall() if cursor.description else []

    def _signal(self, number: signal.Signals) -> None:
        super()._signal(number)
        if self._process and number in (signal.SIGSTOP, signal.SIGCONT):
            listing = ["pgrep", "--parent", str(self._process.pid)]
            for child in subprocess.run(listing, capture_output=True).stdout.split():
                with suppress(ProcessLookupError):
                    os.kill(int(child), number)

    def _prepare(self) -> list[str]:
        data = self.directory / "data"
        if not data.exists():
            _hand_over(self.directory)
            options = ["-U", "postgres", "-E", "UTF8", "--no-locale", "--no-sync"]
            initdb = [*_UNPRIVILEGED, program("initdb"), *options, data]
            subprocess.run(initdb, check=True, capture_output=True, cwd=self.directory)
            (data / "pg_hba.conf").write_text(
                "host all postgres 127.0.0.1/32 trust\nhost all all 127.0.0.1/32 scram-sha-256\n"
                "host replication postgres 127.0.0.1/32 trust\n"
            )
        settings = [f"--{name}={value}" for name, value in self._settings.items()]
        return [*_UNPRIVILEGED, program("postgres"), "-D", str(data), *settings]


class PostgresStandby(PostgresServer):
    """A copy of `primary`, made at its first start, which follows it until it is promoted."""

    ready_line = "ready to accept read-only"

    def __init__(self, primary: PostgresServer, **settings: object) -> None:
        super().__init__(**settings)
        self._primary = primary

    def catch_up(self) -> None:
        """Wait until it has all that the primary has committed."""
        [(end,)] = self._primary.run("SELECT pg_current_wal_flush_lsn()::text")
        wait_until(lambda: self.run(f"SELECT pg_last_wal_replay_lsn() >= '{end}'")[0][0])

    def fall_behind(self) -> None:
        """Receive nothing more, so that a promotion loses what the primary commits from now on."""
        self.run("ALTER SYSTEM SET primary_conninfo = ''")
        self.run("SELECT pg_reload_conf()")
        wait_until(lambda: not self.run("SELECT 1 FROM pg_stat_wal_receiver"))

    def promote(self) -> None:
        """Become a primary, which may have a standby of its own."""
        self.run("SELECT pg_promote()")
        self.ready_line = PostgresServer.ready_line

    def _prepare(self) -> list[str]:
        if not (data := self.directory / "data").exists():
            _hand_over(self.directory)
            options = ["--write-recovery-conf", "--checkpoint=fast", "--no-sync", "--no-manifest"]
            backup = [program("pg_basebackup"), "-d", self._primary.url, "-D", data, *options]
            subprocess.run([*_UNPRIVILEGED, *backup], check=True, cwd=self.directory)
        return super()._prepare()


class PgBouncer(Server):
    """Pools by transaction, over so few sessions that its clients keep swapping them."""

    ready_line = "process up"

    def __init__(self, url: str) -> None:
        super().__init__()
        self._target, self.port = urlsplit(url), free_port()
        self.url = f"postgresql://{self._target.username}@127.0.0.1:{self.port}{self._target.path}"

    def _prepare(self) -> list[str]:
        target = self._target
        login = f"user={target.username}"
        login += f" password={target.password}" if target.password else ""
        (config := self.directory / "pgbouncer.ini").write_text(
            f"[databases]\n* = host={target.hostname} port={target.port} {login}\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {self.port}\nunix_socket_dir =\n"
            "auth_type = any\npool_mode = transaction\ndefault_pool_size = 3\n"
            "server_round_robin = 1\n"
        )
        _hand_over(self.directory)
        binary = provide("pgbouncer", debian="pgbouncer", conda=None, also_in="usr/sbin")
        return [*_UNPRIVILEGED, binary, str(config)]


@contextmanager
def shared_postgres() -> Iterator[str]:
    """A superuser's URL: $HEADRACE_POSTGRES_URL, else that of a fresh server that never syncs."""
    if url := os.environ.get("HEADRACE_POSTGRES_URL"):
        yield url
    else:
        with PostgresServer(fsync="off") as server:
            yield server.url


@contextmanager
def new_database(url: str, options: str = "") -> Iterator[str]:
    """The URL of an empty database on the same server, which lasts for the block."""
    import psycopg

    name = f"test_{secrets.token_hex(6)}"
    with psycopg.connect(url, autocommit=True) as admin:
        admin.execute(f"CREATE DATABASE {name} {options}")
        try:
            yield urlsplit(url)._replace(path=f"/{name}").geturl()
        finally:
            admin.execute(f"DROP DATABASE {name} WITH (FORCE)")


def program(name: str) -> str:
    """One of Postgres's programs: in $HEADRACE_POSTGRES_BIN, or else beside the server."""
    if not (folder := os.environ.get("HEADRACE_POSTGRES_BIN")):
        debians = "usr/lib/postgresql/*/bin"
        server = provide("postgres", debian="postgresql", conda="postgresql", also_in=debians)
        return str(Path(server).resolve().with_name(name))
    return str(Path(folder, name))


def _hand_over(directory: Path) -> None:
    if _UNPRIVILEGED:
        shutil.chown(directory, "nobody")
