"""Mistakes on the command line."""

import pytest

from tune.cli import app
from tune.engine import ConfigError


@pytest.mark.parametrize(
    ("words", "key"),
    [
        ("plan --port 9000", "server.port"),
        ("plan a/b --max_num_seqs=4", "scheduler.max_num_seqs"),
        ("validate --cache.prefix_caching false", "cache.prefix_caching"),
    ],
)
def test_a_setting_typed_as_a_flag_is_answered_with_its_key(words, key):
    with pytest.raises(ConfigError, match=f"write the setting as {key}=VALUE"):
        app(words.split(), prog_name="tune")


@pytest.mark.parametrize(("words", "shown"), [("up --detatch", "--detach"), ("ps --port 1", "No such option")])
def test_other_unknown_flags_get_the_usual_error(capsys, words, shown):
    with pytest.raises(SystemExit, match="2"):
        app(words.split(), prog_name="tune")
    assert shown in capsys.readouterr().err
