"""Checks that this checkout gives the tokens of another, such as the last release, and exits with 1 if it does not.

The cases are tiny random models of every family on every backend, then each feature and each layout. Logprobs and
embeddings must be equal to the bit on the native backend, and close on the others.

The cases avoid two changes that docs/changelog.md lists. Each states its dtype, since a GPU's `auto` has changed.
Phi-3's sequences are all beyond its original context, or its max_model_len is within that.
"""

import argparse
import contextlib
import hashlib
import json
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support import drafts
from support.families import FAMILIES, ORIGINAL, WINDOW, save_adapter, save_family

WORKER = Path(__file__).with_name("same_tokens_worker.py")
BACKENDS = ("native", "reference", "triton")
TOLERANCE = 1e-3  # off the native backend, sums may be taken in another order
ADAPTED = ("llama, linear", "gemma3", "gpt2")  # the families that get adapters
Answers = dict[str, Any]  # as the worker prints them


@dataclass(frozen=True, kw_only=True)
class Case:
    """An engine and a batch of requests for it. Paths are relative to the folder of the checkpoints."""

    model: str
    knobs: dict[str, Any] = field(default_factory=dict)  # keywords of LLM
    call: Literal["generate", "generate_async", "embed"] = "generate"
    prompt_lens: tuple[int, ...] = (1, 15, 33, WINDOW + 11, WINDOW + 12, 100) * 2
    max_tokens: int = 24
    repeats: bool = False  # whether the batch is sent again, to hit the prefix cache
    on_pretend_gpu: bool = False  # which adds captured graphs and overlapped steps to the Triton backend

    def with_knobs(self, **knobs: Any) -> "Case":
        return replace(self, knobs=self.knobs | knobs)


def base_case(model: str, backend: str) -> Case:
    knobs = {"backend": backend, "dtype": "float32", "threads": 1, "cache_memory": "8MiB", "max_model_len": 128}
    case = Case(model=model, knobs=knobs | {"max_num_seqs": 16, "max_num_batched_tokens": 128})
    if backend == "triton":  # the interpreter is slow
        return replace(case, prompt_lens=(WINDOW + 5, 5), max_tokens=3)
    return case


def crowded(case: Case, bytes_per_token: int) -> Case:
    """Chunks the prompts, and gives the cache room for a third of the batch, so that requests are preempted."""
    return case.with_knobs(cache_memory=256 * bytes_per_token, max_num_batched_tokens=23)


def family_cases() -> Iterator[tuple[str, Case]]:
    for backend in BACKENDS:
        for family in FAMILIES:
            case = base_case(family, backend)
            if family == "bert":
                case = replace(case, call="embed")
            if family == "phi3":
                short = tuple(min(length, ORIGINAL - case.max_tokens) for length in case.prompt_lens)
                yield f"{backend} phi3, short", replace(case, prompt_lens=short).with_knobs(max_model_len=ORIGINAL)
                case = replace(case, prompt_lens=tuple(max(length, ORIGINAL + 1) for length in case.prompt_lens))
            yield f"{backend} {family}", case
            if backend == "native":
                yield f"native {family}, bfloat16", case.with_knobs(dtype="bfloat16")
                yield f"native {family}, int8", case.with_knobs(quantization="int8")


def feature_cases() -> Iterator[tuple[str, Case]]:
    layer_bytes = 2 * drafts.KV_HEADS * drafts.HEAD * 4  # of a token's float32 key and value
    for backend in BACKENDS:
        plain = base_case("target", backend)
        yield f"{backend} int8", base_case("llama, linear", backend).with_knobs(quantization="int8")
        for family in ADAPTED[:1] if backend == "triton" else ADAPTED:
            adapters = {name: f"{family}/{name}" for name in ("a", "b")}
            yield f"{backend} adapters, {family}", base_case(family, backend).with_knobs(adapters=adapters)
        if backend == "triton":
            continue
        yield f"{backend} prefix caching", replace(plain, repeats=True)
        yield f"{backend} prefix caching, window", replace(base_case("qwen2", backend), repeats=True)
        yield f"{backend} preemption", crowded(plain, drafts.LAYERS * layer_bytes)
        yield f"{backend} preemption, window", crowded(base_case("qwen2", backend), 3 * layer_bytes)

    native = base_case("target", "native")
    yield "native float16", native.with_knobs(dtype="float16")
    yield "native eager", native.with_knobs(enforce_eager=True)
    yield "native overlapped steps", native.with_knobs(async_scheduling=True)
    yield (
        "native offload",
        replace(crowded(native, drafts.LAYERS * layer_bytes), repeats=True).with_knobs(offload="store"),
    )
    # Two blocks hold the two prompts, and run out as those grow.
    on_gpu = replace(base_case("llama, linear", "triton"), on_pretend_gpu=True, prompt_lens=(14, 15), max_tokens=4)
    on_gpu = on_gpu.with_knobs(max_num_seqs=2, max_num_batched_tokens=16, max_model_len=32)
    yield "triton graphs and preemption", on_gpu.with_knobs(cache_memory=2 * 16 * 3 * layer_bytes)


def draft_cases() -> Iterator[tuple[str, Case]]:
    """With `match` no draft changes a token. With `rejection` drafts do, so those cases compare the drafters."""
    for name in ("ngram", *drafts.METHODS):
        for acceptance in ("match", "rejection"):
            knobs = drafts.settings(Path(), name, acceptance=acceptance)
            yield f"native draft {name}, {acceptance}", base_case("target", "native").with_knobs(**knobs)
    for name in ("ngram", "draft", "medusa", "eagle", "eagle3"):
        knobs = drafts.settings(Path(), name, acceptance="rejection", num_speculative_tokens=2)
        yield f"reference draft {name}", base_case("target", "reference").with_knobs(**knobs)
        on_triton = replace(base_case("target", "triton"), prompt_lens=(4, 5))
        yield f"triton draft {name}", on_triton.with_knobs(**knobs)


