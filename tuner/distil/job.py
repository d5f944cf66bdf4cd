"""Trains heads from end to end: generates examples, holds some out, trains, evaluates and writes."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch

from tune.engine.errors import ConfigError, EngineError
from tune.engine.kv_cache.groups import CacheGroups
from tune.engine.models.drafts.eagle import taps_of
from tune.engine.models.families import FAMILIES
from tune.engine.models.loading import hub
from tune.engine.models.spec.shard import Shard
from tune.kernels import host
from tune.tuner.distil import heads_folder, training
from tune.tuner.distil.eagle import Eagle3Student, EagleStudent
from tune.tuner.distil.examples import ExampleGenerator, TrainingExample
from tune.tuner.distil.medusa import MedusaStudent
from tune.tuner.distil.student import Student
from tune.tuner.distil.teacher import Teacher
from tune.tuner.recipe.schema import Recipe
from tune.tuner.workload.dataset import Dataset

_GENERATION_SHARE = 0.5  # of the budget
# Training stops early enough for the last evaluation, judged by the first one's time, and for writing.
_EVALUATION_MARGIN = 1.5
_WRITING_S = 2
# The held-out examples end at whichever limit comes first.
_MAX_HELD_OUT_POSITIONS = 5000
_MAX_HELD_OUT_SHARE = 0.05
_PROGRESS_LINES = 10  # in each phase, but at most one a second and at least two a minute


@dataclass(frozen=True, kw_only=True)
class TrainingResult:
    """What heads were trained on, and how well they predict the model."""

    method: str
    folder: Path
    num_examples: int
    num_answer_tokens: int
    num_held_out: int
    agreement: list[float]  # on the held-out examples; see `training.agreement`
    untrained_agreement: list[float]
    elapsed_s: float
    interrupted: bool


def train_draft(
    recipe: Recipe,
    method: str,
    *,
    prompts: str | None,
    budget_s: float,
    out: Path,
    seed: int = 0,
    force: bool = False,
    say: Callable[[str], None] = lambda _: None,
) -> TrainingResult:
    """Trains heads on the model's answers to `prompts`, or to the recipe's dataset. `say` gets lines of progress.

    A download is not charged to the budget. Ctrl-C during training keeps the heads as they are by then.
    """
    if recipe.external or recipe.model.load_format == "dummy":
        raise ConfigError("heads are trained with tune's own engine and real weights")
    workload = recipe.changed({"workload.dataset": prompts or recipe.workload.dataset}).workload
    dataset = Dataset(workload, recipe.model, say)
    if not dataset.has_text:
        raise ConfigError("this needs text: give --prompts a file of prompts or chats like those that you will serve")
    heads_folder.check(out, force)
    folder = _download(recipe, method)
    start = time.monotonic()
    taps = taps_of(hub.model_spec(recipe.model, folder).num_layers) if method == "eagle3" else ()

    say("Loading the model")
    generator = ExampleGenerator(recipe.engine, folder, taps)
    deadline = start + budget_s * _GENERATION_SHARE
    examples = generator.generate(dataset.draw(seed, None), seed, deadline, _progress("Answering", deadline, say))
    device = generator.device
    del generator  # frees the model and its KV cache
    held_out, examples = _hold_out(examples)
    if not examples or not held_out:
        raise EngineError("too few answers to train on and to judge by; raise --budget, or give more prompts")

    torch.manual_seed(seed)
    torch.set_num_threads(host.usable_cores() if recipe.device.threads == "auto" else recipe.device.threads)
    teacher = Teacher(recipe.model, folder, examples, device)
    student = _new_student(method, teacher, recipe.speculative.num_speculative_tokens).to(device)
    evaluation_start = time.monotonic()
    untrained_agreement = training.agreement(student, teacher, held_out)
    evaluation_s = time.monotonic() - evaluation_start
    deadline = start + budget_s - _EVALUATION_MARGIN * evaluation_s - _WRITING_S
    interrupted = False
    try:
        training.train(student, teacher, examples, seed, deadline, _progress("Training", deadline, say))
    except KeyboardInterrupt:
        interrupted = True

    heads_folder.write(student, out, Path(workload.dataset).expanduser())
    agreement = training.agreement(student, teacher, held_out)
    return TrainingResult(
        method=method,
        folder=out.resolve(),
        num_examples=len(examples),
        num_answer_tokens=sum(each.num_answer_tokens for each in examples),
        num_held_out=len(held_out),
        agreement=agreement,
        untrained_agreement=untrained_agreement,
        elapsed_s=time.monotonic() - start,
        interrupted=interrupted,
    )


def _download(recipe: Recipe, method: str) -> Path:
    """Returns the path of the model's checkpoint. One that cannot use the heads is refused before it is fetched."""
    path = hub.locate(recipe.model, weights=False)
    model = hub.model_spec(recipe.model, path)
    if hub.read_config(recipe.model, path)["model_type"] not in FAMILIES or not model.has_head:
        raise ConfigError("heads can be trained only for a model that generates, of a family that the engine has")
    if method != "medusa" and not CacheGroups.of(model.cache_specs(model.dtype, Shard()), 1).num_paged:
        raise ConfigError(f"{method} heads need a model with some attention layers; use --method medusa")
    folder = hub.locate(recipe.model)
    assert folder
    return folder


def _new_student(method: str, teacher: Teacher, num_drafts: int) -> Student:
    if method == "medusa":
        return MedusaStudent(teacher, num_drafts)
    return Eagle3Student(teacher) if method == "eagle3" else EagleStudent(teacher)


def _hold_out(examples: list[TrainingExample]) -> tuple[list[TrainingExample], list[TrainingExample]]:
    """Returns examples to evaluate on, and examples to train on. No prompt is in both."""
    positions_left = min(_MAX_HELD_OUT_POSITIONS, _MAX_HELD_OUT_SHARE * sum(each.num_positions for each in examples))
    # Prompts are limited too. Those of a short file are answered many times, and each would take all its answers along.
    max_prompts = max(_MAX_HELD_OUT_SHARE * len({each.prompt_index for each in examples}), 1)
    held_out: dict[int, TrainingExample] = {}  # by prompt
    for example in examples:
        if positions_left > 0 and len(held_out) < max_prompts and example.prompt_index not in held_out:
            held_out[example.prompt_index] = example
            positions_left -= example.num_positions
    return list(held_out.values()), [each for each in examples if each.prompt_index not in held_out]


def _progress(phase: str, deadline: float, say: Callable[[str], None]) -> Callable[[str], None]:
    """Returns a function that passes some of its lines on to `say`, with the time that is left."""
    interval_s = min(max((deadline - time.monotonic()) / _PROGRESS_LINES, 1), 30)
    next_due = 0.0

    def on_progress(text: str) -> None:
        nonlocal next_due
        now = time.monotonic()
        if now >= next_due:
            next_due = now + interval_s
            say(f"{phase}: {text}; {max(deadline - now, 0):.0f} s left")

    return on_progress
