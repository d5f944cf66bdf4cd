"""The released version's studies resume with their trials and all their state.

What is expected is read from the old files with sqlite3 alone.
"""

import gzip
import json
import sqlite3
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import msgspec
import pytest
from released.json_shapes import assert_same_format, sample_result, shape_changes
from released.sample_machine import run_command, write_server_script

from tune.tuner.recipe import files
from tune.tuner.search.space import Space
from tune.tuner.search.study import open_study

UNFINISHED = ["engine-measuring", "external-before-trials", "external-certifying", "layouts"]


@dataclass
class OldStudy:
    """A sample study, unpacked into TUNE_HOME."""

    file: Path
    key: str
    state: dict  # format 1 has a string key for each item
    trials: list


def unpack(name):
    (packed,) = Path("studies", name).glob("*.db.gz")
    file = Path("home/studies", packed.stem)
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(gzip.decompress(packed.read_bytes()))
    with closing(sqlite3.connect(file)) as database:
        state = database.execute("select key, value_json from study_user_attributes").fetchall()
        trials = database.execute("select value_json from trial_user_attributes order by trial_id").fetchall()
    return OldStudy(
        file=file,
        key=file.stem.removesuffix("-1"),
        state={key: json.loads(value) for key, value in state},
        trials=[json.loads(value) for (value,) in trials],
    )


def as_json(record):
    return json.loads(json.dumps(msgspec.to_builtins(record)))


def without_additions(new, old):
    """Returns `new` without the keys that `old` lacks, at any depth."""
    if isinstance(old, dict) and isinstance(new, dict):
        return {key: without_additions(new[key], old[key]) for key in new if key in old}
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        return list(map(without_additions, new, old))
    return new


def without_new_knobs(variant_key):
    """The samples search no number format, and a variant's key now always has those of the recipe."""
    knobs = json.loads(variant_key)
    assert (knobs.pop("model.quantization"), knobs.pop("cache.dtype")) == ("none", "auto")
    return json.dumps(knobs, sort_keys=True)


def under_the_old_keys(state):
    builds = {
        without_new_knobs(name): {
            "floor": variant.idle_latency,
            "calibration": variant.calibration,
            "steps": variant.steps,
        }
        for name, variant in state.variants.items()
    }
    return {
        "budget": state.budget_s,
        "context": state.context_len,
        "builds": builds,
        "requests in a simulation": state.requests_per_simulation,
        "screening": state.screening,
        "floor": state.idle_latency,
        "working settings": state.working_settings,
        "layouts": state.layouts,
        "choice": state.selection,
        "attempts": state.attempt_history.num_attempts,
        "next rate": state.attempt_history.next_qps,
    }


def test_the_samples_have_all_thirteen_keys_of_format_1():
    keys = {
        key
        for name in [*UNFINISHED, "engine-finished"]
        for key, value in unpack(name).state.items()
        if value is not None
    }
    assert len(keys) == 13


@pytest.mark.parametrize("name", UNFINISHED)
def test_every_value_of_a_study_is_read_and_survives_its_migration(name):
    old = unpack(name)
    expected = {key: value for key, value in old.state.items() if key != "version" and value is not None}
    for build in expected.get("builds", {}).values():
        # A calibration has a format of its own, whose cache groups test_calibrations.py checks.
        del build["calibration"]["version"]
        assert build["calibration"]["info"].pop("groups") == {"full": 1, "sliding": 0, "window": 0}
        assert build["calibration"]["info"].pop("is_encoder") is False
    space = Space.of(files.load([f"{name.partition('-')[0]}.yaml"]).recipe)
    for _ in range(2):  # the second time from what the first has written
        with open_study(old.key, space, 0.0, 0) as study:
            assert without_additions(as_json(under_the_old_keys(study.state)), expected) == expected
            assert without_additions(as_json(study.trials), old.trials) == old.trials


def resume(command, old, interrupt_at=None, env=None):
    """Checks that the command finds the study and reports its trials. Returns the result and the progress."""
    write_server_script()
    done = run_command(f"{command} --json", interrupt_at, env)
    assert f"Resuming an earlier search, with its {len(old.trials)} finished trials" in done.stderr
    result = json.loads(done.stdout)
    reported = [{key: trial[key] for key in ("settings", "qps", "predicted_s", "error")} for trial in old.trials]
    assert without_additions(result["trials"][: len(reported)], reported) == reported
    return result, done.stderr


def at_certifying(progress):
    return "Certifying" in progress


@pytest.mark.slow
def test_a_search_that_was_measuring_chooses_from_its_calibration_and_trials():
    old = unpack("engine-measuring")
    result, progress = resume("search engine.yaml --budget 10s", old, at_certifying)  # too short for another trial
    assert len(old.trials) == 1
    assert "Calibrating" not in progress and "Simulating" not in progress
    assert result["settings"].items() >= max(old.trials, key=lambda trial: trial["qps"])["settings"].items()
    # Its certification was cut short, and the finished search's was not.
    assert_same_format(sample_result("search") | {"attempts": []}, result)


@pytest.mark.slow
def test_a_search_that_was_certifying_goes_on_at_its_lower_rate_with_the_risk_that_is_left():
    old = unpack("external-certifying")
    result, progress = resume("search external.yaml --budget 12s", old)
    assert "Measuring" not in progress
    assert result["settings"] == old.state["choice"]["after"]["settings"]
    attempt = result["attempts"][0]
    assert attempt["qps"] == old.state["next rate"] < old.state["choice"]["qps"]
    assert attempt["risk"] == pytest.approx([0.03, 0.01, 0.005][old.state["attempts"]])
    assert shape_changes(sample_result("search")["attempts"][0], attempt) == []


@pytest.mark.slow
def test_a_finished_search_starts_afresh_and_its_study_stays():
    old = unpack("engine-finished")
    content = old.file.read_bytes()
    done = run_command("search engine.yaml", lambda progress: "Starting a server" in progress)
    assert "Resuming" not in done.stderr
    assert old.file.with_name(f"{old.key}-2.db").exists()
    assert old.file.read_bytes() == content
