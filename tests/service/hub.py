"""A Hugging Face Hub on loopback, and the account of an operator who may read all of it."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

TOKEN = "hf_of_the_operator"
COMMIT = "c" * 40
CONFIG = json.dumps(
    {
        "model_type": "resnet",
        "architectures": ["ResNetForImageClassification"],
        "embedding_size": 4,
        "hidden_sizes": [4],
        "depths": [1],
        "id2label": {0: "sound", 1: "cracked"},
    }
).encode()


class Hub(ThreadingHTTPServer):
    """Each repository has one file. Only those of `public` need no token; `silent` ones hang."""

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.cache, self.authorised, self.closed = folder / "hub", set(), threading.Event()
        (folder / "token").write_text(TOKEN)  # as `hf auth login` leaves it
        self.environment = {
            "HF_ENDPOINT": f"http://127.0.0.1:{self.server_port}",
            "HF_HOME": str(folder),
            "HF_HUB_CACHE": str(self.cache),
            "HF_TOKEN": TOKEN,
            "HF_HUB_OFFLINE": "0",
            "HF_HUB_ETAG_TIMEOUT": "600",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "no_proxy": "127.0.0.1",
        }
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()

    def __exit__(self, *_):
        self.closed.set()
        self.shutdown()
        self.server_close()

    def put_in_cache(self, name):
        """As if the operator had once loaded it."""
        folder = self.cache / f"models--{name.replace('/', '--')}"
        files = {"refs/main": COMMIT.encode(), f"snapshots/{COMMIT}/config.json": CONFIG}
        for path, content in files.items():
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            (folder / path).write_bytes(content)


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        name = self.path.partition("/resolve/")[0].strip("/")
        if name.endswith("/silent"):
            self.server.closed.wait()
        if has_token := self.headers["Authorization"] == f"Bearer {TOKEN}":
            self.server.authorised.add(name)
        status = 200 if self.path.endswith("/config.json") else 404
        self.send_response(status if has_token or name.startswith("public/") else 401)
        self.send_header("ETag", hashlib.sha256(CONFIG).hexdigest())
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("Content-Length", len(CONFIG))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(CONFIG)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass
