"""Where a contender runs: this checkout, an earlier commit, or a peer's own virtual environment.

Each is set up on first use, and raises `BrokerUnavailable` where it cannot be had.
"""

import hashlib
import shutil
import subprocess
import sys
import tomllib
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from benchmarks import heap
from tests.support import RedisServer
from tests.support.programs import fetch, locked_cache, provide_release

ROOT = Path(__file__).parents[1]
BASELINE = "2ba05db"


@dataclass(frozen=True)
class Python:
    """An interpreter, and the folders that go ahead of its own packages."""

    program: str
    path: tuple[Path, ...] = (ROOT,)

    def version_of(self, package: str) -> str:
        script = f"from importlib.metadata import version; print(version({package!r}))"
        return subprocess.check_output([self.program, "-c", script], text=True).strip()


Environment = Callable[[], Python]


def current() -> Python:
    return Python(sys.executable)


@cache
def baseline() -> Python:
    """headrace as it was at `BASELINE`, on today's dependencies."""
    with locked_cache() as folder:
        home = folder / f"headrace-{BASELINE}"
        if not (home / "ready").exists():
            shutil.rmtree(home, ignore_errors=True)
            (source := home / "source").mkdir(parents=True)
            fetch("git", "-C", ROOT, "archive", "--output", home / "source.tar", BASELINE)
            fetch("tar", "-xf", home / "source.tar", "-C", source)
            project = tomllib.loads((source / "pyproject.toml").read_text())
            for package, part in project["tool"]["setuptools"]["package-dir"].items():
                shutil.copytree(source / part, home.joinpath("site", *package.split(".")))
            (home / "ready").touch()
    return Python(sys.executable, (home / "site", ROOT))


def _peer(*requirements: str, python: str | None = None) -> Environment:
    @cache
    def environment() -> Python:
        base = provide_release("python", python) if python else sys.executable
        packages, uv = [*requirements, *heap.PACKAGES], Path(sys.executable).with_name("uv")
        digest = hashlib.sha256(repr([python or sys.version, packages]).encode()).hexdigest()
        with locked_cache() as folder:
            home = folder / f"peer-{digest[:12]}"
            if not (home / "ready").exists():
                fetch(uv, "venv", "--clear", "--python", base, home)
                fetch(uv, "pip", "install", "--compile-bytecode", "--python", home, *packages)
                (home / "ready").touch()
        return Python(str(home / "bin" / "python"))

    return environment


_DJANGO = "django==5.2.*", "psycopg[binary]"

PEERS = {
    "ardiq": _peer("ardiq==1.2.0", python="3.12"),
    "arq": _peer("arq"),
    "celery": _peer("celery[redis]", "hiredis", *_DJANGO),
    "chasquimq": _peer("chasquimq==1.3.0"),
    "dbos": _peer("dbos==3.9.0"),
    "django-tasks-db": _peer("django-tasks-db", "django-tasks", *_DJANGO),
    "repid": _peer("repid[redis,nats,amqp]==2.1.4", "hiredis"),
}


class Redis8(RedisServer):
    """ChasquiMQ needs it. All who race against ChasquiMQ get the same."""

    def _prepare(self) -> list[str]:
        return [provide_release("redis-server", "8.8"), *super()._prepare()[1:]]
