"""A loopback mock of the Hugging Face hub endpoints that a download uses."""

import hashlib
import json
import random
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

MODEL = "owner/model"
FIRST_COMMIT, SECOND_COMMIT = "1" * 40, "2" * 40
WEIGHTS = "model.safetensors"
RETRY_AFTER_SECONDS = 30


def make_model_files(seed=0):
    """Return files that can be resolved and hashed, but not run."""
    return {
        "config.json": b'{"model_type": "dinov2"}',
        "preprocessor_config.json": b"{}",
        WEIGHTS: random.Random(seed).randbytes(4_500_000),
        "pytorch_model.bin": b"not downloaded",
        "onnx/config.json": b"not downloaded",
    }


class Hub(ThreadingHTTPServer):
    def __init__(self, cache):
        super().__init__(("127.0.0.1", 0), Handler)
        self.address, self.cache = f"http://127.0.0.1:{self.server_port}", cache
        self.commits = {FIRST_COMMIT: make_model_files()}  # The last is the newest.
        self.requests = []
        self.fault = None
        self.scripted_faults = {}
        """By a substring of the path: an iterator of faults, one for each request that matches."""
        self.is_closing = threading.Event()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.is_closing.set()
        self.shutdown()
        self.server_close()

    def get_weights_request_offsets(self):
        """The offset of each request for the weights."""
        return [start for path, start, _ in self.requests if path.endswith(WEIGHTS)]


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, self.path.partition("?")[0]
        start = int(self.headers.get("Range", "bytes=0-")[6:-1])
        hub.requests.append((path, start, self.headers["User-Agent"]))
        fault = next((next(faults, None) for key, faults in hub.scripted_faults.items() if key in path), None)
        if fault:
            self.send_fault(fault)
            return
        match path.replace(MODEL, "MODEL").split("/")[1:]:
            case ["api", "models", "MODEL"]:
                self.send_body(200, json.dumps({"id": MODEL, "sha": list(hub.commits)[-1]}).encode())
            case ["api", "models", "MODEL", "tree", commit] if commit in hub.commits:
                self.send_listing(path, [make_tree_entry(*file) for file in hub.commits[commit].items()])
            case ["api", "models", "MODEL", *_]:
                self.send_body(404, error="RevisionNotFound")
            case ["MODEL", "resolve", _, _] if hub.fault == "gated":
                self.send_body(401, error="GatedRepo")
            case ["MODEL", "resolve", commit, name]:
                self.send_file(hub.commits[commit][name], start, hub.fault if name == WEIGHTS else None)
            case _:
                self.send_body(401)

    def send_fault(self, fault):
        match fault:
            case "stall":
                self.server.is_closing.wait()
            case "close before headers":
                pass
            case "close before body":
                self.send_body(200, b"never sent", sent_bytes=0)
            case bytes():
                self.send_body(200, fault)
            case int():
                self.send_body(fault, b"<html>An error page</html>")

    def send_listing(self, path, entries):
        """Send two pages, so that a client must follow the Link header."""
        if self.path.endswith("?cursor=2"):
            self.send_body(200, json.dumps(entries[2:]).encode())
        else:
            self.send_body(
                200, json.dumps(entries[:2]).encode(), next_url=f"{self.server.address}{path}?cursor=2"
            )

    def send_file(self, data, start, fault):
        if fault in ("no ranges", "always drops"):
            start = 0
        body = data[start:-1] + bytes([data[-1] ^ (fault == "corrupts")])
        self.send_body(
            206 if start else 200, body, sent_bytes=2_000_000 if fault and "drops" in fault else None
        )

    def send_body(self, status, body=b"", error=None, sent_bytes=None, next_url=None):
        self.send_response(status)
        self.send_header("Content-Length", len(body))
        if next_url:
            self.send_header("Link", f'<{next_url}>; rel="next"')
        if status == 429:
            self.send_header("Retry-After", RETRY_AFTER_SECONDS)
        if error:
            self.send_header("X-Error-Code", error)
        self.end_headers()
        with suppress(ConnectionError):  # The client may cancel.
            self.wfile.write(body[:sent_bytes])

    def log_message(self, *_):
        pass


def make_tree_entry(name, data):
    digest = hashlib.sha256(data).hexdigest()
    lfs_fields = {"lfs": {"oid": digest, "size": len(data), "pointerSize": 133}} if name == WEIGHTS else {}
    git_blob_id = hashlib.sha1(b"blob %d\0%b" % (len(data), data)).hexdigest()
    return {"type": "file", "path": name, "size": len(data), "oid": git_blob_id} | lfs_fields
