"""A stub of Confluent's schema registry on loopback. No package has a real one."""

import base64
import json
import threading
import uuid
from collections import defaultdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

PASSWORD = "hunter2/@x"


class StubRegistry(ThreadingHTTPServer):
    """It needs a login. Its one rule of compatibility: a subject's Avro records share a name.

    Attributes:
        fault: "hang", "drop", or the status and body of every answer.
    """

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://ada:hunter2%2F%40x@127.0.0.1:{self.server_port}"
        self.schemas, self.subjects, self.requests = [], defaultdict(list), 0
        self.fault, self.mended, self.lock = None, threading.Event(), threading.Lock()
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def mend(self):
        self.fault = None
        self.mended.set()

    def handle_error(self, request, client_address):
        """A client that has given up is no error."""

    def answer(self, path, query, body):
        match path, body:
            case ["schemas", "ids" | "guids", name], None:
                number = int(name) if name.isdigit() else uuid.UUID(name).int
                if not 0 < number <= len(self.schemas):
                    return 404, {"error_code": 40403, "message": "Schema not found"}
                return 200, self._shown(number, query)
            case ["subjects", subject, "versions"], dict():
                names = {_avro_name(self.schemas[n - 1]) for n in self.subjects[subject]}
                if names - {_avro_name(body)}:
                    return 409, {"error_code": 409, "message": "Schema is incompatible"}
                if body not in self.schemas:
                    self.schemas.append(body)
                if (number := self.schemas.index(body) + 1) not in self.subjects[subject]:
                    self.subjects[subject].append(number)
                return 200, self._version(subject, number, query)
            case ["subjects", subject], dict() if body in self.schemas and self.subjects[subject]:
                return 200, self._version(subject, self.schemas.index(body) + 1, query)
            case ["subjects", subject, "versions", version], None if self.subjects[subject]:
                number = self.subjects[subject][-1 if version == "latest" else int(version) - 1]
                return 200, self._version(subject, number, query)
        return 404, {"error_code": 40401, "message": "Subject not found"}

    def _version(self, subject, number, query):
        version = self.subjects[subject].index(number) + 1
        return self._shown(number, query) | {"subject": subject, "version": version}

    def _shown(self, number, query):
        schema = self.schemas[number - 1] | {"id": number, "guid": str(uuid.UUID(int=number))}
        if schema["schemaType"] == "PROTOBUF" and query.get("format") != ["serialized"]:
            schema["schema"] = 'syntax = "proto3";'  # The real one gives the source.
        return schema


def _avro_name(schema):
    return json.loads(schema["schema"]).get("name") if schema["schemaType"] == "AVRO" else None


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server, url = self.server, urlsplit(self.path)
        server.requests += 1
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"] or 0)) or "null")
        if server.fault == "hang":
            server.mended.wait(30)
        if (fault := server.fault) == "drop":
            return
        login = base64.b64encode(f"ada:{PASSWORD}".encode()).decode()
        if self.headers["Authorization"] != f"Basic {login}":
            fault = 401, {"error_code": 401, "message": "Unauthorized"}
        with server.lock:
            path = [unquote(part) for part in url.path.strip("/").split("/")]
            status, answer = fault or server.answer(path, parse_qs(url.query), body)
        self.send_response(status)
        self.end_headers()
        self.wfile.write(answer if isinstance(answer, bytes) else json.dumps(answer).encode())

    def do_POST(self):
        self.do_GET()

    def log_message(self, *_):
        pass
