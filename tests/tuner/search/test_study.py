"""What a study remembers between commands, and the migration of format 1."""

import json
from pathlib import Path

import msgspec
import optuna
import pytest

from tune.engine.errors import ConfigError
from tune.engine.kv_cache.spec import FullAttention, SlidingWindow
from tune.tuner.search.goal import Candidate
from tune.tuner.search.space import Space
from tune.tuner.search.state import SearchState, Selection, Trial
from tune.tuner.search.study import Proposal, open_study

SPACE = Space(own={"knob": 1}, choices={"knob": [1, 2]})
STORAGE = "sqlite:///home/studies/key-1.db"


def opened():
    return open_study("key", SPACE, 0.0, 0)


def write_study(attributes):
    Path("home/studies").mkdir(parents=True)
    study = optuna.create_study(storage=STORAGE, study_name="tune", direction="maximize")
    for name, value in attributes.items():
        study.set_user_attr(name, value)


def stored_attributes():
    return optuna.load_study(storage=STORAGE, study_name="tune").user_attrs


def test_a_study_resumes_with_its_state_and_trials_until_it_is_finished():
    selection = Selection(before=Candidate({"knob": 1}, 2.0), after=Candidate({"knob": 2}, 3.0), qps=2.5)
    trial = Trial(settings={"knob": 2}, qps=3.0)
    with opened() as study:
        assert not study.is_resumed
        study.tell(Proposal({"knob": 1}), 2.0)  # a prediction, which is no trial
        study.tell(Proposal(trial.settings), trial.qps, trial)
        study.state.selection = selection
        study.save_state()
        with pytest.raises(ConfigError, match="already running"), opened():
            pass
    with opened() as study:
        assert (study.is_resumed, study.state, study.trials) == (True, SearchState(selection=selection), [trial])
        study.state.is_finished = True
        study.save_state()
    with opened() as study:
        assert (study.is_resumed, study.state, study.trials) == (False, SearchState(), [])


def test_every_attribute_of_format_1_is_migrated_and_then_emptied(repository):
    (sample,) = (repository / "tests/released/samples/calibrations/windowed").iterdir()
    calibration = json.loads(sample.read_text())
    idle = {"measured_s": {"p99_e2e": 0.1}, "missed": [], "request_s": 0.2, "cut_short": False}
    own = {"settings": {"knob": 1}, "qps": 2.0}
    best = {"settings": {"knob": 2}, "qps": 3.0}
    screening = {"candidates": [own, best], "effects": {"knob": [own, best]}, "leader": best}
    write_study(
        {
            "version": 1,
            "closed": False,
            "budget": 600.0,
            "context": 512,
            "builds": {
                '{"knob": 1}': {"floor": idle, "calibration": calibration, "steps": []},
                '{"knob": 2}': {"floor": None, "calibration": None, "steps": []},
            },
            "requests in a simulation": 250,
            "screening": screening,
            "working settings": {"knob": 2},
            "floor": idle,
            "layouts": [{"knob": 1}],
            "choice": {"before": own, "after": best, "qps": 2.5},
            "attempts": 2,
            "next rate": 1.5,
        }
    )
    for _ in range(2):  # the second time from what the first has written
        with opened() as study:
            state = study.state
        assert (state.budget_s, state.context_len, state.requests_per_simulation) == (600, 512, 250)
        assert (state.attempt_history.num_attempts, state.attempt_history.next_qps) == (2, 1.5)
        assert (state.working_settings, state.layouts) == ({"knob": 2}, [{"knob": 1}])
        assert (state.selection.after, state.selection.qps) == (Candidate({"knob": 2}, 3.0), 2.5)
        assert msgspec.to_builtins([state.screening, state.idle_latency]) == [screening, idle]
        started = state.variants['{"knob": 1}']
        assert started.idle_latency == state.idle_latency
        assert started.calibration.info.groups.kinds == (FullAttention(), SlidingWindow(24))
        assert msgspec.to_builtins(started.calibration.cost) == calibration["cost"]
        assert state.variants['{"knob": 2}'].calibration is None
    assert [name for name, value in stored_attributes().items() if value is not None] == ["state"]


@pytest.mark.parametrize(
    "attributes",
    [{"version": 1, "closed": True, "attempts": 1}, {"state": {"version": 4, "budget_s": 60}}],
    ids=["finished in format 1", "of a later format"],
)
def test_a_study_that_cannot_be_resumed_is_left_alone(attributes):
    write_study(attributes)
    with opened() as study:
        assert not study.is_resumed
    assert stored_attributes() == attributes
    assert Path("home/studies/key-2.db").exists()
