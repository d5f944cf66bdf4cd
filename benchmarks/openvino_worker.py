"""Runs in the peers' environment: reads jobs as JSON lines, and prints the seconds that each took."""

import functools
import json
import sys
import time

import numpy as np
import openvino
import openvino_genai as genai


def run(pipeline: genai.ContinuousBatchingPipeline, prompts: list[list[int]], at_once: int, output_len: int) -> float:
    config = genai.GenerationConfig(max_new_tokens=output_len, ignore_eos=True)
    waiting = [(i, openvino.Tensor(np.array([prompt], np.int64))) for i, prompt in enumerate(prompts)]
    running = []
    start = time.perf_counter()
    while waiting or running:
        while waiting and len(running) < at_once:
            running.append(pipeline.add_request(*waiting.pop(), config))
        pipeline.step()
        for handle in [h for h in running if h.get_status() != genai.GenerationStatus.RUNNING]:
            running.remove(handle)
            if len(handle.read_all()[0].generated_ids) != output_len:
                raise RuntimeError("a request ended early")
    return time.perf_counter() - start


@functools.lru_cache(maxsize=1)
def warm_pipeline(budget: int) -> genai.ContinuousBatchingPipeline:
    scheduler = genai.SchedulerConfig()
    scheduler.max_num_batched_tokens = budget
    scheduler.cache_size = 4  # GB
    pipeline = genai.ContinuousBatchingPipeline(
        sys.argv[1], scheduler, "CPU", {"INFERENCE_NUM_THREADS": int(sys.argv[2])}
    )
    run(pipeline, [[5] * 256] * 4, 4, 8)
    return pipeline


if __name__ == "__main__":
    for line in sys.stdin:
        job = json.loads(line)
        pipeline = warm_pipeline(job.pop("budget"))
        print(run(pipeline, **job), flush=True)
