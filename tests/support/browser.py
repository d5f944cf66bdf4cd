"""Opens an HTML report in a real browser."""

import os
import re
import shutil
import subprocess

CHROMIUM = shutil.which("chromium")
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
    if os.geteuid() == 0:
        flags.append("--no-sandbox")
    shown = subprocess.run(
        [CHROMIUM, *flags, "--dump-dom", path.resolve().as_uri()], capture_output=True, text=True, timeout=120
    )
    assert [line for line in shown.stderr.splitlines() if "CONSOLE" in line] == []
    return re.sub(r"<script.*?</script>", "", shown.stdout.rpartition("<body>")[2], flags=re.S)
