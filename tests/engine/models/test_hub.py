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

import pytest
from filelock import FileLock

from support.models import save_llama

OLD, NEW = "a" * 40, "b" * 40
LOCATE = """
from tune.engine.config.model import ModelConfig
from tune.engine.models.loading.hub import locate
print(locate(ModelConfig(name="owner/model")))
"""


@contextmanager
def hub_whose_main_moves(folder):
    """Both commits have the folder's files. Main names the new one once a file has been fetched."""
    paths = filter(Path.is_file, Path(folder).rglob("*"))
    files, fetched = {file.relative_to(folder).as_posix(): file.read_bytes() for file in paths}, []
    ids = {name: hashlib.sha1(content).hexdigest() for name, content in files.items()}

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            parts, headers = self.path.partition("?")[0].split("/"), {}
            commit = next((part for part in parts if part in (OLD, NEW)), NEW if fetched else OLD)
            file = "/".join(parts[5:])  # of /owner/model/resolve/REVISION/FILE
            if "resolve" in parts and file not in files:
                self.send_response(404)
                self.send_header("X-Error-Code", "EntryNotFound")
                self.end_headers()
                return b""
            if "resolve" in parts:
                body, headers = files[file], {"ETag": ids[file], "X-Repo-Commit": commit}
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


def test_a_dense_modules_files_are_downloaded_and_one_that_is_lost_comes_again(tmp_path):
    save_llama(source := tmp_path / "source")
    kinds = {"": "Transformer", "1_Pooling": "Pooling", "2_Dense": "Dense"}
    (source / "modules.json").write_text(json.dumps([{"path": path, "type": kind} for path, kind in kinds.items()]))
    own = {"1_Pooling/config.json": "{}", "2_Dense/config.json": "{}", "2_Dense/pytorch_model.bin": "weights"}
    for name, content in own.items():
        (source / name).parent.mkdir(exist_ok=True)
        (source / name).write_text(content)
    with hub_whose_main_moves(source) as endpoint:
        folder, _ = locate(endpoint, tmp_path / "cache")
        assert {name: (folder / name).read_text() for name in own} == own
        (folder / "2_Dense/config.json").unlink()
        folder, _ = locate(endpoint, tmp_path / "cache")
    assert {name: (folder / name).read_text() for name in own} == own


def test_a_download_shows_one_bar_unless_bars_are_turned_off(tiny, tmp_path):
    as_on_a_terminal = {"TQDM_POSITION": "-1"}
    with hub_whose_main_moves(tiny) as endpoint:
        shown, hidden = (
            locate(endpoint, tmp_path / off, HF_HUB_DISABLE_PROGRESS_BARS=off, **as_on_a_terminal)[1] for off in "01"
        )
    assert set(re.findall(r"(?m)^(\w.*?): ", shown)) == {"Downloading owner/model"} and "100%" in shown
    assert hidden == ""


def test_a_killed_downloads_file_is_removed_and_a_live_ones_stays(tiny, tmp_path):
    (blobs := tmp_path / "models--owner--model/blobs").mkdir(parents=True)
    for name in ("dead", "live"):
        (partial := blobs / f"{name}.0123abcd.incomplete").write_bytes(b"half")
        os.utime(partial, (0, 0))
    with hub_whose_main_moves(tiny) as endpoint, FileLock(tmp_path / ".locks/models--owner--model/live.lock"):
        locate(endpoint, tmp_path)
    assert [file.name for file in blobs.glob("*.incomplete")] == ["live.0123abcd.incomplete"]


@pytest.mark.parametrize("has_safetensors", [True, False])
def test_torchs_files_are_downloaded_only_where_there_are_no_safetensors(tmp_path, has_safetensors):
    save_llama(source := tmp_path / "source", max_shard_size="300KB")
    (source / "pytorch_model.bin").write_bytes(b"weights")
    for file in () if has_safetensors else source.glob("model*"):
        file.unlink()
    with hub_whose_main_moves(source) as endpoint:
        folder, _ = locate(endpoint, tmp_path / "cache")
    assert set(os.listdir(source)) - set(os.listdir(folder)) == ({"pytorch_model.bin"} if has_safetensors else set())


def test_an_adapters_repository_is_called_one(tmp_path):
    (source := tmp_path / "source").mkdir()
    (source / "adapter_config.json").write_text('{"base_model_name_or_path": "owner/base"}')
    with hub_whose_main_moves(source) as endpoint, pytest.raises(AssertionError, match=r"LoRA adapter.*up owner/base"):
        locate(endpoint, tmp_path / "cache")
