"""The HTTP side: a thread for each connection, and parameters in every form that clients use."""

import json
import socket
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from email import message_from_bytes
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit

Respond = Callable[[str, dict], tuple[int, bytes]]


class Refused(Exception):
    """Ends a call with one of the Bot API's errors."""

    def __init__(self, code: int, description: str, **parameters: float) -> None:
        answer = {"ok": False, "error_code": code, "description": description}
        self.code = code
        self.body = json.dumps(answer | ({"parameters": parameters} if parameters else {})).encode()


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

    def handle_error(self, request, client_address) -> None:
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
        length = int(self.headers.get("content-length", 0))
        if len(body := self.rfile.read(length)) < length:
            raise ConnectionError
        params = dict(parse_qsl(url.query)) | self._read_params(body)
        status, answer = self.server.respond(unquote(url.path), params)
        kind = "application/json" if answer.startswith(b"{") else "text/html"
        headers = f"Content-Type: {kind}\r\nContent-Length: {len(answer)}\r\n"
        head = f"HTTP/1.1 {status} {HTTPStatus(status).phrase}\r\n{headers}\r\n"
        self.wfile.write(head.encode() + answer)

    def do_GET(self) -> None:
        self.do_POST()

    def _read_params(self, body: bytes) -> dict:
        match self.headers.get_content_type():
            case "application/json":
                return json.loads(body or b"{}")
            case "multipart/form-data":
                head = f"Content-Type: {self.headers['content-type']}\r\n\r\n".encode()
                return {
                    part.get_param("name", header="content-disposition"): (
                        part.get_payload(decode=True).decode(errors="replace")
                    )
                    for part in message_from_bytes(head + body).walk()
                    if not part.is_multipart()
                }
        return dict(parse_qsl(body.decode()))
