"""A stand-in for the hub on 127.0.0.1, which the real clients talk to."""

import hashlib
import json
import re
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread
from types import SimpleNamespace
from urllib.parse import unquote, urlsplit

from huggingface_hub import constants

_FILE = re.compile(r"/(?P<name>[^/]+/[^/]+)/resolve/(?P<revision>[^/]+)/(?P<file>.+)")
_API = re.compile(r"/api/models/(?P<name>[^/]+/[^/]+)(/(?P<kind>tree|revision)/(?P<revision>[^/]+)(/(?P<file>.+))?)?")


def _digest(content):
    return hashlib.sha1(content).hexdigest()


class LocalHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.revisions, self.gated, self.downloads = {}, set(), []
        self.mirror_status = None
        """A mirror gives no listings, and answers with this bare status for whatever it lacks."""
        self.failures = {}
        """By file, the status to answer with. None drops the connection."""

    def publish(self, name, folder):
        """Make the folder's files the main branch, and return the commit."""
        paths = sorted(path for path in folder.rglob("*") if path.is_file())
        files = {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}
        commit = _digest(b"".join(files.values()))
        self.revisions.setdefault(name, {}).update(dict.fromkeys(("main", commit), (commit, files)))
        return commit

    def stop(self):
        self.shutdown()
        self.server_close()

    def answer(self, method, path):
        """The status, headers and body."""
        api = _API.fullmatch(path)
        asked = api or _FILE.fullmatch(path)
        if not asked or (api and self.mirror_status):
            return self._missing("EntryNotFound")
        if asked["name"] not in self.revisions:
            return self._missing("RepoNotFound", 401)
        if not (found := self.revisions[asked["name"]].get(asked["revision"] or "main")):
            return self._missing("RevisionNotFound")
        (commit, files), file = found, unquote(asked["file"] or "")
        if api and api["kind"] == "tree":
            entries = [{"type": "file", "path": n, "size": len(c), "oid": _digest(c)} for n, c in files.items()]
            return 200, {}, json.dumps([entry for entry in entries if entry["path"].startswith(file)]).encode()
        if api:
            return 200, {}, json.dumps({"id": asked["name"], "sha": commit}).encode()
        if asked["name"] in self.gated:
            return 403, {"X-Error-Code": "GatedRepo"}, b""
        if file in self.failures:
            return self.failures[file], {}, b""
        if file not in files:
            return self._missing("EntryNotFound", **{"X-Repo-Commit": commit})
        self.downloads += [file] * (method == "GET")
        return 200, {"X-Repo-Commit": commit, "ETag": f'"{_digest(files[file])}"'}, files[file]

    def _missing(self, code, status=404, **headers):
        return (self.mirror_status, {}, b"") if self.mirror_status else (status, {"X-Error-Code": code, **headers}, b"")


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        status, headers, body = self.server.answer(self.command, urlsplit(self.path).path)
        if status is None:
            return
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@contextmanager
def serving(monkeypatch, cache):
    """Point the clients at a new stand-in and an empty cache. They read their environment only on import."""
    hub = LocalHub()
    address = f"http://127.0.0.1:{hub.server_port}"
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, address)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "ENDPOINT", address)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", address)
    monkeypatch.setattr("transformers.utils.hub._hf_api", None)
    # The client retries as usual, but without its half minute of pauses.
    monkeypatch.setattr("huggingface_hub.utils._http.time", SimpleNamespace(**vars(time) | {"sleep": lambda _: None}))
    Thread(target=hub.serve_forever, kwargs={"poll_interval": 0.01}).start()
    try:
        yield hub
    finally:
        hub.stop()