def layout_cases() -> Iterator[tuple[str, Case]]:
    one_replica = base_case("qwen2", "native")
    replicas = replace(one_replica, call="generate_async")
    yield "native tensor", one_replica.with_knobs(tensor_parallel_size=2)
    yield "native pipeline", one_replica.with_knobs(pipeline_parallel_size=2)
    yield "native data", replicas.with_knobs(data_parallel_size=2)
    yield (
        "native expert",
        replace(replicas, model="qwen3_moe").with_knobs(data_parallel_size=2, enable_expert_parallel=True),
    )
    yield (
        "native disaggregated",
        replicas.with_knobs(disaggregation={"prefill": 1, "decode": 1, "min_prompt_tokens": 16}),
    )


def save_checkpoints(folder: Path) -> None:
    """A folder that exists is whole, and stays as it is, since cached answers belong to it."""
    if folder.exists():
        return
    partial = folder.with_suffix(".partial")
    shutil.rmtree(partial, ignore_errors=True)
    drafts.save_all(partial)
    for family in FAMILIES:
        model = save_family(partial / family, family)
        if family in ADAPTED:
            save_adapter(partial / family / "a", model, seed=1, r=4)
            save_adapter(partial / family / "b", model, seed=2, r=8)
    partial.rename(folder)


@contextlib.contextmanager
def answering(python: str, cases: list[Case], checkpoints: Path) -> Iterator[Iterator[Answers]]:
    """Starts one process for all the cases, and yields their answers as they come."""

    def answers() -> Iterator[Answers]:
        yield from map(json.loads, process.stdout)
        sys.exit(f"{python} ended with code {process.wait()} before its last case")

    if not cases:
        yield iter(())
        return
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([python, "-P", WORKER.absolute()], cwd=checkpoints, text=True, **pipes) as process:
        json.dump([asdict(case) for case in cases], process.stdin)
        process.stdin.close()
        yield answers()


def cache_file(folder: Path, python: str, case: Case) -> Path:
    key = json.dumps([python, WORKER.read_text(), asdict(case)])
    return folder / f"{hashlib.sha256(key.encode()).hexdigest()[:16]}.json"


def difference(case: Case, own: Answers, other: Answers) -> str | None:
    for side, answers in (("this checkout", own), ("the other", other)):
        if "error" in answers:
            return f"{side} failed with {answers['error']}"
    if len(own["tokens"]) != len(other["tokens"]):
        return f"{len(own['tokens'])} answers here, and {len(other['tokens'])} there"
    for index, (here, there) in enumerate(zip(own["tokens"], other["tokens"], strict=True)):
        if here != there:
            return f"answer {index} is {here} here, and {there} there"
    if len(own["values"]) != len(other["values"]):
        return f"{len(own['values'])} values here, and {len(other['values'])} there"
    tolerance = 0.0 if case.knobs["backend"] == "native" else TOLERANCE
    gaps = [abs(here - there) for here, there in zip(own["values"], other["values"], strict=True) if here != there]
    if not all(gap <= tolerance for gap in gaps):  # a NaN fails too
        return f"the same tokens, but logprobs or embeddings differ by up to {max(gaps):.2g}"
    return None


def compare(cases: dict[str, Case], python: str, folder: Path) -> int:
    """Prints a line for each case, and returns how many differ. The two sides run at the same time."""
    checkpoints = folder / "checkpoints"
    save_checkpoints(checkpoints)
    files = {name: cache_file(folder, python, case) for name, case in cases.items()}
    uncached = {name: case for name, case in cases.items() if not files[name].exists()}
    num_different = 0
    with (
        answering(python, list(uncached.values()), checkpoints) as others,
        answering(sys.executable, list(cases.values()), checkpoints) as owns,
    ):
        for name, case in cases.items():
            start = time.monotonic()
            other = next(others) if name in uncached else json.loads(files[name].read_text())
            if name in uncached and "error" not in other:
                files[name].write_text(json.dumps(other))
            own = next(owns)
            if found := difference(case, own, other):
                num_different += 1
                verdict = f"DIFFERENT: {found}"
            else:
                verdict = f"same: {sum(map(len, own['tokens']))} tokens, {len(own['values'])} values"
            print(f"{name:44} {time.monotonic() - start:5.1f} s  {verdict}", flush=True)
    return num_different


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("python", help="an interpreter in which the other checkout is installed in editable mode")
    parser.add_argument("--cases", metavar="REGEX", default="", help="run only the cases with a matching name")
    parser.add_argument(
        "--cache",
        metavar="FOLDER",
        type=Path,
        help="keeps the checkpoints and the other's answers; delete it when the other checkout or the machine changes",
    )
    given = parser.parse_args()
    every_case = dict([*family_cases(), *feature_cases(), *draft_cases(), *layout_cases()])
    cases = {name: case for name, case in every_case.items() if re.search(given.cases, name)}
    if not cases:
        parser.error(f"no case matches {given.cases}; the cases are: {'; '.join(every_case)}")
    if (python := shutil.which(given.python)) is None:
        parser.error(f"{given.python} is not a program")
    with tempfile.TemporaryDirectory() as temporary:
        num_different = compare(cases, str(Path(python).absolute()), (given.cache or Path(temporary)).absolute())
    print(f"{num_different} of {len(cases)} cases differ")
    sys.exit(1 if num_different else 0)


if __name__ == "__main__":
    main()
