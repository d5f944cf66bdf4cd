"""The HTML reports, opened in a real browser."""

import json
from pathlib import Path

import pytest

from support.browser import CHROMIUM, open_page
from support.commands import tune
from support.scripted_server import scripted_server
from tune.cli import app
from tune.tuner.bench import roofline

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not CHROMIUM, reason="needs chromium")]

MARKUP = '</script><img src=x onerror="console.log(1)"><a href="x">link</a> &lt;'


@pytest.mark.parametrize(("command", "plots"), [("serve --qps 50", 2), ("sweep --qps 25,50", 4)])
def test_a_servers_report_draws_and_keeps_prompts_and_errors_as_text(command, plots):
    Path("p.jsonl").write_text(json.dumps({"prompt": MARKUP}))

    def script(request):
        return request.reply(500, MARKUP) if len(request.server.bodies) == 9 else request.complete()

    with scripted_server(script) as server:
        flags = ["--base-url", server.url, "--tokenizer", "./none", "--num-prompts", 10, "--report", "r.html"]
        assert tune("bench", *command.split(), "workload.dataset=p.jsonl", *flags).returncode == 0
    body = open_page(Path("r.html"))
    assert body.count("js-plotly-plot") == plots
    assert "<img" not in body and 'href="x"' not in body.replace('&lt;a href="x"', "")
    assert "&lt;/script&gt;&lt;img src=x" in body.partition('class="hovertext"')[2]


@pytest.mark.parametrize(
    "command", ["latency --num-iters 2", "throughput --num-prompts 9", "sweep --batch --batch-sizes 1,2"]
)
def test_the_engines_reports_draw(tiny, command, monkeypatch):
    monkeypatch.setattr(roofline, "_STREAMED_BYTES", 16 << 20)
    monkeypatch.setattr(roofline, "_TIMING_S", 0.05)
    with pytest.raises(SystemExit, match=r"^0$"):
        app(["bench", *command.split(), tiny, "cache.memory=16MiB", "--report", "r.html"])
    assert open_page(Path("r.html")).count('class="trace ') >= 1
