"""A loopback HTTP server that records its requests and misbehaves when told to."""

import base64
import hashlib
import re
import threading
from contextlib import suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

FAULTS = ("stall", "stall-body", "truncate", "html", "wrong-bytes", "throttle")


@dataclass(frozen=True)
class RecordedRequest:
    method: str
    path: str
    headers: dict
    status: int
    fault: str | int | None


@dataclass
class _Fault:
    pattern: str
    kind: str | int
    times: float
    seconds: float


class Server:
    """Serves `files`, a mapping from path to bytes. A path that ends in `/` is an HTML page.

    With `login` set to a user and a password, or `token` to conda's `/t/TOKEN`, it answers 401 without them.
    """

    def __init__(self):
        self.files = {}
        self.requests = []
        self.login = None
        self.token = None
        self._faults = []
        self._lock = threading.Lock()
        self._closing = threading.Event()
        self._http = _Http(("127.0.0.1", 0), _Handler)
        self._http.owner = self
        self.url = f"http://127.0.0.1:{self._http.server_port}"
        threading.Thread(target=self._http.serve_forever, args=(0.02,), daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.close()

    def close(self):
        self._closing.set()
        self._http.shutdown()
        self._http.server_close()

    def fail(self, pattern, kind, *, times=float("inf"), seconds=2):
        """Spoil the next `times` GETs of paths that hold the regular expression `pattern`.

        `kind` is an HTTP status or one of FAULTS. `throttle` spreads the body over `seconds`.
        """
        assert isinstance(kind, int) or kind in FAULTS, kind
        self._faults.append(_Fault(pattern, kind, times, seconds))

    def clear_faults(self):
        self._faults.clear()

    def get_requested_paths(self, pattern=""):
        """The paths of the requests so far that hold the regular expression `pattern`."""
        return [seen.path for seen in self.requests if re.search(pattern, seen.path)]

    def find(self, path):
        """The status and the body for `path`."""
        return (200, self.files[path]) if path in self.files else (404, b"Not Found")

    def _authorize_request(self, path, headers):
        """The path without its token, or None when a credential is missing."""
        if self.token and path.startswith(f"/t/{self.token}/"):
            return path.removeprefix(f"/t/{self.token}")
        if self.login:
            expected = "Basic " + base64.b64encode(":".join(self.login).encode()).decode()
            return path if headers.get("authorization") == expected else None
        return None if self.token and path.startswith("/conda/") else path

    def _consume_fault(self, path):
        with self._lock:
            for fault in self._faults:
                if fault.times > 0 and re.search(fault.pattern, path):
                    fault.times -= 1
                    return fault
        return None


class _Http(ThreadingHTTPServer):
    request_queue_size = 128
    block_on_close = False


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *arguments):
        pass

    def handle(self):
        with suppress(ConnectionError):  # clients hang up on purpose
            super().handle()

    def do_GET(self):
        owner, request_path = self.server.owner, unquote(urlsplit(self.path).path)
        headers = {name.lower(): value for name, value in self.headers.items()}
        path = owner._authorize_request(request_path, headers)
        status, body = owner.find(path) if path else (401, b"Unauthorized")
        fault = owner._consume_fault(path) if status == 200 and self.command == "GET" else None
        kind = fault and fault.kind
        if isinstance(kind, int):
            status, body = kind, b"refused"
        elif kind == "html":
            body = b"<!DOCTYPE html><html><body>Sign in to this network</body></html>"
        elif kind == "wrong-bytes":
            body = _corrupt_body(body)
        tag = f'"{hashlib.md5(body).hexdigest()}"'
        if status == 200 and not kind and headers.get("if-none-match") == tag:
            status, body = 304, b""
        owner.requests.append(RecordedRequest(self.command, request_path, headers, status, kind))
        self.close_connection |= kind in ("stall", "stall-body", "truncate")
        if kind == "stall":
            owner._closing.wait()
            return
        self.send_response(status)
        self.send_header(
            "Content-Type", "text/html" if request_path[-1] == "/" or kind == "html" else "binary/octet-stream"
        )
        self.send_header("Content-Length", str(len(body)))
        self.send_header("Cache-Control", "max-age=0")
        self.send_header("ETag", tag)
        if status == 401:
            self.send_header("WWW-Authenticate", 'Basic realm="mirror"')
        self.end_headers()
        if self.command == "GET":
            self._send_body(body, fault)

    do_HEAD = do_GET

    def _send_body(self, body, fault):
        closing, kind = self.server.owner._closing, fault and fault.kind
        if kind == "throttle":
            size = len(body) // 20 + 1
            for start in range(0, len(body), size):
                closing.wait(fault.seconds / 20)
                self.wfile.write(body[start : start + size])
            return
        self.wfile.write(body[: len(body) // 2] if kind in ("truncate", "stall-body") else body)
        if kind == "stall-body":
            closing.wait()


def _corrupt_body(body):
    """A zip file stays valid, with another time on its first member, so that only its hash gives it away."""
    offset = 10 if body.startswith(b"PK") else len(body) // 2
    return body[:offset] + bytes([body[offset] ^ 1]) + body[offset + 1 :]
