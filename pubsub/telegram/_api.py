"""The Bot API over HTTP. The token is part of every URL, and goes no further than this module."""

import re
from datetime import timedelta
from http import HTTPStatus
from importlib.util import find_spec
from urllib.parse import quote

import anyio
import httpx
import msgspec

from headrace import ArgumentError, BrokerError, MissingExtraError, PublishError
from headrace.lowlevel import check_duration, check_name, describe
from headrace.pubsub._connections import splits_login
from headrace.pubsub.telegram._params import Params, Uploads
from headrace.pubsub.telegram._updates import UNREADABLE, decode_leniently

DEFAULT_API_URL = "https://api.telegram.org"

_TOKEN = re.compile(r"([0-9]{1,19}):([A-Za-z0-9_-]+)")
_HEADERS = {"user-agent": "headrace"}
_SLOWEST = 100_000  # bytes a second, for a file
_CONNECTIONS = httpx.Limits(max_connections=100, max_keepalive_connections=32)


class _Details(msgspec.Struct, frozen=True):
    retry_after: float | None = None
    migrate_to_chat_id: int | None = None


class _Answer(msgspec.Struct):
    ok: bool
    result: msgspec.Raw = msgspec.Raw(b"null")
    error_code: int = 0
    description: str = ""
    parameters: _Details | None = None


_decode_answer = msgspec.json.Decoder(_Answer).decode


class TelegramError(PublishError):
    """Telegram answered a call with an error. It is `permanent` if a repeat would meet the same.

    Attributes:
        code: The Bot API's `error_code`, such as 400 or 403.
        description: Telegram's own words.
    """

    def __init__(
        self, reason: str, *, code: int = 0, description: str = "", permanent: bool = False
    ) -> None:
        super().__init__(reason, permanent=permanent)
        self.code = code
        self.description = description


class Refusal(TelegramError):
    """Telegram understood a call and turned it down. Any other `BrokerError` is an outage."""

    def __init__(self, method: str, code: int, description: str, details: _Details) -> None:
        reason = f"Telegram refused {method}: {code} {description}"
        if code == HTTPStatus.UNAUTHORIZED:
            reason += ". The token is wrong or was revoked: get the current one from @BotFather"
        elif code == HTTPStatus.NOT_FOUND:
            reason += ". Check the method's name, the token and api_url"
        elif "file identifier" in description:
            reason += ". To upload, pass File(data_or_path, name) to TelegramPublisher.call"
        permanent = code in (HTTPStatus.UNAUTHORIZED, HTTPStatus.NOT_FOUND)
        super().__init__(reason, code=code, description=description, permanent=permanent)
        self.new_chat_id = details.migrate_to_chat_id
        limited = code == HTTPStatus.TOO_MANY_REQUESTS
        self.retry_after = max(details.retry_after or 1.0, 0.1) if limited else None


def upload_time(uploads: Uploads) -> float:
    """The seconds that a call is given on top of its timeouts."""
    return sum(len(data) for _, data in uploads.values()) / _SLOWEST


