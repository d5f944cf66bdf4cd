"""Draws a configuration and a mix of requests, and compares each answer with the same request on the plainest engine.

    PYTHONPATH=tests python -m support.together 0 2000

runs those seeds. The tests run a few.
"""

import asyncio
import contextlib
import functools
import random
import sys
import tempfile
import traceback
import warnings
from dataclasses import dataclass
from pathlib import Path

import transformers

from support import drafts
from support.commands import eventually
from support.families import save_adapter, save_family
from support.models import random_prompt
from tune.engine import LLM, AsyncLLM, PoolingParams, SamplingParams, StructuredOutputsParams
from tune.engine.config.schema import EngineConfig
from tune.engine.frontend.outputs.generation import generation_id
from tune.engine.models.drafts import files
from tune.engine.models.footprint import Footprint
from tune.engine.models.loading import hub

CONTEXT = 160
MODELS = ("target", "gemma2", "mistral", "qwen3_moe")
NUMERICS = ({"dtype": "float32"}, {"dtype": "bfloat16"}, {"dtype": "float16", "quantization": "int8"})
LAYOUTS = {
    "tensor": {"tensor": 2},
    "pipeline": {"pipeline": 3},
    "data": {"data": 2},
    "experts": {"data": 2, "expert": True},
    "pools": {"disaggregation": {"prefill": 1, "decode": 1, "min_prompt_tokens": 20}},
    "pools of pipelines": {"pipeline": 2, "disaggregation": {"prefill": 1, "decode": 1, "min_prompt_tokens": 20}},
}
_PLAIN = {"enforce_eager": True, "prefix_caching": False, "max_num_seqs": 1, "threads": 1, "cache_memory": "8MiB"}
_GRAMMARS = (
    StructuredOutputsParams(regex="([a-c]{3}[0-1] ){4}"),
    StructuredOutputsParams(choice=["hello world", "hello again", "the dog"]),
    StructuredOutputsParams(json={"type": "array", "items": {"type": "boolean"}, "maxItems": 3}),
)


def save_all(folder):
    drafts.save_all(folder)
    for name in MODELS:
        if name == "target":
            model = transformers.AutoModelForCausalLM.from_pretrained(folder / name)
        else:
            model = save_family(folder / name, name)
        for seed, adapter in enumerate("abc"):
            save_adapter(folder / f"{name}-{adapter}", model, seed, r=4 + seed, target_modules=["q_proj", "o_proj"])


@dataclass
class Ask:
    prompt: list[int]
    params: SamplingParams | PoolingParams
    adapter: str | None
    delay: int  # in steps, or hundredths of a second
    patience: int | None  # how many outputs it waits for, before it aborts


def draw_knobs(draw, folder, model, layout):
    def maybe(share):
        return draw.random() < share

    knobs = {
        "block_size": draw.choice([16, 16, 32, 48]),
        "max_num_batched_tokens": draw.choice([3, 9, 23, 64, 512]),
        "max_num_seqs": draw.choice([1, 3, 8, 64]),
        "long_prefill_token_threshold": draw.choice([0, 0, 2, 17]),
        "policy": "priority" if maybe(0.5) else "fcfs",
        "prefix_caching": "disaggregation" in layout or maybe(0.8),
        "enforce_eager": maybe(0.15),
        "async_scheduling": maybe(0.5),
        "threads": 1 if layout else draw.choice([1, 2]),
        "max_loras": draw.choice([1, 2, 4]),
    }
    if method := draw.choice([None, "ngram", "draft", *["eagle", "eagle3", "medusa"] * (model == "target")]):
        knobs |= drafts.settings(folder, method)
        knobs["speculative_config"] |= {"num_speculative_tokens": draw.choice([1, 3, 6]), "adaptive": maybe(0.2)}
    if knobs["prefix_caching"] and maybe(0.25):
        knobs |= {"offload": "shared_storage", "kv_store": {"path": tempfile.mkdtemp(dir=folder)}}
    return knobs


