"""From a URL or a client to the settings for connections."""

from collections.abc import Callable
from typing import Any
from urllib.parse import urlsplit

import redis.asyncio as redis
from redis.exceptions import RedisError

from headrace import ArgumentError, ArgumentTypeError
from headrace.pubsub._connections import splits_login
from headrace.pubsub.redis._node import Endpoint

Client = redis.Redis | redis.RedisCluster

_LOGIN_SETTINGS = ("connection_class", "credential_provider", "username", "password", "client_name")
_URL_FORMS = (
    "write redis://[user:password@]host[:port][/db], the same with rediss://, or "
    "unix://[user:password@]/path"
)


def pools_of(url_or_client: object) -> list[redis.ConnectionPool]:
    """A pool for each address that was given. Pools serve only as factories of connections."""
    if isinstance(url_or_client, str):
        return [_pool_for_url(url_or_client)]
    if isinstance(url_or_client, redis.Redis):
        return [url_or_client.connection_pool]
    if isinstance(url_or_client, redis.RedisCluster):
        settings = _login_of(url_or_client.get_connection_kwargs())
        nodes = url_or_client.nodes_manager.startup_nodes.values()
        return [redis.ConnectionPool(host=n.host, port=n.port, **settings) for n in nodes]
    kind = type(url_or_client)
    raise ArgumentTypeError(
        "expected a URL, a redis.asyncio.Redis or a redis.asyncio.RedisCluster, "
        f"not {kind.__module__}.{kind.__name__}"
    )


def remap_of(url_or_client: object) -> Callable[[Endpoint], Endpoint] | None:
    """A cluster client's `address_remap`."""
    if isinstance(url_or_client, redis.RedisCluster):
        return url_or_client.nodes_manager.address_remap
    return None


def copy_of(pool: redis.ConnectionPool) -> redis.ConnectionPool:
    """A pool with the same address and login, which neither retries nor decodes."""
    settings = pool.connection_kwargs
    place = {k: v for k, v in settings.items() if k.startswith(("host", "port", "path", "socket_"))}
    return redis.ConnectionPool(pool.connection_class, **place, **_login_of(settings))


def address_of(pool: redis.ConnectionPool) -> str:
    """Where a pool connects to, for messages. It never holds the password."""
    settings = pool.connection_kwargs
    address: str = (
        getattr(pool, "service_name", None)
        or settings.get("path")
        or f"{settings.get('host', 'localhost')}:{settings.get('port', 6379)}"
    )
    return address


def _login_of(settings: dict[str, Any]) -> dict[str, Any]:
    return {k: v for k, v in settings.items() if k in _LOGIN_SETTINGS or k.startswith("ssl_")}


def _pool_for_url(url: str) -> redis.ConnectionPool:
    """No error quotes the URL or the parser's complaint, since they may hold the password."""
    base, _, query = url.partition("#")[0].partition("?")
    if splits_login(url):
        problem = "has one of / ? # before its @: percent-encode them, as %2F, %3F and %23"
    elif _parsed(base) is None:
        problem = f"is malformed: {_URL_FORMS}"
    elif not base.startswith("unix:") and not (urlsplit(base).path.strip("/") or "0").isdecimal():
        # redis-py would take it for database 0.
        problem = f"has a path that is no database number: {_URL_FORMS}"
    elif (pool := _parsed(url)) is None:
        problem = _fault_in(base, query)
    else:
        return pool
    raise ArgumentError(f"the Redis URL {problem}")


def _parsed(url: str) -> redis.ConnectionPool | None:
    try:
        pool = redis.ConnectionPool.from_url(url)
        pool.make_connection()  # type: ignore[no-untyped-call]
    except (ValueError, TypeError, AttributeError, RedisError):
        return None
    return pool


def _fault_in(base: str, query: str) -> str:
    names = [o.partition("=")[0] for o in query.split("&") if _parsed(f"{base}?{o}") is None]
    if any(name.startswith("ssl_") for name in names) and not base.startswith("rediss:"):
        return "has a TLS option, so it must begin with rediss://"
    if "ssl_cert_reqs" in names:
        return "has a bad ssl_cert_reqs: write none, optional or required"
    # What looks like an option's name may be a piece of the password.
    unsafe = "@" in query or "password" in query or not names
    detail = "in a password, write ? as %3F and & as %26" if unsafe else ", ".join(names)
    return f"has an option that is unknown or has a bad value ({detail}): {_URL_FORMS}"
