"""The HTML reports, opened in a real browser."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from support.commands import tune
from support.scripted_server import scripted_server

CHROMIUM = shutil.which("chromium")
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs chromium")

MARKUP = '</script><img src=x onerror="console.log(1)"><a href="x">link</a> &lt;'
# Points at the first request of the timeline, if the page has one.
HOVER = """<script>addEventListener("load", () => {
  const plot = [...document.querySelectorAll(".js-plotly-plot")].find(plot => plot.data[0].hovertext);
  if (plot) Plotly.Fx.hover(plot, [{curveNumber: 0, pointNumber: 0}]);
})</script>"""


def open_page(path):
    """Returns the drawn body. A request to any network would break the page's policy, which is logged."""
    path.write_text(path.read_text().replace("</body>\n</html>", f"{HOVER}</body></html>"))
    quiet = ["background-networking", "component-update", "sync", "gpu", "quic"]
    flags = ["--headless", "--no-first-run", *(f"--disable-{part}" for part in quiet), "--user-data-dir=profile"]
    flags += ["--host-resolver-rules=MAP * ~NOTFOUND", "--enable-logging=stderr", "--virtual-time-budget=5000"]
    flags += ["--no-sandbox"] * (os.geteuid() == 0)
    shown = subprocess.run(
        [CHROMIUM, *flags, "--dump-dom", path.resolve().as_uri()], capture_output=True, text=True, timeout=120
    )
    assert [line for line in shown.stderr.splitlines() if "CONSOLE" in line] == []
    return re.sub(r"<script.*?</script>", "", shown.stdout.rpartition("<body>")[2], flags=re.S)


@pytest.mark.parametrize(("command", "plots"), [("serve --qps 50", 2), ("sweep --qps 25,50", 4)])
def test_a_servers_report_draws_and_keeps_prompts_and_errors_as_text(command, plots):
    Path("p.jsonl").write_text(json.dumps({"prompt": MARKUP}))

    def script(exchange):
        return exchange.reply(500, MARKUP) if len(exchange.server.bodies) == 9 else exchange.complete()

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
def test_the_engines_reports_draw(tiny, command):
    assert tune("bench", *command.split(), tiny, "cache.memory=16MiB", "--report", "r.html").returncode == 0
    assert open_page(Path("r.html")).count('class="trace ') >= 1


@pytest.mark.alone
def test_a_searchs_report_draws(tiny):
    flags = ["--slo", "p50_e2e=1s", "--slo", "p90_itl=50ms", "--budget", "35s", "--report", "r.html"]
    assert tune("search", tiny, "cache.memory=16MiB", "workload.output_len=64", *flags).returncode in (0, 4)
    body = open_page(Path("r.html"))
    assert body.count("js-plotly-plot") == 3 and "Which knobs mattered" in body and "after, simulated" in body