def draw_params(draw, has_priorities):
    priority = draw.randint(0, 2) * has_priorities
    if draw.random() < 0.08:
        return PoolingParams(priority=priority)
    common = {"max_tokens": draw.randint(1, 40), "priority": priority, "cache_salt": draw.choice([None] * 5 + ["salt"])}
    if draw.random() < 0.05:
        return SamplingParams(use_beam_search=True, n=2, **common | {"max_tokens": 4})
    # At a high temperature even random heads draw the target's token, by its noise.
    common |= {"seed": draw.getrandbits(32), "temperature": draw.choice([0, 1, 8]), "ignore_eos": draw.random() < 0.7}
    options = [
        {"top_k": 20, "top_p": 0.9},
        {"min_p": 0.05},
        {"n": draw.randint(2, 3)},
        {"logprobs": draw.randint(0, 3)},
        {"prompt_logprobs": 1},
        {"repetition_penalty": 1.5, "frequency_penalty": 0.5},
        {"stop": ["e", "o "], "stop_token_ids": draw.sample(range(2, 300), 12)},
    ]
    limits = [
        {"structured_outputs": draw.choice(_GRAMMARS)},
        {"allowed_token_ids": [7, 8, 9]},
        {"bad_words": ["lo"]},
        {},
        {},
    ]
    chosen = [*draw.sample(options, draw.randint(0, 3)), draw.choice(limits)]
    return SamplingParams(**common, **{name: value for each in chosen for name, value in each.items()})


def draw_asks(draw, has_priorities):
    prefixes = [random_prompt(110, seed) for seed in range(2)] + [[7, 8, 9] * 37]
    return [
        Ask(
            draw.choice(prefixes)[: draw.choice([1, 16, 32, 33, draw.randint(1, 110)])]
            + random_prompt(draw.choice([0, 0, 5]), index),
            draw_params(draw, has_priorities),
            draw.choice([None, None, None, "a", "a", "b", "c"]),
            draw.choice([0, 0, 1, 5, 20]),
            draw.choice([None] * 5 + [draw.randint(0, 6)]),
        )
        for index in range(draw.randint(4, 10))
    ]


def with_small_cache(config, folder, spare):
    """It holds the longest request, and so many more blocks."""
    model = hub.model_spec(config.model, folder)
    footprints = Footprint.of_workers(config, model, files.read(config, model, folder, weights=True))
    blocks = footprints[0].groups.blocks_for(CONTEXT, config.cache.block_size) + spare
    return EngineConfig.of(config, {"cache_memory": blocks * max(each.block_bytes for each in footprints)})


def answer_in_process(llm, asks):
    """As LLM.generate, but requests come and go between steps."""
    intake, find, outputs = llm._intake, llm._adapters.find, [0] * len(asks)
    own = [
        (intake.prepare_embedding if isinstance(each.params, PoolingParams) else intake.prepare)(
            each.prompt, each.params, adapter=find(each.adapter)
        )
        for each in asks
    ]
    grammars, places = llm._compile(own), {generation.id: index for index, generation in enumerate(own)}
    for step in range(20_000):
        for generation, ask, seen in zip(own, asks, outputs, strict=True):
            if step == ask.delay:
                llm._send(generation.start(), grammars)
            elif step > ask.delay and ask.patience is not None and seen >= ask.patience and not generation.finished:
                llm._send(generation.end("abort"), grammars)
        if not llm.core.has_work and step > max(each.delay for each in asks):
            break
        for new in llm.core.step():
            outputs[index := places[generation_id(new.request_id)]] += 1
            llm._send(own[index].push(new), grammars)
    assert all(each.finished for each in own) and not llm.core.kv_cache.pool.num_used
    return [
        each.output("") if isinstance(ask.params, SamplingParams) else each.embedded("") if seen else None
        for each, ask, seen in zip(own, asks, outputs, strict=True)
    ]


