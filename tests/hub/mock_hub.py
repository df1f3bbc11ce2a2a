"""As much of huggingface.co's API as listing and downloading use."""

import hashlib
import json
import re
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

from huggingface_hub import constants

from hipfire_cli.hub.hf_cache import digest_of


class MockHub(ThreadingHTTPServer):
    """`repositories[name][path]` is a file's bytes, or only its size.

    `status` makes every request fail, and `token` those without it. `on_download(name, start, body)` returns
    what is really sent of a body. `downloads` lists the files asked for from their start.
    `refusals` has a status and headers, or None, for each of the next requests. `revisions[name]` is the
    commit and the files of a branch or tag. With `redirects`, files are sent from another path.
    """

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repositories, self.requests, self.downloads = {}, [], []
        self.commit, self.status, self.token = "1" * 40, None, None
        self.refusals, self.revisions, self.redirects = [], {}, False
        self.on_download, self.takes_ranges, self.bytes_sent = lambda name, start, body: body, True, 0

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *exception):
        self.shutdown()
        self.server_close()


def _entry(name, data):
    """As on the hub, weights are known by their SHA-256 and small files by Git's hash."""
    size, data = (data, name.encode()) if isinstance(data, int) else (len(data), data)
    entry = {"type": "file", "path": name, "size": size}
    entry["oid"] = hashlib.sha1(b"blob %d\0%b" % (size, data)).hexdigest()
    if name.endswith((".gguf", ".safetensors")):
        entry["lfs"] = {"oid": hashlib.sha256(data).hexdigest(), "size": size, "pointerSize": 134}
    return entry


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, urlsplit(self.path).path
        hub.requests.append(unquote(path))
        parts = list(map(unquote, path.removeprefix("/api/models").strip("/").split("/")))
        commit, files = hub.commit, hub.repositories.get("/".join(parts[:2]))
        asked = parts[3] if parts[3:] else "main"
        known = [
            entry for name, entry in hub.revisions.items() if asked == name or entry[0].startswith(asked)
        ]
        commit, files = known[0] if known else (commit, files)
        if hub.refusals and (refusal := hub.refusals.pop(0)):
            self._send(refusal[0], b"", refusal[1])
        elif hub.status == "hang up":
            self.close_connection = True
        elif hub.token and self.headers["Authorization"] != f"Bearer {hub.token}":
            self._send(401, b"")
        elif hub.status or files is None:
            self._send(hub.status or 404, b"")
        elif parts[2:3] == ["revision"] and not (known or asked == "main" or commit.startswith(asked)):
            self._send(404, b"", {"X-Error-Code": "RevisionNotFound", "X-Error-Message": "Invalid rev id"})
        elif parts[2:3] in ([], ["revision"]):
            self._send(200, json.dumps({"id": "/".join(parts[:2]), "sha": commit}).encode())
        elif parts[2] == "tree":
            self._send(200, json.dumps([_entry(*file) for file in files.items()]).encode())
        elif hub.redirects and not self.path.endswith("?signed"):
            self._send(302, b"", {"Location": f"{path}?signed"})
        else:
            self._send_file("/".join(parts[4:]), files["/".join(parts[4:])])

    do_HEAD = do_GET

    def _send_file(self, name, data):
        hub, entry = self.server, _entry(name, data)
        asked = hub.takes_ranges and re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or "")
        start, end = (int(asked[1]), int(asked[2]) + 1) if asked else (0, len(data))
        self.send_response(206 if asked else 200)
        self.send_header("Content-Length", str(end - start))
        self.send_header("ETag", f'"{entry.get("lfs", entry)["oid"]}"')
        self.send_header("X-Repo-Commit", hub.commit)
        self.end_headers()
        if self.command == "GET":
            hub.downloads += [name] * (start == 0)
            body = hub.on_download(name, start, data[start:end])
            hub.bytes_sent += len(body)
            with suppress(ConnectionError):  # a reader of headers hangs up on a whole file
                self.wfile.write(body)

    def _send(self, status, body, headers=None):
        self.send_response(status)
        for name, value in (headers or {}).items():
            self.send_header(name, value)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *message):
        pass


def delete_with_blob(path):
    (blob,) = Path(constants.HF_HUB_CACHE).glob(f"*/blobs/{digest_of(path)}")
    blob.unlink()
    path.unlink()
