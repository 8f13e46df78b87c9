"""Find the programs that brokers need, and install those that are missing."""

import fcntl
import os
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tests.support.availability import BrokerUnavailable


@contextmanager
def locked_cache() -> Iterator[Path]:
    """The download cache, held by one process at a time: parallel test workers race to fill it."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "headrace"
    cache.mkdir(parents=True, exist_ok=True)
    with (cache / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield cache


def provide(program: str, *, debian: str, conda: str | None, also_in: str = "") -> str:
    """The path of `program`. If it is missing, one of the named packages is installed first.

    `also_in` is a pattern for folders off the PATH in which Debian's package may put it.
    """

    def find(*folders: Path) -> str | None:
        others = sorted(Path("/").glob(also_in), reverse=True) if also_in else []
        search = [*os.get_exec_path(), *map(str, [*others, *folders])]
        return shutil.which(program, path=os.pathsep.join(search))

    if path := find():
        return path
    with locked_cache() as cache:
        prefix = cache / program
        installers = _installers(debian, conda, prefix)
        failures = []
        while not (path := find(prefix / "bin")):
            if not (installer := next(installers, None)):
                advice = f"{program} is missing: install {debian} (Debian)"
                advice += f" or {conda} (conda-forge)" if conda else ""
                raise BrokerUnavailable("\n".join([advice, *failures]))
            try:
                fetch(*installer)
            except BrokerUnavailable as failure:
                failures.append(str(failure))
        return path


def provide_release(program: str, version: str) -> str:
    """The path of `program` in one release of the conda-forge package that has its name."""
    with locked_cache() as cache:
        prefix = cache / f"{program}-{version}"
        if not (path := prefix / "bin" / program).exists():
            if not (installer := next(_conda_installers(f"{program}={version}", prefix), None)):
                raise BrokerUnavailable(f"{program} {version} needs micromamba or conda")
            fetch(*installer)
        return str(path)


def fetch(*command: str | Path, **environment: str) -> None:
    """Run a command that downloads something. If it fails, the broker is unavailable."""
    result = subprocess.run(
        command,
        env=os.environ | {"DEBIAN_FRONTEND": "noninteractive"} | environment,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    if result.returncode:
        raise BrokerUnavailable(f"{command[0]} failed:\n{result.stdout[-2000:]}")


def _installers(debian: str, conda: str | None, prefix: Path) -> Iterator[list[str]]:
    """The commands to try, in order, until the program appears."""
    if os.geteuid() == 0 and shutil.which("apt-get"):
        yield ["apt-get", "update"]
        yield ["apt-get", "install", "--yes", "--no-install-recommends", debian]
    if conda is not None:
        yield from _conda_installers(conda, prefix)


def _conda_installers(conda: str, prefix: Path) -> Iterator[list[str]]:
    for tool in filter(shutil.which, ["micromamba", "conda"]):
        channel = ["--override-channels", "--channel", "conda-forge"]
        yield [tool, "create", "--yes", "--prefix", str(prefix), *channel, conda]