def answer_over_replicas(llm, asks):
    async def answer(ask):
        await asyncio.sleep(ask.delay / 100)
        if isinstance(ask.params, PoolingParams):
            return await llm.embed(ask.prompt, ask.params, lora_request=ask.adapter)
        outputs = []
        async with contextlib.aclosing(llm.generate(ask.prompt, ask.params, lora_request=ask.adapter)) as stream:
            async for output in stream:
                outputs.append(output)
                if ask.patience is not None and len(outputs) > ask.patience:
                    break
        return outputs[-1]

    async def answer_all():
        return await asyncio.wait_for(asyncio.gather(*map(answer, asks)), 120)

    outputs, coordinator = asyncio.run(answer_all()), llm._family.coordinator
    eventually(lambda: not any(each.load.used_blocks or each.load.running for each in coordinator.members))
    return outputs


@functools.cache
def plainest(folder, adapters, **numerics):
    return LLM(folder, adapters=dict(adapters), policy="priority", max_model_len=CONTEXT, **_PLAIN, **numerics)


def compare(ask, got, plain):
    options = {"use_tqdm": False, "lora_request": ask.adapter}
    if isinstance(ask.params, PoolingParams):
        assert not got or got.outputs == plain.embed([ask.prompt], pooling_params=ask.params, **options)[0].outputs
        return
    (expected,) = plain.generate([ask.prompt], ask.params, **options)
    if ask.patience is None:
        assert (got.outputs, got.prompt_logprobs, got.error) == (
            expected.outputs,
            expected.prompt_logprobs,
            expected.error,
        )
    elif not ask.params.use_beam_search:
        for own, whole in zip(got.outputs, expected.outputs, strict=True):
            assert own.token_ids == whole.token_ids[: len(own.token_ids)]


def check(folder, seed, layout_name=None):
    """Returns the engine's load at the end, if it ran in this process."""
    draw, layout = random.Random(seed), LAYOUTS.get(layout_name, {})
    model, numerics = "qwen3_moe" if "expert" in layout else draw.choice([*MODELS, "target"]), draw.choice(NUMERICS)
    adapters = {name: str(folder / f"{model}-{name}") for name in "abc"}
    knobs = (
        draw_knobs(draw, folder, model, layout) | layout | numerics | {"adapters": adapters, "max_model_len": CONTEXT}
    )
    config = with_small_cache(EngineConfig.of(folder / model, knobs), folder / model, draw.choice([0, 2, 6, 200]))
    asks, load = draw_asks(draw, knobs["policy"] == "priority"), None
    if len(config.slots) > 1:
        with AsyncLLM(config) as llm:
            outputs = answer_over_replicas(llm, asks)
    else:
        outputs = answer_in_process(llm := LLM(config), asks)
        load = llm.core.load
    plain = plainest(folder / model, tuple(adapters.items()), tensor=config.parallel.tensor, **numerics)
    for ask, got in zip(asks, outputs, strict=True):
        try:
            compare(ask, got, plain)
        except AssertionError as error:
            raise AssertionError(f"{model} with {knobs} changed the answer to {ask}") from error
    return load


def main(first, end, layouts_every=40):
    warnings.simplefilter("ignore")
    failed = []
    with tempfile.TemporaryDirectory() as name:
        save_all(folder := Path(name))
        for seed in range(first, end):
            layout = None if seed % layouts_every else list(LAYOUTS)[seed // layouts_every % len(LAYOUTS)]
            try:
                check(folder, seed, layout)
            except Exception:
                failed.append(seed)
                print(f"seed {seed}, layout {layout}: {traceback.format_exc()}", flush=True)
            if seed % 100 == 99:
                print(f"up to seed {seed}: {len(failed)} failed", flush=True)
    print(f"{end - first} draws; failed: {failed}")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
