"""The hardware and the versions that figures were measured on."""

import os
import platform
import re
import sqlite3
import subprocess
from collections.abc import Iterable, Iterator
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

from redis import Redis

from benchmarks.environments import PEERS, Redis8
from tests.go.program import version_of
from tests.support import BrokerUnavailable, RedisServer
from tests.support.postgres_server import program

_REDIS = {"redis-server": RedisServer, "redis-server 8": Redis8}


def hardware() -> str:
    model = re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text())
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / 2**30
    return (
        f"{model[1] if model else platform.machine()}, {os.cpu_count()} cores, {memory:.0f} GiB; "
        f"{platform.system()}; {platform.python_implementation()} {platform.python_version()}"
    )


def versions(packages: Iterable[str]) -> Iterator[str]:
    """Of those that can be had. Asking for a version installs what is missing."""
    for package in packages:
        with suppress(BrokerUnavailable):
            yield f"{package.split()[0]} {_version(package)}"


def _version(package: str) -> str:
    if package == "sqlite":
        return sqlite3.sqlite_version
    if package == "postgres":
        return subprocess.check_output([program("postgres"), "--version"], text=True).split()[2]
    if package == "go" or package.startswith("watermill"):
        return version_of(package)
    if package in PEERS:
        return PEERS[package]().version_of(package)
    if package in _REDIS:
        with _REDIS[package]() as server, Redis.from_url(server.url) as client:
            return client.info("server")["redis_version"]
    return version(package)
