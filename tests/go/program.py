"""Building the Go program in `watermill/`, for these tests and for the benchmarks."""

import re
import shutil
import subprocess
from functools import cache
from pathlib import Path

from tests.support import BrokerUnavailable

_SOURCE = Path(__file__).with_name("watermill")
_BINARY = Path(__file__).parents[2] / "build" / "watermill"


class GoMissing(BrokerUnavailable):
    """Unlike a broker, Go is not installed for you."""


@cache
def built() -> str:
    """The program's path. The first build downloads its modules, and takes a minute or two."""
    if not shutil.which("go"):
        raise GoMissing("Go is not installed")
    subprocess.run(["go", "build", "-o", _BINARY], cwd=_SOURCE, check=True)
    return str(_BINARY)


def version_of(name: str) -> str:
    """Of "go", or of one of Watermill's modules, as it was built into the program."""
    listing = subprocess.check_output(["go", "version", "-m", built()], text=True)
    pattern = r": go(\S+)" if name == "go" else rf"/{name}(?:/v\d+)?\tv(\S+)"
    return re.search(pattern, listing)[1]
