"""Where a plugin listens."""

from collections.abc import Iterator
from contextlib import contextmanager

from headrace import ArgumentError, HeadraceError
from headrace.lowlevel import check_count, check_name

LOOPBACK = "127.0.0.1"
_HIGHEST_PORT = 65535


def check_address(host: str, port: int | None) -> None:
    """Require a host, and a port or None."""
    check_name("host", host)
    if port is not None and check_count("port", port) > _HIGHEST_PORT:
        raise ArgumentError(f"port must be {_HIGHEST_PORT} or less, not {port}")


@contextmanager
def binding(plugin: str, host: str, port: int) -> Iterator[None]:
    """Turn a failure to listen into an error that names the plugin and the address."""
    try:
        yield
    except OSError as error:
        raise HeadraceError(
            f"{plugin} cannot listen on {host}:{port} ({error}): choose another port or host"
        ) from error
