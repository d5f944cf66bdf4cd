"""`tune train-draft` from end to end: answer, train, judge, write."""

import json
import os
import shlex
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save

from tune.engine.errors import ConfigError, EngineError
from tune.engine.models import families
from tune.engine.models.drafts.eagle import taps_of
from tune.engine.models.drafts.files import HEAD_FILES, HEADS_VERSION, HEADS_VERSION_KEY
from tune.engine.models.loading import checkpoint_files, hub
from tune.kernels import host
from tune.tuner.distil import students, training
from tune.tuner.distil.answers import Answer, Answerer
from tune.tuner.distil.teacher import Teacher
from tune.tuner.recipe.schema import Recipe
from tune.tuner.report.sheet import Sheet
from tune.tuner.report.terminal import say
from tune.tuner.storage import saving
from tune.tuner.workload.dataset import Dataset

FORMAT_VERSION = 1
_ANSWERING = 0.5  # of the budget
_JUDGED_POSITIONS, _JUDGED_SHARE = 5000, 0.05  # at most
_LINES = 10  # of progress, in each stage


def train_draft(
    recipe: Recipe, method: str, prompts: str | None, budget_s: float, out: Path, seed: int, force: bool
) -> dict[str, Any]:
    """A download is not charged to the budget. Ctrl-C during training keeps the heads as they are."""
    if recipe.external or recipe.model.load_format == "dummy":
        raise ConfigError("heads are trained with tune's own engine and real weights")
    dataset = Dataset(
        recipe.changed({"workload.dataset": prompts or recipe.workload.dataset}).workload, recipe.model, say
    )
    if not dataset.has_text:
        raise ConfigError("this needs text: give --prompts a file of prompts or chats like those that you will serve")
    _check_folder(out, force)
    if hub.read_config(recipe.model, hub.locate(recipe.model, weights=False))["model_type"] != "llama":
        raise ConfigError(
            "heads can be trained only for the Llama family; for others, use speculative.method=ngram or draft"
        )
    folder = hub.locate(recipe.model)
    assert folder
    start, config = time.monotonic(), hub.read_config(recipe.model, folder)
    taps = taps_of(families.read(config).num_layers) if method == "eagle3" else ()

    say("Loading the model")
    answerer, end = Answerer(recipe.engine, folder, taps), start + budget_s * _ANSWERING
    answers, place = answerer.answer(dataset.draw(seed, None), seed, end, _teller("Answering", end)), answerer.place
    del answerer
    judged, answers = _set_aside(answers)
    if not answers or not judged:
        raise EngineError("too few answers to train on and to judge by; raise --budget, or give more prompts")

    torch.manual_seed(seed)
    torch.set_num_threads(host.usable_cores() if recipe.device.threads == "auto" else recipe.device.threads)
    teacher, interrupted = Teacher(folder, config, answers, place), False
    student = _student(method, teacher, recipe.speculative.num_speculative_tokens).to(place)
    before, untrained = time.monotonic(), training.agreement(student, teacher, judged)
    end = start + budget_s - 1.5 * (time.monotonic() - before) - 2  # to judge again, and to write
    try:
        training.train(student, teacher, answers, seed, end, _teller("Training", end))
    except KeyboardInterrupt:
        interrupted = True
    _write(student, out, Path(prompts or recipe.workload.dataset).expanduser())
    return {
        "version": FORMAT_VERSION,
        "kind": "train-draft",
        "method": method,
        "folder": str(out.resolve()),
        "answers": len(answers),
        "answer_tokens": sum(len(each.states) - each.first for each in answers),
        "judged_answers": len(judged),
        "agreement": training.agreement(student, teacher, judged),
        "untrained_agreement": untrained,
        "elapsed_s": time.monotonic() - start,
        "interrupted": interrupted,
    }


def sheet(result: dict[str, Any]) -> Sheet:
    shares = ", ".join(f"{share:.0%}" for share in result["agreement"])
    facts = {
        "Trained on": "{answer_tokens:,} tokens of {answers:,} answers, in {elapsed_s:.0f} s".format(**result),
        "Agreement": f"{shares} for each draft in turn, on {result['judged_answers']} answers to other prompts",
        "Wrote": result["folder"],
    }
    overrides = (
        f"speculative.method={result['method'].removesuffix('3')} speculative.model={shlex.quote(result['folder'])}"
    )
    warnings = ["Interrupted: the training was cut short."] * result["interrupted"]
    return Sheet("Heads", warnings, facts, notes=[f"To use them, add to `tune up`: {overrides}"])


def _student(method: str, teacher: Teacher, drafts: int) -> students.Student:
    if method == "medusa":
        return students.Medusa(teacher, drafts)
    return students.Eagle3(teacher) if method == "eagle3" else students.Eagle(teacher)


def _set_aside(answers: list[Answer]) -> tuple[list[Answer], list[Answer]]:
    """Returns answers to judge by, and those to all other prompts."""
    wanted, prompts = min(_JUDGED_POSITIONS, _JUDGED_SHARE * sum(len(each.states) for each in answers)), set[int]()
    judged, most = [], max(_JUDGED_SHARE * len({each.prompt for each in answers}), 1)  # a short file goes round often
    for answer in answers:
        if wanted > 0 and len(prompts) < most and answer.prompt not in prompts:
            judged.append(answer)
            prompts.add(answer.prompt)
            wanted -= len(answer.states)
    return judged, [each for each in answers if each.prompt not in prompts]


def _teller(stage: str, end: float) -> Callable[[str], None]:
    gap_s, due = min(max((end - time.monotonic()) / _LINES, 1), 30), 0.0

    def tell(text: str) -> None:
        nonlocal due
        if (now := time.monotonic()) >= due:
            due = now + gap_s
            say(f"{stage}: {text}; {max(end - now, 0):.0f} s left")

    return tell


def _check_folder(out: Path, force: bool) -> None:
    """Even --force overwrites only heads, and never a model."""
    if os.path.lexists(out) and not (out.is_dir() and not any(out.iterdir())):
        if not (out / "config.json").is_file() or HEADS_VERSION_KEY not in checkpoint_files.read_json(
            out / "config.json"
        ):
            raise ConfigError(f"{out} exists, and holds no heads that tune trained; give --out another folder")
        if not force:
            raise ConfigError(f"{out} already holds heads; add --force to replace them")
    if not os.access(out if out.is_dir() else out.parent, os.W_OK):
        raise ConfigError(f"cannot write {out}; give --out a folder that you can write to")


def _write(student: students.Student, out: Path, prompts: Path) -> None:
    config, tensors = student.checkpoint()
    if not all(tensor.isfinite().all() for tensor in tensors.values()):
        raise EngineError("the training diverged, so nothing was written; try another --seed")
    narrow = {
        name: tensor.detach().to("cpu", torch.bfloat16 if tensor.is_floating_point() else tensor.dtype).contiguous()
        for name, tensor in tensors.items()
    }
    settings = json.dumps(config | {HEADS_VERSION_KEY: HEADS_VERSION}, indent=2).encode()
    contents = [(HEAD_FILES[0], save(narrow, {"format": "pt"})), ("config.json", settings)]
    # On a full disk it is the weights that fail, and earlier heads then stay whole. A new folder gets its config
    # first, which marks it as one that --force may overwrite.
    if not (out / "config.json").exists():
        contents.reverse()
    try:
        for name, content in contents:
            saving.save(out / name, content, may_lose=lambda _: True, sources=[prompts])
    except OSError as error:
        raise EngineError(f"cannot write {out}: {error.strerror}") from error
