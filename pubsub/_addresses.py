"""Reading a broker's URL, and writing names that a broker accepts."""

import re
import ssl
from collections.abc import Mapping
from dataclasses import dataclass, field
from urllib.parse import parse_qsl, unquote, urlsplit

from headrace import ArgumentError
from headrace.backend import encode_text
from headrace.lowlevel import check_name, describe
from headrace.pubsub._connections import splits_login


@dataclass(frozen=True)
class Url:
    """The parts of `scheme://user:password@host,host?option=value`. Each host has its port."""

    hosts: list[str]
    user: str | None = field(repr=False)
    password: str | None = field(repr=False)
    query: dict[str, str] = field(repr=False)

    def ssl_context(self) -> ssl.SSLContext:
        """A context that checks the server, with the query's `cafile`, `certfile` and `keyfile`."""
        try:
            context = ssl.create_default_context(cafile=self.query.get("cafile"))
            if "certfile" in self.query:
                context.load_cert_chain(self.query["certfile"], self.query.get("keyfile"))
        except OSError as error:
            raise ArgumentError(f"cannot load the URL's certificates: {describe(error)}") from None
        return context


def parse_url(url: str, ports: Mapping[str, int], *options: str) -> Url:
    """`ports` has each scheme's default. The query may name certificates, and the `options`."""
    # No error quotes the URL, since it may hold a password.
    if splits_login(check_name("url", url)):
        raise ArgumentError("the URL's password has a /, ?, # or @: write it as %2F, %3F, %23, %40")
    try:
        parts, hosts = urlsplit(url), []
        for each in parts.netloc.rpartition("@")[2].split(","):
            if not (name := (host := urlsplit(f"//{each}")).hostname):
                raise ValueError
            default = ports[parts.scheme]
            port = host.port or default
            hosts.append(f"[{name}]:{port}" if ":" in name else f"{name}:{port}")
    except (ValueError, KeyError):
        raise ArgumentError(
            f"the URL must be like {min(ports)}://user:password@host:port"
        ) from None
    query, allowed = dict(parse_qsl(parts.query)), ["cafile", "certfile", "keyfile", *options]
    if query.keys() - set(allowed):
        raise ArgumentError(f"the URL's query takes only {', '.join(allowed)}")
    user, password = (each and unquote(each) for each in (parts.username, parts.password))
    return Url(hosts, user, password, query)


def escape_name(argument: str, name: str, unfit: re.Pattern[str], mark: str, longest: int) -> str:
    """The name, with each byte of an `unfit` character written as `mark` and two hex digits."""

    def spell(found: re.Match[str]) -> str:
        return "".join(f"{mark}{byte:02X}" for byte in encode_text(found[0]))

    if len(escaped := unfit.sub(spell, check_name(argument, name))) > longest:
        raise ArgumentError(
            f"{argument} {name!r} is too long for this broker: it may have {longest} characters, "
            "and one that must be escaped counts 3 for each byte"
        )
    return escaped
