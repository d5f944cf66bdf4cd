"""Makes samples/ with the interpreter of the released version. README.md says how to run it."""

import gzip
import inspect
import json
import os
import re
import runpy
import shlex
import shutil
import socket
import sys
import time
from pathlib import Path
from unittest import mock

from sample_machine import SAMPLES, run_command, sample_machine, write_server_script

FOLDER = Path("/tmp/tune-samples")  # some samples name the folder in which they were made
HOME = FOLDER / "home"
INCONCLUSIVE = 4
INTERRUPTED = 130

RECIPES = {
    "engine.yaml": """\
model: {name: ./llama}
device: {threads: 1}
cache: {memory: 32MiB}
scheduler: {max_num_seqs: 1}
workload: {input_len: 64, output_len: 200}
slo: {p50_e2e: 300ms}
search:
  space:
    scheduler.max_num_seqs: [1, 4, 16]
    scheduler.max_num_batched_tokens: [64, 512]
    scheduler.long_prefill_token_threshold: [0]
    cache.block_size: [16]
""",
    "layouts.yaml": """\
model: {name: ./llama}
cache: {memory: 32MiB}
slo: {p50_e2e: 2s}
search:
  space: {parallel.data: [1, 2]}
""",
    # An idle server misses the SLO with the recipe's own answer_s.
    "external.yaml": """\
model: {name: scripted}
external:
  command: [sh, serve.sh, "{port}", "{slots}", "{answer_s}"]
  params: {slots: [1, 4], answer_s: [0.3, 0.05]}
  version_command: [echo, version 1]
slo: {p50_e2e: 150ms}
""",
    # The cache is so small that the prediction depends on which layers have a window.
    "windowed.yaml": """\
model: {name: ./windowed, max_model_len: 512}
device: {threads: 1}
cache: {memory: 256KiB}
workload: {input_len: 200, output_len: 100}
slo: {p90_e2e: 1s}
""",
}


def act_as_tune():
    """A sample shows a format and claims no speed, so load from other programs does not void its measurements."""
    from tune.cli import main
    from tune.tuner.search.outside import OutsideLoad

    del sys.argv[1]
    with sample_machine(), mock.patch.object(OutsideLoad, "share", lambda _: 0.0):
        main()


def run(command, interrupt_at=None, env=None):
    done = run_command(f"tune {command}", interrupt_at, env, script=__file__)
    print(f"$ tune {command}\n{done.stderr}", flush=True)
    return done


def tune(command, interrupt_at=None, env=None):
    done = run(command, interrupt_at, env)
    assert done.returncode == (INTERRUPTED if interrupt_at else 0), done.returncode
    return done.stdout


def keep(source, name=None):
    target = SAMPLES / (name or source)
    target.parent.mkdir(parents=True, exist_ok=True)
    if Path(source).is_dir():
        shutil.rmtree(target, ignore_errors=True)
        shutil.copytree(source, target, copy_function=shutil.copyfile)
    else:
        shutil.copyfile(source, target)


def keep_result(name, text):
    (SAMPLES / "results").mkdir(exist_ok=True)
    (SAMPLES / f"results/{name}.json").write_text(text)


def keep_study(name):
    (file,) = HOME.glob("studies/*.db")
    folder = SAMPLES / "studies" / name
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    (folder / f"{file.name}.gz").write_bytes(gzip.compress(file.read_bytes(), mtime=0))


def inputs():
    """The models, the adapter and the prompts. Fingerprints hash their bytes, so they are kept too."""
    import torch

    sys.path.append(str(Path(__file__).parents[1]))
    from support.families import save_adapter, save_family
    from support.models import save_llama

    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 2}
    # Its next token is all but fixed by its last one, which heads learn within seconds.
    llama = save_llama(Path("llama"), **sizes, num_hidden_layers=4, initializer_range=0.02)
    llama.model.embed_tokens.weight.data *= 30
    llama.lm_head.weight.data *= 100
    llama.to(torch.bfloat16).save_pretrained("llama")
    windowed = save_family(Path("windowed"), "qwen2", **sizes, num_hidden_layers=2, sliding_window=24)
    save_adapter("adapter", windowed, seed=0, r=2)
    os.remove("adapter/README.md")
    windowed.to(torch.bfloat16).save_pretrained("windowed")
    Path("prompts.jsonl").write_text("".join(json.dumps({"prompt": f"{n} {chr(n)}"}) + "\n" for n in range(40, 240)))
    for name in ("llama", "windowed", "adapter", "prompts.jsonl"):
        keep(name)


