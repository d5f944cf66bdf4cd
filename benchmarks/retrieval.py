"""How fast a reranker is beside sentence-transformers, and whether real retrieval models give their own results."""

import random
import time
from collections.abc import Callable
from pathlib import Path

import torch
import transformers
from harness import Job, Runner, compare, run_parts

from tune.engine import LLM, PoolingParams
from tune.kernels import host

MS_MARCO = "cross-encoder/ms-marco-MiniLM-L6-v2"
ENCODERS = ("FacebookAI/xlm-roberta-base", "FacebookAI/roberta-base")
TEXTS = ("A man is eating food.", "Ein Mann isst, während 中文 läuft. Ünïcode!", "Word after word. " * 100)
JOBS = {"10 documents a query": Job(40, 10, 1, 1), "100 documents a query": Job(100, 100, 1, 1)}

Scorer = Callable[[str, list[str]], list[float]]


def searches(job: Job) -> list[tuple[str, list[str]]]:
    """Returns queries with their documents. Like MS MARCO's passages, those have 20 to 90 words."""
    words = [each for each in (Path(__file__).parents[1] / "README.md").read_text().split() if each.isalpha()]
    rng = random.Random(0)

    def text(fewest: int, most: int) -> str:
        return " ".join(rng.choices(words, k=rng.randint(fewest, most)))

    return [(text(4, 10), [text(20, 90) for _ in range(job.at_once)]) for _ in range(job.requests // job.at_once)]


def timed(score: Scorer) -> Runner:
    def run(job: Job) -> float:
        work = searches(job)
        start = time.perf_counter()
        for query, documents in work:
            score(query, documents)
        return time.perf_counter() - start

    return run


def reranker(rounds: int) -> None:
    from sentence_transformers import CrossEncoder

    torch.set_num_threads(host.usable_cores())
    peer = CrossEncoder(MS_MARCO, device="cpu")

    def theirs(query: str, documents: list[str]) -> list[float]:
        return peer.predict([(query, each) for each in documents]).tolist()

    def ours(**knobs: str) -> Scorer:
        llm = LLM(MS_MARCO, cache_memory="64MiB", **knobs)
        return lambda query, documents: [each.outputs.score for each in llm.score(query, documents, use_tqdm=False)]

    scorers = {"tune": ours(), "tune in int8": ours(quantization="int8")}
    (search,) = searches(JOBS["100 documents a query"])
    expected = torch.tensor(theirs(*search))
    for name, score in scorers.items():
        print(f"  {name}: scores differ by at most {(torch.tensor(score(*search)) - expected).abs().max():.1e}")
    print("  (a token here is a pair)")
    compare({name: timed(score) for name, score in {"sentence-transformers": theirs, **scorers}.items()}, JOBS, rounds)


def states(_: int) -> None:
    params = PoolingParams(use_activation=False)
    transformers.logging.set_verbosity_error()  # it would list the weights of the head that is left out
    for name in ENCODERS:
        llm = LLM(name, cache_memory="128MiB")
        outputs = llm.encode(TEXTS, pooling_task="token_embed", pooling_params=params, use_tqdm=False)
        del llm
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        model = transformers.AutoModel.from_pretrained(name)
        with torch.no_grad():
            expected = torch.cat([model(**tokenizer(each, return_tensors="pt")).last_hidden_state[0] for each in TEXTS])
        got = torch.cat([torch.from_numpy(each.outputs.data) for each in outputs])
        error = (got - expected).abs().max()
        print(f"  {name}: {len(got)} states differ by at most {error:.1e}, in values up to {expected.abs().max():.0f}")


if __name__ == "__main__":
    run_parts(__doc__, [reranker, states], default_rounds=9)
