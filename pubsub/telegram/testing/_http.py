"""The HTTP side: a thread for each connection, and parameters in every form that clients use."""

import socket
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from email import message_from_string
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, NamedTuple
from urllib.parse import parse_qsl, unquote, urlsplit

import msgspec

from headrace.backend import decode_text

Json = dict[str, Any]
Respond = Callable[[str, Json], tuple[int, bytes]]


class Upload(NamedTuple):
    """A file that the bot or a user sent. One that went by URL, or that was pushed, has no data."""

    name: str
    data: bytes


class Refused(Exception):
    """Ends a call with one of the Bot API's errors."""

    def __init__(self, code: int, description: str, **parameters: float) -> None:
        answer = {"ok": False, "error_code": code, "description": description}
        self.code = code
        self.body = msgspec.json.encode(answer | ({"parameters": parameters} if parameters else {}))


def bad_request(reason: str) -> Refused:
    return Refused(400, f"Bad Request: {reason}")


class Server(ThreadingHTTPServer):
    """Answers each request with `respond(path, parameters)`."""

    request_queue_size = 256

    def __init__(self, respond: Respond) -> None:
        super().__init__(("127.0.0.1", 0), _Request)
        self.respond = respond
        self.connections: set[socket.socket] = set()
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()

    def stop(self) -> None:
        self.shutdown()
        self.server_close()
        for connection in list(self.connections):
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def handle_error(self, request: Any, client_address: Any) -> None:
        if not isinstance(sys.exception(), OSError):  # A client may hang up whenever it likes.
            super().handle_error(request, client_address)


class _Request(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: Server

    def handle(self) -> None:
        self.server.connections.add(self.connection)
        try:
            super().handle()
        finally:
            self.server.connections.discard(self.connection)

    def do_POST(self) -> None:
        url = urlsplit(self.path)
        params = dict(parse_qsl(url.query)) | self._read_params(self._read_body())
        status, answer = self.server.respond(unquote(url.path), params)
        kind = "application/json" if answer.startswith(b"{") else "text/html"
        headers = f"Content-Type: {kind}\r\nContent-Length: {len(answer)}\r\n"
        head = f"HTTP/1.1 {status} {HTTPStatus(status).phrase}\r\n{headers}\r\n"
        self.wfile.write(head.encode() + answer)

    def do_GET(self) -> None:
        self.do_POST()

    def _read_body(self) -> bytes:
        if self.headers.get("transfer-encoding") != "chunked":
            return self._read(int(self.headers.get("content-length", 0)))
        chunks = []
        while size := int(self.rfile.readline().partition(b";")[0] or b"0", 16):
            chunks.append(self._read(size + 2)[:-2])
        self._read(2)
        return b"".join(chunks)

    def _read(self, length: int) -> bytes:
        if len(data := self.rfile.read(length)) < length:
            raise ConnectionError
        return data

    def _read_params(self, body: bytes) -> Json:
        match self.headers.get_content_type():
            case "application/json":
                return dict(msgspec.json.decode(body or b"{}"))
            case "multipart/form-data":
                return dict(_parts(body, self.headers.get_boundary("")))
        return dict(parse_qsl(body.decode()))


def _parts(body: bytes, boundary: str) -> Iterator[tuple[str, str | Upload]]:
    # Cut by hand, since the email parser takes a file for lines of text.
    for part in (b"\r\n" + body).split(b"\r\n--" + boundary.encode())[1:-1]:
        head, _, content = part.partition(b"\r\n\r\n")
        headers = message_from_string(decode_text(head).strip())
        name = str(headers.get_param("name", header="content-disposition"))
        if (filename := headers.get_filename()) is None:
            yield name, decode_text(content)
        else:
            yield name, Upload(unquote(filename), content)
