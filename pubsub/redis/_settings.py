"""From a URL or a client to the settings for connections."""

from urllib.parse import urlsplit

import redis.asyncio as redis
from redis.exceptions import RedisError

from headrace import ArgumentError, ArgumentTypeError
from headrace.pubsub._connections import splits_login

Client = redis.Redis | redis.RedisCluster

_LOGIN_SETTINGS = ("connection_class", "credential_provider", "username", "password", "client_name")


def pools_of(url_or_client: object) -> list[redis.ConnectionPool]:
    """A pool for each address that was given. Pools serve only as factories of connections."""
    if isinstance(url_or_client, str):
        return [_pool_for_url(url_or_client)]
    if isinstance(url_or_client, redis.Redis):
        return [url_or_client.connection_pool]
    if isinstance(url_or_client, redis.RedisCluster):
        settings = {
            name: value
            for name, value in url_or_client.get_connection_kwargs().items()
            if name in _LOGIN_SETTINGS or name.startswith("ssl_")
        }
        nodes = url_or_client.nodes_manager.startup_nodes.values()
        return [redis.ConnectionPool(host=n.host, port=n.port, **settings) for n in nodes]  # type: ignore[arg-type]
    kind = type(url_or_client)
    raise ArgumentTypeError(
        "expected a URL, a redis.asyncio.Redis or a redis.asyncio.RedisCluster, "
        f"not {kind.__module__}.{kind.__name__}"
    )


def address_of(pool: redis.ConnectionPool) -> str:
    """Where a pool connects to, for messages. It never holds the password."""
    settings = pool.connection_kwargs
    address: str = (
        getattr(pool, "service_name", None)
        or settings.get("path")
        or f"{settings.get('host', 'localhost')}:{settings.get('port', 6379)}"
    )
    return address


def _pool_for_url(url: str) -> redis.ConnectionPool:
    try:
        pool = redis.ConnectionPool.from_url(url)
        pool.make_connection()  # type: ignore[no-untyped-call]
    except (ValueError, TypeError, RedisError):
        pass  # Neither the URL nor the parser's complaint is quoted: they may hold the password.
    else:
        if not splits_login(url) and _names_a_database(url):
            return pool
    raise ArgumentError(
        "the Redis URL is malformed or has an unknown option: write "
        "redis://[user:password@]host[:port][/db], the same with rediss://, or "
        "unix://[user:password@]/path, and percent-encode any of / ? # in the password"
    )


def _names_a_database(url: str) -> bool:
    """redis-py would take any other path for database 0."""
    parts = urlsplit(url)
    return parts.scheme == "unix" or (parts.path.strip("/") or "0").isdecimal()
