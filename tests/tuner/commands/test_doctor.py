import json
import sys

from support.commands import tune
from tune.kernels import host
from tune.tuner.commands import doctor


def test_it_reports_each_topic_and_fails_on_a_state_folder_that_cannot_be_written(tmp_path):
    result = tune("doctor", "--json")
    found = {each["topic"]: each["text"] for each in json.loads(result.stdout)["findings"]}
    assert result.returncode == 0 and found["Backend"].startswith("native")
    assert {"Processor", "Cores", "GPUs", "Memory"} <= found.keys()
    (tmp_path / "file").touch()
    result = tune("doctor", env={"TUNE_HOME": str(tmp_path / "file/home")})
    assert result.returncode == 1 and "Set TUNE_HOME" in result.stdout


def test_it_says_what_to_fix(monkeypatch):
    monkeypatch.setitem(sys.modules, "tune.kernels.cpu._native", None)
    monkeypatch.setattr(host, "cpu_quota", lambda *_: 1.5)
    monkeypatch.setattr(host, "huge_pages_mode", lambda: "never")
    fixes = {each.topic: each.fix for each in doctor.examine()}
    assert "compiler" in fixes["Backend"] and "whole number" in fixes["Cores"] and "madvise" in fixes["Huge pages"]