def heads():
    for method in ("medusa", "eagle", "eagle3"):
        settings = "llama cache.memory=32MiB device.threads=1 speculative.num_speculative_tokens=2"
        training = f"--method {method} --prompts prompts.jsonl --budget 30s --out {method} --force"
        tune(f"train-draft {settings} speculative.method=none {training}")
        keep(method)
        drafts = f"speculative.method={method.removesuffix('3')} speculative.model={method} speculative.adaptive=false"
        workload = "workload.dataset=prompts.jsonl --output-len 24 --num-prompts 64"
        keep_result(f"throughput-{method}", tune(f"bench throughput {settings} {drafts} {workload} --json"))


def kv():
    """Entries are named by the instruction set, and every processor has the portable one."""
    from tune.engine import LLM, SamplingParams

    shutil.rmtree("kv", ignore_errors=True)
    eagle = {"speculative_config": {"method": "eagle", "model": "eagle", "adaptive": False}}
    cases = {
        "plain": {"model": "llama", "knobs": {}, "salt": None, "adapter": None},
        "eagle": {"model": "llama", "knobs": eagle, "salt": None, "adapter": None},
        "window": {"model": "windowed", "knobs": {"dtype": "float32"}, "salt": None, "adapter": None},
        "adapter and salt": {
            "model": "windowed",
            "knobs": {"dtype": "float32", "adapters": {"tuned": "adapter"}},
            "salt": "tenant",
            "adapter": "tuned",
        },
    }
    for number, case in enumerate(cases.values()):
        case["knobs"] |= {"isa": "portable", "threads": 1, "cache_memory": "4MiB"}
        case["knobs"] |= {"offload": "shared_storage", "kv_store": {"path": "kv"}}
        case["prompt"] = list(range(10 + number, 62 + number))
        params = SamplingParams(temperature=0, max_tokens=6, logprobs=0, ignore_eos=True, cache_salt=case["salt"])
        for _ in range(2):  # the second engine finds what the first stored
            llm = LLM(case["model"], **case["knobs"])
            (output,) = llm.generate(case["prompt"], params, use_tqdm=False, lora_request=case["adapter"])
        case["cached_tokens"] = output.num_cached_tokens
        case["tokens"] = output.outputs[0].token_ids
        case["logprob"] = output.outputs[0].cumulative_logprob
    keep("kv")
    keep_result("kv", json.dumps(cases))


def deployment():
    """The record and log of a running deployment, what its supervisor answers, and the benchmarks."""
    from tune.tuner.deploy import control

    tune("up engine.yaml server.port=0 'server.served_model_name=${SERVED_AS:-chat}' -d")
    try:
        for rate in (10, 20):
            flags = f"--qps {rate} --num-prompts 40 --output-len 8 --slo p50_e2e=5s --goodput ttft:500"
            keep_result(f"serve-{rate}", tune(f"bench serve engine.yaml {flags} --save-detailed --json"))
        keep_result(
            "compare", tune(f"bench compare {SAMPLES}/results/serve-10.json {SAMPLES}/results/serve-20.json --json")
        )
        time.sleep(3)  # until the figures of `ps` have settled
        (file,) = HOME.glob("deployments/*.json")
        keep(file, "deployment/record.json")
        request = control.line_of(control.Describe())
        with socket.socket(socket.AF_UNIX) as connection:
            connection.connect(control.socket_path(json.loads(file.read_text())["socket_folder"]))
            connection.sendall(request)
            (SAMPLES / "deployment/request.json").write_bytes(request)
            (SAMPLES / "deployment/reply.json").write_bytes(connection.makefile("rb").readline())
        keep_result("ps", tune("ps --json"))
    finally:
        tune("down")
    keep_result("latency", tune("bench latency engine.yaml --output-len 8 --num-iters 4 --json"))


def calibration():
    keep_result("plan", tune("plan windowed.yaml --json"))
    keep_result("prediction-windowed", tune("plan windowed.yaml --calibrate --json"))
    keep(HOME / "calibrations", "calibrations/windowed")


def layouts():
    tune("search layouts.yaml --budget 3m", lambda progress: "Measuring" in progress)
    keep_study("layouts")


def external():
    def within_the_second_attempt(progress):
        if progress.count("Certifying") < 2:
            return False
        time.sleep(1)  # before its first request, the first attempt's verdict would finish the study
        return True

    search = "search external.yaml --budget 60s --json"
    tune(search, lambda progress: "Measuring" in progress)
    keep_study("external-before-trials")
    tune(search, lambda progress: "Certifying" in progress)
    # A server that has become slow fails the attempt, so the study gets a lower rate for the next one.
    tune(search, within_the_second_attempt, {"SLOWED_ANSWER_S": "0.16"})
    keep_study("external-certifying")


