"""Scores a small multiple-choice task with lm-eval twice, in float32: through our server, and with transformers.

Needs `pip install 'lm-eval[api,hf]'`. Exits with 1 if a log-likelihood differs by more than rounding.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

import lm_eval
from harness import SMOLLM2

from tune.tuner.deploy.temporary import deploy, on_free_port
from tune.tuner.recipe import files

TOLERANCE = 1e-3
# Model-labelled. The first choice is the right one.
QUESTIONS = {
    "What is the capital of France?": ["Paris", "Lyon", "Berlin", "São Paulo"],
    "Which gas do plants take in to grow?": ["carbon dioxide", "helium", "neon", "argon and xenon"],
    "What is 7 times 8?": ["56", "54", "64", "about 7.8"],
    "Which animal barks?": ["a dog 🐕", "a cat", "a goldfish", "an owl"],
    "What does water become below 0 °C?": ["ice", "steam", "salt", "glass"],
    "Who wrote Hamlet?": ["William Shakespeare", "Jane Austen", "Leo Tolstoy", "Homer"],
    "Which planet is the largest?": ["Jupiter", "Mars", "the Earth", "Mercury"],
    "Which Python keyword defines a function?": ["def", "func", "lambda:", "sub"],
}


def log_likelihoods(folder: Path, backend: str, arguments: dict[str, object]) -> list[tuple[float, bool]]:
    """Returns each choice's log-likelihood, and whether greedy decoding would have written it."""
    task = {
        "task": "small_quiz",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(folder / "quiz.jsonl")}, "cache_dir": str(folder)},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "Question: {{question}}\nAnswer:",
        "doc_to_choice": "choices",
        "doc_to_target": 0,
        "metric_list": [{"metric": "acc"}],
    }
    results = lm_eval.simple_evaluate(backend, arguments, tasks=[task], device="cpu", batch_size=4, log_samples=True)
    return [pair for sample in results["samples"]["small_quiz"] for pair in sample["filtered_resps"]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOLLM2)
    model = parser.parse_args().model
    recipe = on_free_port(files.load([model, "model.dtype=float32"]).recipe)
    with tempfile.TemporaryDirectory() as name, deploy(recipe, progress=lambda _: None) as deployment:
        lines = [json.dumps({"question": question, "choices": choices}) for question, choices in QUESTIONS.items()]
        Path(name, "quiz.jsonl").write_text("\n".join(lines))
        served = {"model": model, "base_url": f"{deployment.url}/v1/completions"}
        ours = log_likelihoods(Path(name), "local-completions", served)
        theirs = log_likelihoods(Path(name), "hf", {"pretrained": model, "dtype": "float32"})
    gap = max(abs(a - b) for (a, _), (b, _) in zip(ours, theirs, strict=True))
    same = sum(a == b for (_, a), (_, b) in zip(ours, theirs, strict=True))
    print(f"{len(ours)} log-likelihoods differ by at most {gap:.1e}; {same} agree on being greedy.")
    sys.exit(1 if gap > TOLERANCE or same < len(ours) else 0)


if __name__ == "__main__":
    main()
