"""Downloads by the hub's real client, from a server on loopback."""

import hashlib
import json
import os
import re
import subprocess
import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

OLD, NEW = "a" * 40, "b" * 40
LOCATE = """
from tune.engine.config import ModelConfig
from tune.engine.models.hub import locate
print(locate(ModelConfig(name="owner/model")))
"""


@contextmanager
def hub_whose_main_moves(folder):
    """Both commits have the folder's files. Main names the new one once a file has been fetched."""
    files, fetched = {file.name: file.read_bytes() for file in Path(folder).iterdir()}, []
    ids = {name: hashlib.sha1(content).hexdigest() for name, content in files.items()}

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            parts, headers = self.path.partition("?")[0].split("/"), {}
            commit = next((part for part in parts if part in (OLD, NEW)), NEW if fetched else OLD)
            if "resolve" in parts:
                body, headers = files[parts[-1]], {"ETag": ids[parts[-1]], "X-Repo-Commit": commit}
            elif "tree" in parts:
                tree = [{"type": "file", "path": name, "size": len(files[name]), "oid": ids[name]} for name in files]
                body = json.dumps(tree).encode()
            else:
                body = json.dumps({"id": "owner/model", "sha": commit}).encode()
            self.send_response(200)
            for name, value in (headers | {"Content-Length": len(body)}).items():
                self.send_header(name, value)
            self.end_headers()
            return body

        def do_GET(self):
            self.wfile.write(self.do_HEAD())
            if "/resolve/" in self.path:
                fetched.append(self.path)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def locate(endpoint, cache, **variables):
    """Returns the folder, and what was shown."""
    env = os.environ | {"HF_ENDPOINT": endpoint, "HF_HUB_CACHE": str(cache)} | variables
    result = subprocess.run([sys.executable, "-c", LOCATE], env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return Path(result.stdout.strip()), result.stderr


def test_all_files_come_from_one_commit_and_are_found_again_without_the_hub(tiny, tmp_path):
    with hub_whose_main_moves(tiny) as endpoint:
        folder, _ = locate(endpoint, tmp_path)
    assert folder.name == OLD
    assert sorted(os.listdir(folder)) == sorted(os.listdir(tiny))
    assert locate(endpoint, tmp_path) == (folder, "")


def test_a_download_shows_one_bar_unless_bars_are_turned_off(tiny, tmp_path):
    as_on_a_terminal = {"TQDM_POSITION": "-1"}
    with hub_whose_main_moves(tiny) as endpoint:
        shown, hidden = (
            locate(endpoint, tmp_path / off, HF_HUB_DISABLE_PROGRESS_BARS=off, **as_on_a_terminal)[1] for off in "01"
        )
    assert set(re.findall(r"(?m)^(\w.*?): ", shown)) == {"Downloading owner/model"} and "100%" in shown
    assert hidden == ""
