"""A loopback model hub that serves the folders under a root as repositories."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

COMMIT = "a" * 40


class ModelHub(ThreadingHTTPServer):
    def __init__(self, root):
        super().__init__(("127.0.0.1", 0), Handler)
        self.root = root
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.requests = 0
        self.downloads = []
        self.downloading = threading.Event()
        self.flowing = threading.Event()
        self.flowing.set()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def handle_error(self, request, client_address):
        """Tests kill clients in the middle of a download."""

    def close(self):
        self.flowing.set()
        self.shutdown()
        self.server_close()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        hub.requests += 1
        path = self.path.partition("?")[0]
        repo, _, file = path.removeprefix("/api/models")[1:].partition(f"/resolve/{COMMIT}/")
        found = hub.root / repo / file
        if not found.exists():
            return self.send_error(404)
        if file:
            body = found.read_bytes()
        else:
            files = [{"rfilename": each.name} for each in found.iterdir()]
            body = json.dumps({"id": repo, "sha": COMMIT, "siblings": files}).encode()
        self.send_response(200)
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", hashlib.sha256(body).hexdigest())
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            if file:
                hub.downloads.append(file)
                hub.downloading.set()
                hub.flowing.wait()
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *arguments):
        pass
