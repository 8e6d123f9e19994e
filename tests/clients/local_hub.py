"""A hub on loopback, with as much of the protocol as halfbyte and huggingface_hub use to download."""

import hashlib
import http.server
import json
import threading
from urllib.parse import unquote, urlsplit


class Hub(http.server.ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.revisions = {}
        self.requests = []
        # Called with the method and path of each request, before it is answered.
        self.on_request = lambda method, path: None
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def push(self, repo, files, *refs):
        """Adds a commit with these files, points `refs` or else main at it, and returns its hash."""
        commit = hashlib.sha1(str(len(self.revisions)).encode() + repr(files).encode()).hexdigest()
        for revision in (commit, *(refs or ["main"])):
            self.revisions[repo, revision] = commit, files
        return commit

    def downloads(self):
        return {path.split("/", 5)[5] for method, path in self.requests if method == "GET" and "/resolve/" in path}


class Handler(http.server.BaseHTTPRequestHandler):
    def answer(self, path):
        match path.split("/")[1:]:
            case ["api", "models", owner, name, kind, *revision]:
                commit, files = self.server.revisions[f"{owner}/{name}", unquote("/".join(revision))]
                tree = [{"type": "file", "path": file, "size": len(files[file]), "oid": "0" * 40} for file in files]
                info = {"id": f"{owner}/{name}", "sha": commit, "siblings": [{"rfilename": file} for file in files]}
                return commit, json.dumps(tree if kind == "tree" else info).encode()
            case [owner, name, "resolve", revision, *file]:
                commit, files = self.server.revisions[f"{owner}/{name}", revision]
                return commit, files["/".join(file)]
        raise KeyError(path)

    def do_HEAD(self):
        path = urlsplit(self.path).path
        self.server.requests.append((self.command, path))
        self.server.on_request(self.command, path)
        try:
            commit, body = self.answer(path)
        except KeyError:
            return self.send_error(404)
        self.send_response(200)
        self.send_header("etag", hashlib.sha256(body).hexdigest())
        self.send_header("x-repo-commit", commit)
        self.send_header("content-length", len(body))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_GET = do_HEAD

    def log_message(self, *_):
        pass
