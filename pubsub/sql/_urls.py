"""Reading a database's URL, as SQLAlchemy or libpq would. No error quotes a password."""

import re
from urllib.parse import unquote, unquote_plus

from headrace import ArgumentError
from headrace.lowlevel import check_name

_POSTGRES = re.compile(
    r"""postgres(?:ql)?(?P<driver>\+\w+)?://
    (?:(?P<user>[^:/?]*)  # As in SQLAlchemy a password ends at an @, but not at one in an option.
        (?::(?!\d+[/?,][^@]*(?<=[?&])\w+=)(?P<password>[^@]*))?@)?
    (?P<hosts>[^/?@]*) (?:/(?P<dbname>[^?@]*))? (?:\?(?P<query>.*))?""",
    re.VERBOSE | re.DOTALL,
)
_HOST = re.compile(r"(?:\[(.+)\]|([^:]*))(?::(\d*))?")
_SSL_MODES = {"true": "require", "false": "disable"}

# These concern only the user's own driver or engine.
_FOR_ANY_DRIVER = {"plugin", "async_fallback"}
_FOR_POSTGRES_DRIVERS = _FOR_ANY_DRIVER | {
    "autocommit",
    "command_timeout",
    "max_cacheable_statement_size",
    "max_cached_statement_lifetime",
    "prepare_threshold",
    "prepared_statement_cache_size",
    "statement_cache_size",
    "timeout",
}
_FOR_SQLITE_DRIVERS = _FOR_ANY_DRIVER | {
    "cached_statements",
    "check_same_thread",
    "detect_types",
    "isolation_level",
    "timeout",
    "uri",
}


def postgres_options(url: str, known: set[str]) -> dict[str, str]:
    """The options for libpq, which has those in `known`."""
    if not (parts := _POSTGRES.fullmatch(check_name("url", url))):
        raise _malformed()
    options = {n: unquote(parts[n]) for n in ("user", "password", "dbname") if parts[n]}
    listed: list[str] = []
    for pair in filter(None, (parts["query"] or "").split("&")):
        name, has_value, value = pair.partition("=")
        if not has_value or not name.isidentifier():
            raise _malformed()
        # SQLAlchemy writes a space as a plus, which libpq takes as it stands.
        value = unquote_plus(value) if parts["driver"] or name == "options" else unquote(value)
        if name == "host":
            listed += value.split(",")
        elif name == "ssl":
            options["sslmode"] = _SSL_MODES.get(value.lower(), value)
        elif name in known:
            options[name] = value
        elif name not in _FOR_POSTGRES_DRIVERS:
            raise ArgumentError(f"libpq does not know the URL's option {name!r}: leave it out")
    # In a URL that lacks its host, the password is where the port should be.
    written = [_HOST.fullmatch(each) for each in parts["hosts"].split(",")]
    if not all(written):
        raise _malformed()
    pairs = [(unquote(each[1] or each[2]), each[3]) for each in written if each]
    if listed:
        pairs = [_listed_host(each, pairs[0][1]) for each in listed]
    for name, values in zip(("host", "port"), zip(*pairs, strict=True), strict=True):
        if any(values):
            options.setdefault(name, ",".join(value or "" for value in values))
    return options


def sqlite_path(url: str) -> str:
    """As in SQLAlchemy, the path is what follows the third slash."""
    address, _, query = url.partition("://")[2].partition("?")
    host, _, path = address.partition("/")
    if host or not path:
        raise ArgumentError("write sqlite:///relative/file.db or sqlite:////absolute/file.db")
    options = [pair for pair in query.split("&") if pair and pair not in ("mode=rw", "mode=rwc")]
    if unknown := {pair.partition("=")[0] for pair in options} - _FOR_SQLITE_DRIVERS:
        raise ArgumentError(f"headrace cannot use the URL's option {min(unknown)!r}: leave it out")
    return unquote(path.removeprefix("file:") if "uri=true" in options else path)


def _listed_host(host: str, default_port: str | None) -> tuple[str, str | None]:
    """A bare IPv6 address has colons, and no port."""
    found = _HOST.fullmatch(host)
    return (found[1] or found[2], found[3] or default_port) if found else (host, default_port)


def _malformed() -> ArgumentError:
    return ArgumentError(
        "the Postgres URL is malformed: write postgresql://[user[:password]@]host[:port]/database"
        "[?sslmode=...], and percent-encode any @ or % in the password"
    )
