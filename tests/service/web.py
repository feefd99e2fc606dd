"""A web server on loopback, which has files to fetch and takes webhooks."""

import threading
from collections import defaultdict
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Web(ThreadingHTTPServer):
    """Only what lies under `allowed` is meant to be called."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.allowed = f"{self.url}/allowed"
        self.files, self.redirects = {}, {}
        self.statuses = defaultdict(list)
        """By path, the answers to the next POSTs. After them it is 204."""
        self.calls = defaultdict(list)
        """By path, the headers and the body of each request."""
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        content = self.server.files.get(self.path.partition("?")[0])
        self._answer(404 if content is None else 200, content or b"")

    def do_POST(self):
        statuses = self.server.statuses[self.path]
        self._answer(statuses.pop(0) if statuses else 204, b"")

    def _answer(self, status, content):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.calls[self.path].append((self.headers, body))
        target = self.server.redirects.get(self.path)
        self.send_response(307 if target else status)
        if target:
            self.send_header("Location", target)
        self.end_headers()
        with suppress(ConnectionError):
            self.wfile.write(content)

    def log_message(self, *_):
        pass
