"""A stand-in for the Hugging Face Hub on loopback, for the real client. Weights go through Git LFS."""

import base64
import hashlib
import json
import re
import socket
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import unquote, urlsplit

import pytest
from huggingface_hub import constants
from huggingface_hub.repocard import RepoCard
from huggingface_hub.utils import close_session, get_session

TOKEN, USER = "hf_standin", "owner"
_REPO = r"(?P<name>[\w.-]+/[\w.-]+)"
_DATE = "2026-01-01T00:00:00.000Z"


class Refusal(Exception):
    def __init__(self, status, code):
        self.reply = status, {"error": code}, {"X-Error-Code": code}


@dataclass
class Repo:
    private: bool = False
    refs: dict = field(default_factory=dict)
    commits: dict = field(default_factory=dict)

    def __post_init__(self):
        self.commit("main", {})

    def commit(self, branch, files):
        sha = hashlib.sha1(repr((len(self.commits), files)).encode()).hexdigest()
        self.refs[branch], self.commits[sha] = sha, files
        return sha

    def sha(self, revision):
        if (sha := self.refs.get(revision, revision)) not in self.commits:
            raise Refusal(404, "RevisionNotFound")
        return sha

    def files(self, revision="main"):
        return self.commits[self.sha(revision)]


class Hub:
    """`failing` maps steps and files to an HTTP status, or to None for a dropped connection.

    `part_size` asks for multipart uploads.
    """

    def __init__(self, url):
        self.url, self.repos, self.large_files, self.parts = url, {}, {}, {}
        self.steps, self.received = [], b""
        self.failing, self.part_size = {}, None

    def publish(self, name, folder):
        """Commit a folder directly, and return the commit."""
        files = {path.name: path.read_bytes() for path in Path(folder).iterdir()}
        return self.repos.setdefault(name, Repo()).commit("main", files)

    def answer(self, method, target, authorised, body):
        self.received += target.encode() + body
        routes = {
            "POST /api/repos/create": self.create,
            "POST /api/validate-yaml": self.validate,
            "POST /conversion": self.convert,
            rf"GET /api/models/{_REPO}/commits/(?P<revision>.+)": self.history,
            rf"GET /api/models/{_REPO}/discussions": self.discussions,
            rf"GET /api/models/{_REPO}(?:/revision/(?P<revision>.+))?": self.info,
            rf"POST /api/models/{_REPO}/branch/(?P<revision>.+)": self.branch,
            rf"POST /api/models/{_REPO}/preupload/.+": self.preupload,
            rf"POST /api/models/{_REPO}/commit/(?P<revision>.+)": self.commit,
            rf"GET /api/models/{_REPO}/tree/(?P<revision>[^/]+)(?P<path>/.*)?": self.tree,
            rf"POST /{_REPO}\.git/info/lfs/objects/batch": self.batch,
            r"PUT /storage/(?P<oid>\w+)(?:/(?P<part>\d+))?": self.store,
            r"POST /storage/(?P<oid>\w+)": self.complete,
            rf"GET /{_REPO}/resolve/(?P<revision>[^/]+)/(?P<path>.+)": self.resolve,
        }
        for pattern, step in routes.items():
            if found := re.fullmatch(pattern, f"{method} {urlsplit(target).path}"):
                given = {key: unquote(value) for key, value in found.groupdict().items() if value}
                self.steps.append(step.__name__)
                for failing in self.failing.keys() & {step.__name__, given.get("path")}:
                    status = self.failing[failing]
                    return status and (status, {"error": "Storage is full"}, {})
                if method == "POST" and not authorised and step != self.complete:
                    raise Refusal(401, "Unauthorized")
                if "name" in given and (
                    given["name"] not in self.repos or (self.repos[given["name"]].private and not authorised)
                ):
                    raise Refusal(401, "RepoNotFound")
                return step(body, target=target, **given)
        raise Refusal(404, "EntryNotFound")

    def create(self, body, **_):
        wanted = json.loads(body)
        name = f"{wanted['organization'] or USER}/{wanted['name']}"
        status = 409 if name in self.repos else 200
        self.repos.setdefault(name, Repo(wanted.get("visibility") == "private" or bool(wanted.get("private"))))
        return status, {"url": f"{self.url}/{name}"}, {}

    def validate(self, body, **_):
        base = RepoCard(json.loads(body)["content"]).data.get("base_model")
        valid = base is None or re.fullmatch(_REPO, base)
        return (200, {}, {}) if valid else (400, {"errors": [{"message": "base_model is not a model id"}]}, {})

    def info(self, body, name, revision="main", **_):
        repo = self.repos[name]
        siblings = [{"rfilename": path} for path in repo.files(revision)]
        return 200, {"id": name, "sha": repo.sha(revision), "private": repo.private, "siblings": siblings}, {}

    def convert(self, body, **_):
        return 200, {}, {}

    def history(self, body, name, revision, **_):
        commits = dict.fromkeys(map(self.repos[name].sha, (revision, "main")))
        return 200, [{"id": sha, "authors": [], "date": _DATE, "title": "", "message": ""} for sha in commits], {}

    def discussions(self, body, name, **_):
        """A pull request is taken for that of the bot which converts weights."""
        request = {"num": 1, "title": "Adding `safetensors` variant of this model", "author": {"name": "SFconvertbot"}}
        request |= {
            "createdAt": _DATE,
            "status": "open",
            "isPullRequest": True,
            "repo": {"name": name, "type": "model"},
        }
        found = [request] if "refs/pr/1" in self.repos[name].refs else []
        return 200, {"discussions": found, "count": len(found), "start": 0}, {}

    def tree(self, body, name, revision, path=None, **_):
        if path:
            raise Refusal(404, "EntryNotFound")
        files = self.repos[name].files(revision)
        return 200, [{"type": "file", "path": path, "size": len(files[path]), "oid": "0" * 40} for path in files], {}

    def branch(self, body, name, revision, **_):
        refs = self.repos[name].refs
        status = 409 if revision in refs else 200
        refs.setdefault(revision, refs["main"])
        return status, {}, {}

    def preupload(self, body, **_):
        modes = {file["path"]: file["path"].endswith(".safetensors") for file in json.loads(body)["files"]}
        files = [{"path": p, "uploadMode": "lfs" if modes[p] else "regular", "shouldIgnore": False} for p in modes]
        return 200, {"files": files}, {}

    def batch(self, body, **_):
        objects = json.loads(body)["objects"]
        for entry in objects:
            upload = {"href": f"{self.url}/storage/{entry['oid']}?signature=secret"}
            if self.part_size:
                numbers = range(1, -(-entry["size"] // self.part_size) + 1)
                upload["header"] = {str(n): f"{self.url}/storage/{entry['oid']}/{n}" for n in numbers}
                upload["header"]["chunk_size"] = str(self.part_size)
            entry["actions"] = {"upload": upload}
        return 200, {"objects": objects}, {}

    def store(self, body, oid, part=None, **_):
        if part is None:
            self.large_files[hashlib.sha256(body).hexdigest()] = body
        else:
            self.parts[oid, int(part)] = body
        return 200, {}, {"ETag": f"part-{part}"}

    def complete(self, body, oid, **_):
        return self.store(b"".join(self.parts[oid, part["partNumber"]] for part in json.loads(body)["parts"]), oid)

    def commit(self, body, name, revision, target):
        files = dict(self.repos[name].files(revision))
        for line in map(json.loads, body.splitlines()):
            kind, value = line["key"], line["value"]
            if kind == "file":
                files[value["path"]] = base64.b64decode(value["content"])
                self.received += files[value["path"]]
            elif kind == "lfsFile":
                files[value["path"]] = self.large_files[value["oid"]]
            elif kind == "deletedFile":
                del files[value["path"]]
        sha = self.repos[name].commit("refs/pr/1" if "create_pr" in target else revision, files)
        urls = {"commitUrl": f"{self.url}/{name}/commit/{sha}", "pullRequestUrl": f"{self.url}/{name}/discussions/1"}
        return 200, {"commitOid": sha, **urls}, {}

    def resolve(self, body, name, revision, path, **_):
        repo = self.repos[name]
        headers = {"X-Repo-Commit": repo.sha(revision)}
        if (content := repo.files(revision).get(path)) is None:
            return 404, {}, headers | {"X-Error-Code": "EntryNotFound"}
        return 200, content, headers | {"ETag": f'"{hashlib.sha256(content).hexdigest()}"'}


class _Handler(BaseHTTPRequestHandler):
    def respond(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        authorised = self.headers.get("Authorization") == f"Bearer {TOKEN}"
        try:
            reply = self.server.hub.answer(self.command.replace("HEAD", "GET"), self.path, authorised, body)
        except Refusal as refusal:
            reply = refusal.reply
        if reply is None:
            return
        status, content, headers = reply
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in ({"Content-Length": len(content), "Content-Type": "application/json"} | headers).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    do_GET = do_HEAD = do_POST = do_PUT = respond

    def log_message(self, *_):
        pass


@contextmanager
def serving(monkeypatch, folder):
    """Point every client in this process at a new stand-in, with an empty cache and no login."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
    server.hub = hub = Hub(f"http://127.0.0.1:{server.server_port}")
    settings = {
        "ENDPOINT": hub.url,
        "HUGGINGFACE_CO_URL_TEMPLATE": hub.url + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_XET": True,
        "HF_HUB_DISABLE_TELEMETRY": True,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": False,
        "HF_HUB_CACHE": str(folder / "cache"),
        "HF_TOKEN_PATH": str(folder / "token"),
    }
    for name, value in settings.items():
        monkeypatch.setattr(constants, name, value)
    monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", hub.url)  # clients made at import keep theirs
    monkeypatch.setattr("transformers.utils.hub._hf_api", None, raising=False)
    conversion = SimpleNamespace(post=lambda _, **options: get_session().post(f"{hub.url}/conversion", **options))
    monkeypatch.setattr(import_module("transformers.safetensors_conversion"), "httpx", conversion)  # it has a fixed URL
    monkeypatch.setattr("huggingface_hub.utils._http.time", SimpleNamespace(sleep=lambda _: None))  # between retries
    monkeypatch.delenv("DISABLE_SAFETENSORS_CONVERSION", raising=False)
    for name in ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "HF_HUB_OFFLINE", "HF_OIDC_RESOURCE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("no_proxy", "127.0.0.1")

    connect = socket.create_connection

    def only_the_stand_in(address, *args, **kwargs):
        if tuple(address) != server.server_address:
            pytest.fail(f"A client tried to reach {address}.")
        return connect(address, *args, **kwargs)

    monkeypatch.setattr(socket, "create_connection", only_the_stand_in)
    close_session()
    thread = threading.Thread(target=server.serve_forever, args=(0.01,))
    thread.start()
    try:
        yield hub
    finally:
        close_session()
        server.shutdown()
        server.server_close()
        thread.join()
