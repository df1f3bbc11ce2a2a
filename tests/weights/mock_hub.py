"""As much of huggingface.co's API as listing and downloading use."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

COMMIT = "1" * 40


class MockHub(ThreadingHTTPServer):
    """`repositories[name][path]` is a file's bytes, or only its size. `status` makes every request fail."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repositories, self.requests, self.downloads, self.status = {}, [], [], None

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *exception):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        self.server.requests.append(path)
        parts = path.removeprefix("/api/models").strip("/").split("/")
        files = self.server.repositories.get("/".join(parts[:2]))
        name = "/".join(parts[4:])
        if self.server.status == "hang up":
            self.close_connection = True
        elif self.server.status or files is None:
            self._send(self.server.status or 404, b"")
        elif len(parts) == 2:
            self._send(200, json.dumps({"id": "/".join(parts), "sha": COMMIT}).encode())
        elif parts[2] == "tree":
            sizes = {name: data if isinstance(data, int) else len(data) for name, data in files.items()}
            tree = [
                {"type": "file", "path": name, "size": size, "oid": COMMIT} for name, size in sizes.items()
            ]
            self._send(200, json.dumps(tree).encode())
        else:
            self.server.downloads += [name] * (self.command == "GET")
            self._send(200, files[name])

    do_HEAD = do_GET

    def _send(self, status, body):
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", f'"{hashlib.sha256(body).hexdigest()}"')
        self.send_header("X-Repo-Commit", COMMIT)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *message):
        pass
