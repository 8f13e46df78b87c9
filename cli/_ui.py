"""`headrace ui`: serving the page to whoever has the printed link."""

import ipaddress
import secrets
import socket
from contextlib import suppress
from typing import Literal

import click

from headrace import HeadraceError
from headrace.admin import Admin
from headrace.cli import _flags
from headrace.cli._broker import with_admin
from headrace.cli._exit import note
from headrace.lowlevel import needs_extra


@click.command()
@_flags.url
@click.option(
    "--port", type=click.IntRange(0, 65535), default=8765, show_default=True, help="0 picks one."
)
@click.option("--host", default="127.0.0.1", show_default=True, help="The address to listen on.")
@click.option("--read-only", is_flag=True, help="Refuse every action.")
@_flags.store
@_flags.codec
@with_admin
async def ui(admin: Admin, port: int, host: str, read_only: bool) -> None:
    """Serve the web page, and print the link that opens it."""
    with needs_extra("ui"):
        import uvicorn
        from starlette.requests import Request
        from starlette.routing import Mount, Router

    # It is in the path, since a browser would send a cookie to every other port of this host too.
    token = secrets.token_urlsafe(24)

    def authorize(request: Request) -> Literal["read", "write"] | None:
        has_token = secrets.compare_digest(ascii(request.path_params["token"]), ascii(token))
        if has_token and _is_ours(request.headers.get("host", ""), host):
            return "read" if read_only else "write"
        return None

    app = Router([Mount("/{token}", admin.app(authorize=authorize))])
    config = uvicorn.Config(
        app, log_config=None, access_log=False, lifespan="off", proxy_headers=False, ws="none"
    )
    with _listening(host, port) as listener:
        address, port = listener.getsockname()[:2]
        if not ipaddress.ip_address(address).is_loopback:
            note("Other machines can reach this page, and its link travels unencrypted.")
        shown = "localhost" if ipaddress.ip_address(address).is_unspecified else host
        print(f"http://{f'[{shown}]' if ':' in shown else shown}:{port}/{token}/", flush=True)
        await uvicorn.Server(config).serve([listener])


def _listening(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family)
    except OSError as error:
        raise HeadraceError(
            f"cannot listen on {host}:{port}: {error.strerror}; see --port and --host"
        ) from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Or each page waits 40 ms.
    return listener


def _is_ours(header: str, host: str) -> bool:
    """Another site can point its own name at this address, but cannot be an address itself."""
    name = header[1:].partition("]")[0] if header.startswith("[") else header.partition(":")[0]
    with suppress(ValueError):
        ipaddress.ip_address(name)
        return True
    return name.lower() in ("localhost", host.lower())
