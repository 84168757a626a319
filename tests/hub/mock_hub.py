"""A Hugging Face hub on the loopback interface, with a second host that stores its LFS files."""

import hashlib
import json
import re
import threading
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, quote, unquote, urlsplit

REPOSITORY = "Acme/Model"
PAGE_SIZE = 4


@dataclass
class Seen:
    host: str  # "hub" or "store".
    path: str
    authorization: str | None
    range: str | None


def in_lfs(name):
    return name.endswith((".safetensors", ".gguf"))


def git_hash(content):
    return hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()


def blob_name(name, content):
    return hashlib.sha256(content).hexdigest() if in_lfs(name) else git_hash(content)


class MockHub:
    def __init__(self, tls=None):
        self.tls = tls  # An SSLContext, for HTTPS.
        self.files = {}
        self.commit = "1" * 40
        self.seen = []
        # Faults that a test can set.
        self.status = None  # The answer to every request.
        self.api_body = None  # The body of every answer of the API.
        self.listed = {}  # By file: fields that replace those of its entry in the listing.
        self.served = {}  # By file: the bytes that are sent instead of it.
        self.cuts = []  # For each request to the store in turn: the bytes sent before it hangs up.
        self.honours_ranges = True
        self._servers = []
        self.url = self._start("hub")
        self.store_url = self._start("store")

    def _start(self, host):
        server = ThreadingHTTPServer(("127.0.0.1", 0), lambda *given: Handler(self, host, *given))
        if self.tls:
            server.socket = self.tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        self._servers.append(server)
        return f"{'https' if self.tls else 'http'}://127.0.0.1:{server.server_port}"

    def stop(self):
        while self._servers:
            server = self._servers.pop()
            server.shutdown()
            server.server_close()

    def downloads(self):
        """The files that the hub was asked for, in order."""
        paths = [seen.path for seen in self.seen if seen.host == "hub"]
        return [path.split("/", 5)[5] for path in paths if "/resolve/" in path]

    def entries(self):
        folders = sorted({name.split("/")[0] for name in self.files if "/" in name})
        entries = [{"type": "directory", "oid": "0" * 40, "size": 0, "path": f} for f in folders]
        for name, content in self.files.items():
            entry = {"type": "file", "oid": git_hash(content), "size": len(content), "path": name}
            if in_lfs(name):
                entry["oid"] = git_hash(b"pointer")
                entry["lfs"] = {
                    "oid": blob_name(name, content),
                    "size": len(content),
                    "pointerSize": 7,
                }
            entries.append(entry | self.listed.get(name, {}))
        return entries


class Handler(BaseHTTPRequestHandler):
    def __init__(self, hub, host, *given):
        self.hub = hub
        self.host = host
        super().__init__(*given)

    def log_message(self, *_):
        pass

    def do_GET(self):
        url = urlsplit(self.path)
        path = unquote(url.path)
        hub = self.hub
        hub.seen.append(Seen(self.host, path, self.headers["Authorization"], self.headers["Range"]))
        api = f"/api/models/{REPOSITORY}"
        resolve = f"/{REPOSITORY}/resolve/{hub.commit}/"
        if hub.status:
            self.answer(hub.status, b"No.")
        elif path.startswith("/blobs/"):
            cut = hub.cuts.pop(0) if hub.cuts and self.host == "store" else None
            self.send_file(path.removeprefix("/blobs/"), cut)
        elif path.startswith("/api/") and hub.api_body is not None:
            self.answer(200, hub.api_body)
        elif path.lower() in (api.lower(), f"{api}/revision/main".lower()):
            self.answer(200, json.dumps({"id": REPOSITORY, "sha": hub.commit}).encode())
        elif path == f"{api}/tree/{hub.commit}":
            self.send_page(path, int(parse_qs(url.query).get("cursor", ["0"])[0]))
        elif path.startswith(resolve) and path.removeprefix(resolve) in hub.files:
            self.resolve(path.removeprefix(resolve))
        else:
            self.answer(404, b"Not found.")

    def do_HEAD(self):
        self.do_GET()

    def send_page(self, path, start):
        entries = self.hub.entries()
        end = start + PAGE_SIZE
        link = f'<{self.hub.url}{path}?recursive=true&cursor={end}>; rel="next"'
        headers = {"Link": link} if end < len(entries) else {}
        self.answer(200, json.dumps(entries[start:end]).encode(), headers)

    def resolve(self, name):
        """Like the real hub, it redirects for every file: to the store, or within its own host."""
        content = self.hub.files[name]
        headers = {
            "Location": f"{self.hub.store_url if in_lfs(name) else ''}/blobs/{quote(name)}",
            "X-Linked-Etag": f'"{blob_name(name, content)}"',
            "X-Linked-Size": len(content),
            "X-Repo-Commit": self.hub.commit,
        }
        self.answer(302 if in_lfs(name) else 307, b"Moved.", headers)

    def send_file(self, name, cut):
        content = self.hub.served.get(name, self.hub.files[name])
        headers = {"ETag": f'"{blob_name(name, content)}"', "X-Repo-Commit": self.hub.commit}
        wanted = re.fullmatch(r"bytes=(\d+)-", self.headers["Range"] or "")
        if wanted and self.hub.honours_ranges:
            start = int(wanted[1])
            headers["Content-Range"] = f"bytes {start}-{len(content) - 1}/{len(content)}"
            self.answer(206, content[start:], headers, cut)
        else:
            self.answer(200, content, headers, cut)

    def answer(self, status, body, headers=None, cut=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[:cut])
