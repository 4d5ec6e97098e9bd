"""A hub on loopback, which speaks enough of the real one's protocol for `huggingface_hub` to download from it."""

import hashlib
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest import mock
from urllib.parse import unquote


class FakeHub(ThreadingHTTPServer):
    """This hub serves what was published to it.

    `requests` lists each (repository, file) that was asked for, and `gated` holds the closed repositories.
    `denial` is a status and a message with which to answer every request. `hiccups` holds one failure for each of the
    next requests for a model: a status, or "timeout". While the hub is open, its client does not wait to retry.
    """

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.online = True
        self.requests = []
        self.gated = set()
        self.denial = None
        self.hiccups = []
        time_without_sleep = mock.Mock(wraps=time, sleep=lambda _: None)
        self._no_waiting = mock.patch("huggingface_hub.utils._http.time", time_without_sleep)
        self.revisions = {}  # by repository, then by branch or commit: the commit and its files
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __enter__(self):
        self._no_waiting.start()
        return self

    def __exit__(self, *_):
        self._no_waiting.stop()
        self.shutdown()
        self.server_close()

    def publish(self, repo, folder, branch="main"):
        """Make the folder's files the branch's next commit, and return its hash."""
        files = {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
        revisions = self.revisions.setdefault(repo, {})
        commit = hashlib.sha1(f"{repo} {len(revisions)}".encode()).hexdigest()
        revisions[branch] = (commit, files)
        revisions[commit] = (commit, files)
        return commit


class _Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self._answer()

    def do_GET(self):
        self.wfile.write(self._answer())

    def _answer(self):
        """Send the status and the headers, and return the body, which only a GET sends."""
        hub = self.server
        if not hub.online:
            return b""  # hangs up without a word
        repo, _, rest = self.path[1:].partition("/resolve/")
        revision, _, name = map(unquote, rest.partition("/"))
        hub.requests.append((repo, name))
        if hub.hiccups and repo in hub.revisions:
            hiccup = hub.hiccups.pop(0)
            if hiccup == "timeout":
                self.rfile.read(1)  # says nothing until the client gives up
                return b""
            return self._send(hiccup, {})
        if hub.denial:
            status, message = hub.denial
            return self._send(status, {"X-Error-Message": message})
        if repo in hub.gated:
            return self._send(403, {"X-Error-Code": "GatedRepo"})
        if repo not in hub.revisions:
            return self._send(404, {"X-Error-Code": "RepoNotFound"})
        if revision not in hub.revisions[repo]:
            return self._send(404, {"X-Error-Code": "RevisionNotFound"})
        commit, files = hub.revisions[repo][revision]
        if name not in files:
            return self._send(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        content = files[name]
        return self._send(200, {"X-Repo-Commit": commit, "ETag": hashlib.sha1(content).hexdigest()}, content)

    def _send(self, status, headers, content=b""):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(content)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        return content

    def log_message(self, *_):
        pass
