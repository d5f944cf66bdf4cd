"""Our server over HTTP beside transformers' `generate`, in its faster dtype, in one run."""

import argparse
import functools
import statistics
import time

import torch
from harness import JOBS, SMOLLM2, WARM_UP, Job, alternate, fastest, machine, tune_over_http, with_spread
from transformers import AutoModelForCausalLM, PreTrainedModel

from tune.kernels import host

CASES = {"1 stream, 32 in, 128 out": JOBS["single"], "32 streams, 128 in, 128 out": Job(32, 32, 128, 128)}


def generate(model: PreTrainedModel, job: Job) -> float:
    ids = torch.tensor(job.prompts(model.config.vocab_size))
    lengths = {"min_new_tokens": job.output_len, "max_new_tokens": job.output_len}
    start = time.perf_counter()
    with torch.inference_mode():
        model.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, **lengths)
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOLLM2)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    torch.set_num_threads(host.usable_cores())
    peers = {
        dtype: functools.partial(generate, AutoModelForCausalLM.from_pretrained(options.model, dtype=dtype))
        for dtype in ("float32", "bfloat16")
    }
    with tune_over_http(options.model) as ours:
        for runner in (ours, *peers.values()):
            runner(WARM_UP)
        print(f"{options.model} on {machine()}; output tokens a second, median (range) of {options.rounds}")
        for label, job in CASES.items():
            dtype, peer = fastest(peers, job)
            speeds = alternate({"tune": ours, "peer": peer}, job, options.rounds)
            ratio = statistics.median(speeds["tune"]) / statistics.median(speeds["peer"])
            print(
                f"{label}: tune {with_spread(speeds['tune'])}, "
                f"transformers in {dtype} {with_spread(speeds['peer'])}: {ratio:.2f}×",
                flush=True,
            )


if __name__ == "__main__":
    main()
