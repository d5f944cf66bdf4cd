"""The commands of the released manual, grouped into sessions that run in order, on tiny models.

A folder with a model's name comes before the hub, so the manual's recipes stay as they are. A command is changed only
to take a free port, less time or fewer processes.
"""

import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import threading
from dataclasses import dataclass, field
from pathlib import Path

import httpx
from released.sample_machine import SAMPLES, run_command, write_server_script

from support import commands
from support.models import SMOLLM2

MANUAL = json.loads((SAMPLES / "manual.json").read_text())
INCONCLUSIVE = 4
SMALL = "server.port=0 cache.memory=32MiB"

# These are only parsed, and their recipes loaded.
NEEDS_A_CLUSTER = [
    "tune up llama70b",
    "tune up llama70b --headless --node-rank 1 --head 10.0.0.1:7460",
    "tune up llama70b 'cluster={launcher: ray, address: \"10.0.0.1:6379\", interface: eth0}'",
    "tune up --headless",
]
NEEDS_A_LARGE_MODEL = ["tune up recipes/llama8b.yaml", "tune up llama8b model.load_format=dummy"]


@dataclass(frozen=True)
class Step:
    """A command as the manual gives it, a pattern that its output must have, and what is changed to run it."""

    command: str
    pattern: str
    add: str = ""
    replace: dict = field(default_factory=dict)
    exit_code: int = 0

    def line(self):
        line = self.command
        for old, new in self.replace.items():
            line = line.replace(old, new)
        if address := re.search(r"http://127\.0\.0\.1:\d+", line):
            (deployment,) = commands.ps().values()
            line = line.replace(address[0], deployment["url"])
        return f"{line} {self.add}"


WITHOUT_A_SERVER = [
    Step("tune doctor", "torch"),
    Step("tune import config.yaml --out chat.yaml", "chat.yaml"),
    Step("tune import -- vllm serve OWNER/MODEL --max-num-seqs 32 --no-enable-prefix-caching", "max_num_seqs: 32"),
    Step("tune plan chat.yaml", "Weights"),
    Step("tune export k8s llama70b --image registry.example/tune:1 --out llama70b.k8s.yaml", "llama70b.k8s.yaml"),
    Step("tune validate --require-certificate", "Certificate: pass", add="certified.yaml"),
]

README = [
    Step("tune up recipes/smollm2.yaml -d", "Ready in", add=SMALL),
    Step(MANUAL["requests"][0], '"role":"assistant"'),
    Step("tune chat", "cut off", add="Hello --max-tokens 2 --temperature 0"),
    Step("tune bench serve --qps 10", "TTFT", add=f"{SMALL} --num-prompts 3"),
    Step(
        "tune bench serve --base-url http://127.0.0.1:8080 --endpoint /v1/chat/completions --max-concurrency 8",
        "TTFT",
        add="--num-prompts 8",
    ),
    Step("tune ps", "smollm2"),
    Step("tune down", "Stopped smollm2"),
]

