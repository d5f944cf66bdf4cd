"""Fits heads to the model's distribution until a deadline, and evaluates them."""

import random
import time
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from tune.tuner.distil.examples import TrainingExample
from tune.tuner.distil.student import Student
from tune.tuner.distil.teacher import Teacher, TrainingBatch

_BATCH_POSITIONS = 640
_WARM_UP_SHARE = 0.04  # of the time
_LATER_DRAFT_WEIGHT = 0.7  # of each draft's loss, against the one before it
_LOSS_SMOOTHING = 0.05  # the newest batch's weight in the loss that is shown


def train(
    student: Student,
    teacher: Teacher,
    examples: Sequence[TrainingExample],
    seed: int,
    deadline: float,
    on_progress: Callable[[str], None],
) -> None:
    """Trains until the deadline. The learning rate follows the clock, so it has fallen to zero when the time is up."""
    optimizer = torch.optim.AdamW(student.parameters(), betas=(0.9, 0.95), weight_decay=0.05, fused=True)
    start = time.monotonic()
    generator = random.Random(seed)
    num_seen = 0
    mean_loss = 0.0
    while True:
        for batch_examples in _shuffled_batches(examples, generator):
            now = time.monotonic()
            if now >= deadline:
                return
            progress = (now - start) / (deadline - start)
            warm_up = progress / _WARM_UP_SHARE + 0.01
            optimizer.param_groups[0]["lr"] = student.learning_rate * min(warm_up, 1 - progress)

            loss = _loss(student, teacher, teacher.batch(batch_examples))
            optimizer.zero_grad()
            loss.backward()
            torch.nn.utils.clip_grad_norm_(student.parameters(), 1.0)
            optimizer.step()

            mean_loss += (loss.item() - mean_loss) * (_LOSS_SMOOTHING if num_seen else 1)
            num_seen += len(batch_examples)
            on_progress(f"pass {num_seen / len(examples):.1f}, loss {mean_loss:.2f}")


@torch.no_grad()
def agreement(student: Student, teacher: Teacher, examples: Sequence[TrainingExample]) -> list[float]:
    """Returns, for the first draft, the second and so on, how often the heads' likeliest token is the model's."""
    hits_of_draft: dict[int, list[Tensor]] = {}
    for batch_examples in _shuffled_batches(examples, random.Random(0)):
        batch = teacher.batch(batch_examples)
        likeliest = (batch.final_states @ teacher.lm_head.float().T).argmax(2)
        for draft, prediction in enumerate(student.predict(batch)):
            predicted = teacher.draft_token_ids[prediction.logprobs.argmax(1)]
            hits_of_draft.setdefault(draft, []).append(predicted == likeliest[prediction.rows, prediction.positions])
    return [float(torch.cat(hits).float().mean().nan_to_num()) for hits in hits_of_draft.values()]


def _loss(student: Student, teacher: Teacher, batch: TrainingBatch) -> Tensor:
    """Returns the cross-entropy against the teacher, summed over the drafts."""
    target = teacher.distribution(batch)
    loss = torch.zeros((), device=teacher.device)
    for draft, prediction in enumerate(student.predict(batch)):
        if len(prediction.rows) == 0:  # all answers are too short for this draft
            continue
        cross_entropy = -(target[prediction.rows, prediction.positions] * prediction.logprobs).sum(1).mean()
        loss = loss + _LATER_DRAFT_WEIGHT**draft * (cross_entropy + prediction.auxiliary_loss)
    return loss


def _shuffled_batches(examples: Sequence[TrainingExample], generator: random.Random) -> list[list[TrainingExample]]:
    """Returns the batches of one epoch. Examples of about the same length go together, which saves padding."""
    batches: list[list[TrainingExample]] = [[]]
    for example in sorted(examples, key=lambda each: each.num_positions * generator.uniform(0.9, 1.1)):
        if len(batches[-1]) * example.num_positions >= _BATCH_POSITIONS:
            batches.append([])
        batches[-1].append(example)
    generator.shuffle(batches)
    return batches
