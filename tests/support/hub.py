"""A stand-in for the Hugging Face Hub on loopback. It keeps each repository as a folder."""

import base64
import json
import multiprocessing
import os
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

from huggingface_hub import constants

OWNER = "ana"
TOKEN = "hf_of_the_stand_in"


class Hub:
    def __init__(self, folder):
        self.folder = folder
        self.server = HTTPServer(("127.0.0.1", 0), Handler)
        self.server.hub = self
        self.url = f"http://127.0.0.1:{self.server.server_port}"

    def connect(self, rank):
        """A hook that points the Hub's client at this stand-in."""
        constants.ENDPOINT = self.url
        constants.HF_HUB_OFFLINE = False
        os.environ.update(HF_TOKEN=TOKEN, NO_PROXY="127.0.0.1", no_proxy="127.0.0.1")

    def create(self, name, private):
        (self.folder / name / "files").mkdir(parents=True)
        (self.folder / name / "private").write_text(json.dumps(private))

    def is_private(self, name):
        return json.loads((self.folder / name / "private").read_text())

    def files(self, name):
        return self.folder / name / "files"

    @contextmanager
    def refusing_commits(self):
        (self.folder / "refusing").touch()
        yield
        (self.folder / "refusing").unlink()


@contextmanager
def running_hub(folder):
    """It serves from a process of its own, since the test process must have no threads when it forks ranks."""
    folder.mkdir()
    hub = Hub(folder)
    process = multiprocessing.get_context("fork").Process(target=hub.server.serve_forever, daemon=True)
    process.start()
    try:
        yield hub
    finally:
        process.kill()
        process.join()
        hub.server.server_close()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server.hub
        name = self.path.partition("?")[0].removeprefix("/api/models/")
        if name.startswith("/") or not hub.files(name).exists():
            return self.reply(404, error="Not found")
        return self.reply(200, id=name, private=hub.is_private(name))

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if self.headers["Authorization"] != f"Bearer {TOKEN}":
            return self.reply(401, error="Invalid credentials")
        if self.path == "/api/repos/create":
            return self.create(json.loads(body))
        if self.path == "/api/validate-yaml":
            return self.reply(200)
        if "/preupload/" in self.path:
            files = json.loads(body)["files"]
            return self.reply(200, files=[file | {"uploadMode": "regular", "shouldIgnore": False} for file in files])
        return self.commit(self.path.removeprefix("/api/models/").partition("/commit/")[0], body)

    def create(self, request):
        hub = self.server.hub
        name = f"{request.get('organization') or OWNER}/{request['name']}"
        if hub.files(name).exists():
            return self.reply(409, error="You already created this model repo", url=f"{hub.url}/{name}")
        hub.create(name, private=request.get("private") or request.get("visibility") == "private")
        return self.reply(200, url=f"{hub.url}/{name}")

    def commit(self, name, body):
        hub = self.server.hub
        if (hub.folder / "refusing").exists():
            return self.reply(403, error="Storage limit reached")
        for operation in map(json.loads, body.splitlines()):
            if operation["key"] == "file":
                file = operation["value"]
                (hub.files(name) / file["path"]).write_bytes(base64.b64decode(file["content"]))
        return self.reply(200, commitUrl=f"{hub.url}/{name}/commit/{'0' * 40}", commitOid="0" * 40)

    def reply(self, status, **fields):
        body = json.dumps(fields).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *arguments):
        pass