# Each of these starts servers, or waits out a budget. The budgets are too short for a verdict on p99.
LONG_SESSIONS = {
    "measuring": [
        Step(
            "tune up smollm2 server.port=9000 cache.prefix_caching=false 'server.served_model_name=[chat, small]'",
            "Ready in",
            replace={"9000": "0"},
            add="-d",
        ),
        Step(
            "tune bench serve --qps 5 --slo p99_ttft=300ms --report run.html",
            "run.html",
            add="cache.prefix_caching=false --num-prompts 5",
        ),
        Step(
            "tune bench serve workload.dataset=trace.csv workload.length_scale=0.1 --speed 2 --duration 1m",
            "TTFT",
            replace={"1m": "1s"},
            add="cache.prefix_caching=false",
        ),
        Step(
            "tune verify --base-url http://127.0.0.1:8080 --slo p99_ttft=1s --qps 5 workload.input_len=256",
            "(?i)inconclusive",
            add="--budget 10s",
            exit_code=INCONCLUSIVE,
        ),
        Step("tune down --now", "Stopped smollm2"),
        Step("tune bench sweep --batch", "(?i)roofline", add="--batch-sizes 1,2"),
    ],
    "scaling": [
        Step("tune import config.yaml --out chat.yaml", "chat.yaml"),
        Step("tune up chat.yaml -d", "Ready in", add=f"{SMALL} device.threads=1 name=chat"),
        Step("tune logs -f chat", "Ready at"),
        Step("tune scale chat data=6", "Adding 1 replica", replace={"6": "2"}),
        Step("tune scale data=4", "parallel.data: 2 → 1", replace={"4": "1"}),
        Step("tune down chat", "Stopped chat"),
    ],
    "pools": [
        Step("tune up disaggregated", "Ready in", add=f"{SMALL} device.threads=1 name=chat -d"),
        Step("tune scale chat prefill=2 decode=6", "2 to prefill", replace={"6": "1"}),
    ],
    "embeddings": [
        Step("tune up minilm -d", "Ready in", add="server.port=0"),
        Step(MANUAL["requests"][1], '"index":1'),
    ],
    "heads": [
        Step(
            "tune train-draft smollm2 --method eagle3 --prompts chats.jsonl --budget 30m",
            "smollm2-eagle3",
            replace={"30m": "30s"},
        ),
        Step("tune up eagle", "Ready in", add=f"{SMALL} -d"),
    ],
    "tuning": [
        Step("tune search --slo p99_e2e=500ms", "smollm2.tuned.yaml", add="--budget 30s", exit_code=INCONCLUSIVE),
        Step("tune verify smollm2.tuned.yaml", "(?i)inconclusive", add="--qps 5 --budget 15s", exit_code=INCONCLUSIVE),
        Step("tune plan --predict", "(?i)saturat"),
    ],
    "tuning for two SLOs": [
        Step(
            "tune search --slo p99_ttft=1s --slo p99_itl=150ms",
            "smollm2.tuned.yaml",
            add="--budget 30s",
            exit_code=INCONCLUSIVE,
        ),
        Step(
            "tune verify NAME.tuned.yaml",
            "(?i)inconclusive",
            replace={"NAME": "smollm2"},
            add="--qps 5 --budget 15s",
            exit_code=INCONCLUSIVE,
        ),
        Step("tune plan NAME.tuned.yaml workload.input_len=500 --predict", "(?i)saturat", replace={"NAME": "smollm2"}),
    ],
    "another server": [
        Step(
            "tune search llamacpp model.name=model.gguf --slo p99_e2e=1s",
            "llamacpp.tuned.yaml",
            add="server.port=0 --budget 15s",
            exit_code=INCONCLUSIVE,
        ),
        Step("tune up llamacpp.tuned.yaml", "Ready in", add="-d"),
    ],
}


def link_model(name, target):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).symlink_to(Path(target).absolute())


def write_inputs(repository, monkeypatch):
    """Writes the files that the commands name. A scripted server stands in for llama.cpp's."""
    link_model(SMOLLM2, "llama")
    shutil.rmtree("eagle")  # which would hide the built-in recipe of that name
    shutil.copytree(repository / "recipes", "recipes")
    shutil.copyfile("prompts.jsonl", "chats.jsonl")
    Path("config.yaml").write_text(f"model: {SMOLLM2}\nserved-model-name: chat\nmax-num-seqs: 32\n")
    rows = [f"2024-05-10 00:00:0{second}.0,300,40\n" for second in range(4)]
    Path("trace.csv").write_text("".join(["TIMESTAMP,ContextTokens,GeneratedTokens\n", *rows]))

    write_server_script()
    Path("model.gguf").touch()
    Path("bin").mkdir()
    script = '#!/bin/sh\n[ "$1" = --version ] && exec echo version 1\nexec sh serve.sh "$6" "${11}" 0.05\n'
    Path("bin/llama-server").write_text(script)
    Path("bin/llama-server").chmod(0o755)
    monkeypatch.setenv("PATH", str(Path("bin").absolute()), prepend=os.pathsep)


def post_as_curl(words):
    url = next(word for word in words if word.startswith("http://"))
    name, value = words[words.index("-H") + 1].split(": ")
    return httpx.post(url, content=words[words.index("-d") + 1], headers={name: value}).raise_for_status().text


def follow_until(words, pattern):
    """Runs a command that never ends, and presses Ctrl-C at the first line with the pattern."""
    with subprocess.Popen([*commands.TUNE, *words[1:]], stdout=subprocess.PIPE, text=True) as process:
        timeout = threading.Timer(30, process.kill)
        timeout.start()
        try:
            line = next((line for line in process.stdout if re.search(pattern, line)), "")
        finally:
            timeout.cancel()
            process.send_signal(signal.SIGINT)
    assert process.returncode == 0
    return line


def run_session(steps):
    try:
        for step in steps:
            words = shlex.split(step.line())
            if words[0] == "curl":
                output = post_as_curl(words)
            elif "-f" in words:
                output = follow_until(words, step.pattern)
            else:
                is_tuning = words[1] in ("search", "verify", "plan")
                done = run_command(shlex.join(words[1:])) if is_tuning else commands.tune(*words[1:])
                output = done.stdout + done.stderr
                assert done.returncode == step.exit_code, f"{step.command}\n{output}"
            print(f"$ {shlex.join(words)}\n{output}")  # shown if the test fails
            assert re.search(step.pattern, output), step.command
    finally:
        for name in commands.ps():
            commands.tune("down", name, "--now")
