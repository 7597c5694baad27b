"""A Hugging Face hub on loopback that serves the folders ROOT/owner/repo."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit


class MockHub(ThreadingHTTPServer):
    def __init__(self, root):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.root, self.requests, self.commit = root, [], "1" * 40
        self.address = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    @property
    def downloaded(self):
        return [
            path.split("/resolve/main/")[1] for verb, path in self.requests if verb == "GET" and "/resolve/" in path
        ]

    def stop(self):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        """Keep standard error for the product's own messages."""

    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        self.server.requests.append((self.command, path))
        found = re.fullmatch(r"(?:/api/models)?/([^/]+/[^/]+)(?:/resolve/main/(.+))?", path)
        if not found or not (folder := self.server.root / found[1]).is_dir():
            self.reply(404, {"X-Error-Code": "RepoNotFound"})
        elif not found[2]:
            files = [{"rfilename": file.relative_to(folder).as_posix()} for file in folder.rglob("*") if file.is_file()]
            self.reply(200, {}, json.dumps({"id": found[1], "siblings": files}).encode())
        elif (folder / "GATED").exists():
            self.reply(403, {"X-Error-Code": "GatedRepo"})
        else:
            content = (folder / found[2]).read_bytes()
            self.reply(
                200, {"X-Repo-Commit": self.server.commit, "ETag": f'"{hashlib.sha256(content).hexdigest()}"'}, content
            )

    do_HEAD = do_GET

    def reply(self, status, headers, body=b""):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)
