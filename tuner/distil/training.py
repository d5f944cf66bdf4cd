"""Fits heads to the model's distribution until a deadline, and judges them on answers that they have not seen."""

import random
import time
from collections.abc import Callable, Iterator, Sequence

import torch

from tune.tuner.distil.answers import Answer
from tune.tuner.distil.students import Student
from tune.tuner.distil.teacher import Teacher

_BATCH_POSITIONS = 640
_WARM_UP = 0.04  # of the time
_LATER_DRAFTS = 0.7  # how much each counts against the one before


def _batches(answers: Sequence[Answer], shuffler: random.Random) -> Iterator[list[Answer]]:
    """One pass. Answers of like length go together, which saves padding."""
    batches: list[list[Answer]] = [[]]
    for answer in sorted(answers, key=lambda each: len(each.states) * shuffler.uniform(0.9, 1.1)):
        if len(batches[-1]) * len(answer.states) >= _BATCH_POSITIONS:
            batches.append([])
        batches[-1].append(answer)
    shuffler.shuffle(batches)
    return iter(batches)


def train(
    student: Student, teacher: Teacher, answers: Sequence[Answer], seed: int, end: float, tell: Callable[[str], None]
) -> None:
    """The learning rate follows the clock, so it has fallen to nothing when the time is up."""
    optimizer = torch.optim.AdamW(student.parameters(), betas=(0.9, 0.95), weight_decay=0.05, fused=True)
    start, shuffler, seen, mean_loss = time.monotonic(), random.Random(seed), 0, 0.0
    while True:
        for some in _batches(answers, shuffler):
            if (now := time.monotonic()) >= end:
                return
            done = (now - start) / (end - start)
            optimizer.param_groups[0]["lr"] = student.learning_rate * min(done / _WARM_UP + 0.01, 1 - done)
            batch = teacher.batch(some)
            wanted, loss = teacher.distribution(batch), torch.zeros((), device=teacher.place)
            for draft, guess in enumerate(each for each in student.guesses(batch) if len(each.rows)):
                surprise = -(wanted[guess.rows, guess.positions] * guess.log_probabilities).sum(1).mean()
                loss = loss + _LATER_DRAFTS**draft * (surprise + guess.other_loss)
            optimizer.zero_grad()
            loss.backward()
            torch.nn.utils.clip_grad_norm_(student.parameters(), 1.0)
            optimizer.step()
            mean_loss += (loss.item() - mean_loss) * (0.05 if seen else 1)
            seen += len(some)
            tell(f"pass {seen / len(answers):.1f}, loss {mean_loss:.2f}")


@torch.no_grad()
def agreement(student: Student, teacher: Teacher, answers: Sequence[Answer]) -> list[float]:
    """For the first draft, the second and so on: how often the heads' likeliest token is the model's."""
    hits: dict[int, list[torch.Tensor]] = {}
    for some in _batches(answers, random.Random(0)):
        batch = teacher.batch(some)
        likeliest = (batch.final @ teacher.whole_head.float().T).argmax(2)
        for draft, guess in enumerate(student.guesses(batch)):
            guessed = teacher.token_ids[guess.log_probabilities.argmax(1)]
            hits.setdefault(draft, []).append(guessed == likeliest[guess.rows, guess.positions])
    return [float(torch.cat(each).float().mean().nan_to_num()) for each in hits.values()]
