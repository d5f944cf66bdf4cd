"""A deployment's log: rotation, reading, and what it does with text from outside."""

import json
from contextlib import closing

from tune.tuner.deploy.registry import log
from tune.tuner.recipe.schema import Logs


def test_rotation_bounds_the_files_and_reading_goes_across_them():
    with closing(log.Log("chat", Logs(format="json", max_size="1KiB", keep=2))) as writer:
        for number in range(100):
            writer.write("info", "engine", "line", number=number)
    sizes = [file.stat().st_size for file in log.file_of("chat").parent.iterdir()]
    assert len(sizes) == 3 and max(sizes) <= 1024
    numbers = [json.loads(line)["number"] for line in log.read(log.find(None), None, follow=False)]
    assert numbers == list(range(100 - len(numbers), 100)) and len(numbers) > 15


def test_following_misses_no_line_across_rotations():
    with closing(log.Log("chat", Logs(max_size="1KiB"))) as writer:
        writer.write("info", "engine", "first")
        with closing(log.read(log.file_of("chat"), 1, follow=True)) as lines:
            assert next(lines).endswith("first\n")
            for start in (0, 10, 20):
                for number in range(start, start + 10):
                    writer.write("info", "engine", f"line {number}")
                assert [int(next(lines).split()[-1]) for _ in range(10)] == list(range(start, start + 10))
    assert log.file_of("chat").with_suffix(".log.1").exists()


def test_text_from_outside_cannot_pass_for_a_line_or_control_a_terminal():
    with closing(log.Log("chat", Logs())) as writer:
        writer.write("info", "server", "a\x1b[2J\nb", path="/x\n2026 error y\x1b")
    first, second = log.read(log.file_of("chat"), None, follow=False)
    assert first.endswith("a\\x1b[2J\n") and second == '  b path="/x\\n2026 error y\\u001b"\n'