class BotApi:
    """One bot's connections. They are made when first needed."""

    def __init__(
        self, token: str, api_url: str, timeout: float | timedelta, proxy: str | None
    ) -> None:
        if (match := _TOKEN.fullmatch(check_name("token", token))) is None:
            raise ArgumentError(
                "token must be a bot's token as @BotFather gives it: digits, a colon and letters, "
                "with no space or newline"
            )
        url = _checked_url("api_url", api_url, ("http", "https"))
        if url.userinfo or url.query or url.fragment or token in api_url:
            raise ArgumentError("api_url must be the server's address alone, with no credentials")
        self.bot_id = int(match[1])
        self.address = url.netloc.decode()
        self.closed = False
        self._secret = match[2]
        self._prefix = f"{api_url.rstrip('/')}/bot{token}/"
        self._file_prefix = f"{api_url.rstrip('/')}/file/bot{token}/"
        self.timeout = check_duration("timeout", timeout)
        self._proxy = proxy
        self._route = self.address
        if proxy is not None:
            self._route += f" by the proxy at {_checked_proxy(proxy).netloc.decode()}"
        self._transport: httpx.AsyncHTTPTransport | None = None

    async def call(self, method: str, body: bytes = b"{}", *, wait: float = 0.0) -> msgspec.Raw:
        """The method's result, as JSON. `wait` is how long the server may hold its answer back."""
        headers = _HEADERS | {"content-type": "application/json"}
        request = httpx.Request("POST", self._prefix + method, headers=headers, content=body)
        return await self._exchange(method, request, wait)

    async def send(self, method: str, params: Params, uploads: Uploads) -> msgspec.Raw:
        """As `call`, with files if there are any."""
        if not uploads:
            return await self.call(method, msgspec.json.encode(params))
        fields = {
            name: value if isinstance(value, str) else msgspec.json.encode(value).decode()
            for name, value in params.items()
        }
        url = self._prefix + method
        request = httpx.Request("POST", url, headers=_HEADERS, data=fields, files=uploads)
        return await self._exchange(method, request, upload_time(uploads))

    async def download(self, path: str, size: int) -> bytes:
        """The content of the file that `getFile` has described."""
        if (local := anyio.Path(path)).is_absolute():
            return await self._read_local(local)
        request = httpx.Request("GET", self._file_prefix + quote(path), headers=_HEADERS)
        status, content = await self._post("a download", request, self.timeout + size / _SLOWEST)
        if status != HTTPStatus.OK:
            raise self._outage("a download", status, "no file")
        return content

    async def aclose(self) -> None:
        self.closed = True
        transport, self._transport = self._transport, None
        if transport is not None:
            await transport.aclose()

    async def _read_local(self, path: anyio.Path) -> bytes:
        """A server that runs with `--local` names a file on its disk, in the token's folder."""
        reason = "it is outside the bot's folder"
        if ".." not in path.parts and any(part.endswith(self._secret) for part in path.parts):
            try:
                return await path.read_bytes()
            except OSError as error:
                reason = error.strerror or type(error).__name__  # Its text has the path.
        raise BrokerError(
            f"{self.address} keeps the file on its own disk, and it cannot be read ({reason}): "
            "mount that server's folder here, at the same path"
        )

    async def _exchange(self, method: str, request: httpx.Request, wait: float) -> msgspec.Raw:
        status, content = await self._post(method, request, self.timeout + wait)
        answer = _read_answer(content)
        if answer is not None and answer.ok:
            return answer.result
        if answer is None or not answer.error_code:
            raise self._outage(method, status, "not from a Bot API server")
        code, said = answer.error_code, self._redact(answer.description)
        if code >= HTTPStatus.INTERNAL_SERVER_ERROR:
            raise self._outage(method, code, said)
        raise Refusal(method, code, said, answer.parameters or _Details())

    def _outage(self, method: str, code: int, said: str) -> TelegramError:
        reason = f"{self.address} answered {method} with HTTP {code} ({said})"
        return TelegramError(reason, code=code, description=said)

    async def _post(self, method: str, request: httpx.Request, timeout: float) -> tuple[int, bytes]:
        if self.closed:
            raise BrokerError("this Telegram backend is closed: make a new one", permanent=True)
        if self._transport is None:
            # A bare transport, since httpx's client logs every URL.
            self._transport = httpx.AsyncHTTPTransport(limits=_CONNECTIONS, proxy=self._proxy)
        request.extensions["trace"] = self._redact_trace
        reason = f"no answer in {timeout:g} s"
        with anyio.move_on_after(timeout):
            try:
                response = await self._transport.handle_async_request(request)
                return response.status_code, await response.aread()
            except (httpx.HTTPError, OSError) as error:
                reason = self._redact(describe(error))
        # Outside the except block, so that no error that knows the URL becomes this one's context.
        raise BrokerError(f"{method} did not get through to Telegram at {self._route}: {reason}")

    async def _redact_trace(self, step: str, details: dict[str, object]) -> None:
        """httpcore goes on to log `details` at DEBUG, and a redirect's headers quote the URL."""
        if step.endswith(("receive_response_headers.complete", ".failed")):
            details.update({name: self._redact(repr(value)) for name, value in details.items()})

    def _redact(self, text: str) -> str:
        return re.sub(rf"(:|%3[Aa]){self._secret}", ":<token>", text)


def _read_answer(content: bytes) -> _Answer | None:
    try:
        return decode_leniently(_decode_answer, content)
    except UNREADABLE:
        return None


def _checked_proxy(proxy: str) -> httpx.URL:
    url = _checked_url("proxy", proxy, ("http", "https", "socks5", "socks5h"))
    if splits_login(proxy):
        raise ArgumentError("percent-encode any of / ? # @ in the proxy's password")
    if url.scheme.startswith("socks") and find_spec("socksio") is None:
        raise MissingExtraError("a SOCKS proxy needs httpx[socks]: install that", name="socksio")
    return url


def _checked_url(argument: str, value: str, schemes: tuple[str, ...]) -> httpx.URL:
    try:
        url = httpx.URL(check_name(argument, value))
    except httpx.InvalidURL:
        url = httpx.URL()
    if url.scheme not in schemes or not url.host:
        # The URL is not quoted, since it may hold a secret.
        raise ArgumentError(f"{argument} must be a URL whose scheme is {' or '.join(schemes)}")
    return url
