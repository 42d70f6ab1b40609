"""A stand-in for the hub on 127.0.0.1, which the real clients talk to."""

import hashlib
import json
import re
import time
from collections import Counter
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import PurePosixPath
from threading import Thread
from types import SimpleNamespace
from urllib.parse import parse_qsl, unquote, urlencode, urlsplit

from huggingface_hub import HfFileSystem, constants

from uptrain.data import hub as hub_datasets

_FILE = re.compile(r"(/datasets)?/(?P<name>[^/]+/[^/]+)/resolve/(?P<revision>[^/]+)/(?P<file>.+)")
_API = re.compile(
    r"/api/(models|datasets)/(?P<name>[^/]+/[^/]+)(/(?P<kind>tree|revision)/(?P<revision>[^/]+)(/(?P<file>.+))?)?"
)
_ENTRIES_A_PAGE = 5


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
        self.throttled = 0
        """How often each request is told to slow down before it is answered."""
        self.cuts = Counter()
        """By file, how many more of its downloads stop halfway."""
        self.is_away = False
        self.address, self._asked = f"http://127.0.0.1:{self.server_port}", Counter()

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

    def answer(self, method, target, wanted_bytes):
        """The status, headers and body."""
        path, query = urlsplit(target).path, dict(parse_qsl(urlsplit(target).query))
        if self.is_away:
            return None, {}, b""
        self._asked[method, target] += 1
        if self._asked[method, target] <= self.throttled:
            return 429, {"Retry-After": 1}, b""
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
            return self._page(files, file, path, query)
        if api:
            return 200, {}, json.dumps({"id": asked["name"], "sha": commit}).encode()
        if asked["name"] in self.gated:
            return 403, {"X-Error-Code": "GatedRepo"}, b""
        if file in self.failures:
            return self.failures[file], {}, b""
        if file not in files:
            return self._missing("EntryNotFound", **{"X-Repo-Commit": commit})
        self.downloads += [file] * (method == "GET")
        return self._content(commit, files[file], wanted_bytes, file if method == "GET" else None)

    def _page(self, files, folder, path, query):
        entries = {n: {"type": "file", "path": n, "size": len(c), "oid": _digest(c)} for n, c in files.items()}
        for name in {str(parent) for file in files for parent in PurePosixPath(file).parents[:-1]}:
            entries[name] = {"type": "directory", "path": name, "oid": _digest(name.encode())}
        is_recursive, prefix = query.get("recursive", "").lower() == "true", f"{folder}/".lstrip("/")
        names = [n for n in sorted(entries) if n.startswith(prefix) and (is_recursive or "/" not in n[len(prefix) :])]
        if not names:
            return self._missing("EntryNotFound")
        stop = int(query.get("cursor", 0)) + _ENTRIES_A_PAGE
        link = f'<{self.address}{path}?{urlencode(query | {"cursor": stop})}>; rel="next"'
        page = [entries[name] for name in names[stop - _ENTRIES_A_PAGE : stop]]
        return 200, {"Link": link} if stop < len(names) else {}, json.dumps(page).encode()

    def _content(self, commit, content, wanted_bytes, downloaded):
        status, headers = 200, {"X-Repo-Commit": commit, "ETag": f'"{_digest(content)}"'}
        if wanted_bytes:
            first, last = wanted_bytes.removeprefix("bytes=").split("-")
            first, last = int(first), min(int(last or len(content)), len(content) - 1)
            status, headers["Content-Range"] = 206, f"bytes {first}-{last}/{len(content)}"
            content = content[first : last + 1]
        if self.cuts[downloaded]:
            self.cuts[downloaded] -= 1
            return status, headers | {"Content-Length": len(content)}, content[: len(content) // 2]
        return status, headers, content

    def _missing(self, code, status=404, **headers):
        return (self.mirror_status, {}, b"") if self.mirror_status else (status, {"X-Error-Code": code, **headers}, b"")


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        status, headers, body = self.server.answer(self.command, self.path, self.headers["Range"])
        if status is None:
            return
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


def without_pauses(patch):
    """The clients and uptrain retry as usual, but at once."""
    for module in ("huggingface_hub.utils._http", "huggingface_hub.file_download", "datasets.utils.file_utils"):
        patch(f"{module}.time", SimpleNamespace(**vars(time) | {"sleep": lambda _: None}))
    for pauses in ("_PAUSES_IN_OPENING", "_PAUSES_IN_READING"):
        patch(f"uptrain.data.hub.{pauses}", (0, 0))


def environment(hub, cache):
    """Points the clients in a new process at the stand-in alone."""
    names = {"HF_ENDPOINT": hub.address, "HF_HOME": str(cache), "HF_HUB_OFFLINE": "0"}
    return names | {
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "HF_UPDATE_DOWNLOAD_COUNTS": "0",
    }


@contextmanager
def serving(monkeypatch, cache):
    """Point the clients at a new stand-in and an empty cache. They read their environment only on import."""
    from datasets import config

    hub = LocalHub()
    for module, name, endpoint in (
        (constants, "HUGGINGFACE_CO_URL_TEMPLATE", constants.ENDPOINT),
        (constants, "ENDPOINT", constants.ENDPOINT),
        (config, "HUB_DATASETS_URL", config.HF_ENDPOINT),
        (config, "HF_ENDPOINT", config.HF_ENDPOINT),
    ):
        monkeypatch.setattr(module, name, getattr(module, name).replace(endpoint, hub.address))
    for module in (constants, config):
        monkeypatch.setattr(module, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache))
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(config, "HF_DATASETS_CACHE", cache / "datasets")
    monkeypatch.setattr(config, "HF_UPDATE_DOWNLOAD_COUNTS", False)  # That request goes to another host.
    monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", hub.address)
    monkeypatch.setattr("transformers.utils.hub._hf_api", None)
    without_pauses(monkeypatch.setattr)
    Thread(target=hub.serve_forever, kwargs={"poll_interval": 0.01}).start()
    try:
        yield hub
    finally:
        hub.stop()
        forget_datasets()


def forget_datasets():
    """As a new process would have."""
    hub_datasets._streamed.cache_clear()
    HfFileSystem.clear_instance_cache()
