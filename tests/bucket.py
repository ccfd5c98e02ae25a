"""An in-memory stand-in for Google Cloud Storage: the JSON API calls that gcsfs and TensorStore make."""

import base64
import contextlib
import hashlib
import itertools
import json
import os
import re
import tempfile
import threading
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit

BUCKET = "bucket"


@contextlib.contextmanager
def serve_bucket():
    """Serves an empty gs://bucket on loopback, and yields the variables that point a subprocess at it."""
    with Server() as server, tempfile.TemporaryDirectory() as home:
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield {
                "HOME": home,  # gcsfs reads ~/.gcs_tokens on import.
                "STORAGE_EMULATOR_HOST": server.url,
                "FSSPEC_GCS_TOKEN": "anon",
                "TENSORSTORE_GCS_BACKEND": "gcs",
                "TENSORSTORE_GCS_HTTP_URL": server.url,
                "GOOGLE_AUTH_TOKEN_FOR_TESTING": "none",
                # google.auth tries this file first, and looks no further when it is invalid.
                "GOOGLE_APPLICATION_CREDENTIALS": os.devnull,
                "NO_GCE_CHECK": "true",
                # A client that ignores all of the above is refused here instead of reaching Google.
                "https_proxy": server.url,
                "no_proxy": "127.0.0.1,localhost",
            }
        finally:
            server.shutdown()


def error(status, message):
    return status, {"error": {"code": status, "message": message}}, {}


class Server(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.lock = threading.Lock()
        self.counter = itertools.count(1)
        self.objects = {}  # name: (metadata, content)
        self.uploads = {}  # id: (name, query, content so far)

    def answer(self, method, path, query, headers, body):
        match method, [unquote(part) for part in path.removeprefix("/download").split("/")[1:]]:
            case "GET", ["storage", "v1", "b", bucket] if bucket == BUCKET:
                return 200, {"kind": "storage#bucket", "name": BUCKET}, {}
            case "GET", ["storage", "v1", "b", bucket, "o"] if bucket == BUCKET:
                return self.list_objects(query)
            case "POST", ["upload", "storage", "v1", "b", bucket, "o"] if bucket == BUCKET:
                return self.start_upload(query, headers, body)
            case "POST" | "PUT", ["uploads", upload]:
                return self.continue_upload(upload, headers, body)
            case _, ["storage", "v1", "b", bucket, "o", name, *action] if bucket == BUCKET:
                if name not in self.objects:
                    return error(404, f"No such object: {BUCKET}/{name}")
                return self.use_object(method, name, action, query, headers)
        return error(404, f"Not found: {method} {path}")

    def use_object(self, method, name, action, query, headers):
        metadata, content = self.objects[name]
        match method, action:
            case "POST", ["rewriteTo", "b", _, "o", target]:
                status, resource, _ = self.write(target, query, content)
                return status, {"done": True, "resource": resource}, {}
            case "POST", ["moveTo", "o", target]:
                del self.objects[name]
                return self.write(target, {}, content)
            case "GET" | "DELETE", [] if refusal := self.check_generation(name, query):
                return refusal
            case "DELETE", []:
                del self.objects[name]
                return 204, b"", {}
            case "GET", [] if query.get("alt") == "media":
                return self.read(metadata, content, headers.get("Range"))
            case "GET", []:
                return 200, metadata, {}
        return error(400, f"The stand-in does not implement {method} {action}")

    def check_generation(self, name, query):
        generation = self.objects[name][0]["generation"] if name in self.objects else "0"
        if query.get("generation", generation) != generation:
            return error(404, f"No such object: {BUCKET}/{name}")
        if query.get("ifGenerationMatch", generation) != generation:
            return error(412, "At least one of the pre-conditions you specified did not hold.")
        if query.get("ifGenerationNotMatch") == generation:
            return 304, b"", {}
        return None

    def read(self, metadata, content, span):
        headers = {"x-goog-generation": metadata["generation"]}
        if not span:
            return 200, content, headers
        first, last = span.removeprefix("bytes=").split("-")
        part = slice(int(first), int(last) + 1 if last else None) if first else slice(-int(last), None)
        start, stop, _ = part.indices(len(content))
        if start >= stop:
            return error(416, "Request range not satisfiable")
        return 206, content[part], headers | {"Content-Range": f"bytes {start}-{stop - 1}/{len(content)}"}

    def write(self, name, query, content):
        if refusal := self.check_generation(name, query):
            return refusal
        now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
        metadata = {
            "kind": "storage#object",
            "bucket": BUCKET,
            "name": name,
            "size": str(len(content)),
            "md5Hash": base64.b64encode(hashlib.md5(content).digest()).decode(),
            "generation": str(next(self.counter)),
            "metageneration": "1",
            "timeCreated": now,
            "updated": now,
        }
        self.objects[name] = metadata, content
        return 200, metadata, {}

    def start_upload(self, query, headers, body):
        if query["uploadType"] == "media":
            return self.write(query["name"], query, body)
        if query["uploadType"] == "multipart":
            boundary = b"--" + headers.get_boundary().encode()
            newline = b"\r\n" if body.startswith(boundary + b"\r") else b"\n"
            metadata, content = (part.split(newline * 2, 1)[1] for part in body.split(newline + boundary)[:2])
            return self.write(json.loads(metadata)["name"], query, content)
        upload = str(next(self.counter))
        self.uploads[upload] = query.get("name") or json.loads(body)["name"], query, bytearray()
        return 200, b"", {"Location": f"{self.url}/uploads/{upload}"}

    def continue_upload(self, upload, headers, body):
        name, query, content = self.uploads[upload]
        content += body
        if not headers["Content-Range"].endswith(f"/{len(content)}"):
            return 308, b"", {"Range": f"bytes=0-{len(content) - 1}"}
        del self.uploads[upload]
        return self.write(name, query, bytes(content))

    def list_objects(self, query):
        prefix, end = query.get("prefix", ""), query.get("endOffset")
        items, folders = [], set()
        for name, (metadata, _) in sorted(self.objects.items()):
            if not name.startswith(prefix) or name < query.get("startOffset", "") or (end and name >= end):
                continue
            if query.get("delimiter") and (folder := re.match(f"{re.escape(prefix)}[^/]*/", name)):
                folders.add(folder[0])
            else:
                items.append(metadata)
        listing = {"kind": "storage#objects", "items": items, "prefixes": sorted(folders)}
        return 200, {key: value for key, value in listing.items() if value}, {}


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with contextlib.suppress(ConnectionError):  # Tests kill clients.
            super().handle()

    def respond(self):
        url, length = urlsplit(self.path), int(self.headers.get("Content-Length", 0))
        body = self.rfile.read(length)
        if len(body) < length:
            raise ConnectionError("A cut-off upload must leave no object.")
        with self.server.lock:
            query = dict(parse_qsl(url.query))
            status, content, headers = self.server.answer(self.command, url.path, query, self.headers, body)
        if isinstance(content, dict):
            content, headers = json.dumps(content).encode(), {"Content-Type": "application/json"}
        self.send_response(status)
        for key, value in (headers | {"Content-Length": len(content)}).items():
            self.send_header(key, value)
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_POST = do_PUT = do_DELETE = respond

    def log_message(self, *args):
        pass