def engine():
    search = "search engine.yaml --budget 2m --json"
    tune(search, lambda progress: "Trial 1" in progress)
    keep_study("engine-measuring")
    for _ in range(3):  # an inconclusive search goes on with the same command
        done = run(search)
        if done.returncode != INCONCLUSIVE:
            break
    assert done.returncode == 0, done.returncode
    keep_result("search", done.stdout)
    keep_study("engine-finished")
    keep("engine.tuned.yaml", "certified.yaml")
    keep(HOME / "calibrations", "calibrations/engine")
    keep_result("prediction-engine", tune("plan engine.tuned.yaml --predict --json"))


def verify():
    keep_result("verify", tune("verify certified.yaml --slo p50_e2e=2s --budget 90s --json"))


def python_api():
    """Returns the public classes and the engines' methods, each with the names of its parameters."""
    from tune import engine

    functions = {name: getattr(engine, name) for name in engine.__all__}
    for name in ("LLM.generate", "LLM.chat", "LLM.beam_search", "LLM.embed"):
        functions[name] = getattr(engine.LLM, name.partition(".")[2])
    for name in ("AsyncLLM.generate", "AsyncLLM.embed", "AsyncLLM.abort"):
        functions[name] = getattr(engine.AsyncLLM, name.partition(".")[2])

    def named_parameters(function):
        parameters = inspect.signature(function).parameters.values()
        return " ".join(each.name for each in parameters if each.kind != each.VAR_KEYWORD and each.name != "self")

    return {name: "" if name.endswith("Error") else named_parameters(each) for name, each in functions.items()}


def manual():
    """The examples of the manual, and every flag and key of its reference tables."""
    from tune import cli

    root = Path(cli.__file__).resolve().parent
    text = "\n".join(page.read_text() for page in (root / "README.md", *sorted(root.glob("docs/*.md"))))
    blocks = {language: re.findall(rf"(?s)```{language}\n(.*?)```", text) for language in ("sh", "yaml", "python")}
    lines = [line for block in blocks["sh"] for line in block.replace("\\\n", "").splitlines()]
    commands = [line for line in lines if line.startswith("tune ")]
    # In running text, most commands are only named, or have placeholders.
    for command in re.findall(r"`(tune [^`[|>]*)[^`]*`", text):
        if re.search(r" --|=| up [a-z]", command) and not command.endswith(("--base-url", "--help")):
            commands.append(command)
    generate = runpy.run_path(str(root / "docs/generate.py"))
    flags = {
        words: [name for each in command.params for name in each.opts + each.secondary_opts if name.startswith("-")]
        for words, command in generate["every_command"]()
    }
    content = {
        "commands": list(dict.fromkeys(shlex.join(shlex.split(line, comments=True)) for line in commands)),
        "requests": [shlex.join(shlex.split(line)) for line in lines if line.startswith("curl ")],
        "scripts": sorted(set(re.findall(r"python (benchmarks/\w+\.py)", text))),
        "python_api": python_api(),
        "recipes": blocks["yaml"],
        "python": blocks["python"],
        "flags": {words: " ".join(names) for words, names in flags.items()},
        "keys": list(generate["declared_knobs"]()),
        "built_in_recipes": sorted(file.stem for file in root.glob("recipes/*.yaml")),
    }
    (SAMPLES / "manual.json").write_text(json.dumps(content, indent=1) + "\n")


def main():
    in_order = (manual, inputs, heads, kv, deployment, calibration, layouts, external, engine, verify)
    parts = {each.__name__: each for each in in_order}
    SAMPLES.mkdir(exist_ok=True)
    for name, text in RECIPES.items():
        (SAMPLES / name).write_text(text)
    os.environ |= {"TUNE_HOME": str(HOME), "CUDA_VISIBLE_DEVICES": ""}
    FOLDER.mkdir()
    try:
        shutil.copytree(SAMPLES, FOLDER, dirs_exist_ok=True)
        os.chdir(FOLDER)
        write_server_script()
        for name in sys.argv[1:] or parts:
            shutil.rmtree(HOME, ignore_errors=True)
            parts[name]()
    finally:
        shutil.rmtree(FOLDER)


if __name__ == "__main__":
    if sys.argv[1:2] == ["tune"]:
        act_as_tune()
    else:
        main()
