"""Checks the families against what their makers published. It exits with 1 if a check fails.

configs FOLDER   `tune plan` reads each config.json, and counts the parameters that transformers does
turns TEMPLATE   what each turn of a chat computes on a tiny Qwen3.5, with a real chat template
smollm3          SmolLM3-3B's real weights against transformers, while it reasons and while it calls a tool
"""

import argparse
import gc
import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import transformers
from templates import save_tokenizer

from tune.engine import LLM, SamplingParams
from tune.engine.config.knobs import format_bytes

SMOLLM3 = "HuggingFaceTB/SmolLM3-3B"
TOLERANCE = 2e-3  # of a logprob, in float32
WEATHER = {
    "name": "get_weather",
    "description": "Returns the weather in a city.",
    "parameters": {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]},
}
_OTHER_MODALITIES = re.compile("vision|visual|audio|multi_modal")


def parameters_in_transformers(values: dict) -> int:
    """Counts those of the text side, in a model that has no memory."""
    values = {key: value for key, value in values.items() if key not in ("quantization_config", "auto_map")}
    if values["model_type"] == "kimi_k2":
        values["model_type"] = "deepseek_v3"
    config = transformers.AutoConfig.for_model(**values)
    kind = transformers.AutoModelForImageTextToText if "text_config" in values else transformers.AutoModelForCausalLM
    with torch.device("meta"):
        model = kind.from_config(config)
    return sum(each.numel() for name, each in model.named_parameters() if not _OTHER_MODALITIES.search(name))


def configs(folder: Path) -> bool:
    """The files are named MODEL.json. ModelOpt's own file, if there is one, is MODEL.hf_quant_config.json."""
    agree = []
    for file in sorted(folder.glob("*.json")):
        if file.name.endswith(".hf_quant_config.json"):
            continue
        with tempfile.TemporaryDirectory() as name:
            Path(name, "config.json").write_text(file.read_text())
            if (modelopt := file.with_suffix(".hf_quant_config.json")).exists():
                Path(name, "hf_quant_config.json").write_text(modelopt.read_text())
            command = [Path(sys.executable).with_name("tune"), "plan", name, "--json"]
            finished = subprocess.run(command, capture_output=True, text=True)
        if not finished.stdout:
            print(f"{file.stem}: {finished.stderr.strip()}")
            agree.append(False)
            continue
        plan = json.loads(finished.stdout)
        expected = parameters_in_transformers(json.loads(file.read_text()))
        agree.append(plan["parameters"] == expected)
        verdict = "as in transformers" if agree[-1] else f"but transformers has {expected:,}"
        size = format_bytes(plan["workers"][0]["weight_bytes"])
        print(f"{file.stem}: {plan['parameters']:,} parameters, {verdict}; {size}", flush=True)
    print(f"{sum(agree)} of {len(agree)} agree")
    return bool(agree) and all(agree)


def turns(template: Path) -> bool:
    """The tokenizer is one of bytes and the template's tags. The model's answers are random, so others are put in."""
    config = {"model_type": "qwen3_5_text", "vocab_size": 512, "hidden_size": 64, "intermediate_size": 64}
    config |= {"num_hidden_layers": 4, "head_dim": 32, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
    with tempfile.TemporaryDirectory() as name:
        tokenizer = save_tokenizer(template.read_text(), Path(name))
        Path(name, "config.json").write_text(json.dumps(config))
        llm = LLM(name, load_format="dummy", cache_memory="256MiB")
        params = SamplingParams(max_tokens=40, ignore_eos=True, seed=0)
        messages: list[dict[str, str]] = []
        history_len = 0
        for turn in range(1, 11):
            messages.append({"role": "user", "content": f"Question {turn}: what comes next?"})
            (output,) = llm.chat(messages, params, use_tqdm=False)
            computed = len(output.prompt_token_ids) - output.num_cached_tokens
            new = len(output.prompt_token_ids) - history_len
            print(
                f"turn {turn}: computed {computed} of {len(output.prompt_token_ids)}; the answer and question are {new}"
            )
            history_len = len(tokenizer.encode(tokenizer.apply_chat_template(messages, tokenize=False)))
            messages.append({"role": "assistant", "content": f"Answer {turn}.", "reasoning_content": "Let me think."})
    return computed <= new


def smollm3() -> bool:
    """transformers reads each whole answer at once, so every greedy token must be its likeliest too."""
    chats = {
        "reasoning": ([{"role": "user", "content": "What is 12 times 12?"}], None, True, "<think>"),
        "tool call": ([{"role": "user", "content": "What is the weather in Oslo?"}], [WEATHER], False, "get_weather"),
    }
    llm = LLM(SMOLLM3, dtype="float32", cache_memory="512MiB", max_model_len=2048, max_num_seqs=2)
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM3)
    outputs = {}
    for name, (messages, tools, thinks, _) in chats.items():
        params = SamplingParams(
            temperature=0,
            max_tokens=600,
            logprobs=0,
            skip_special_tokens=False,
            chat_template_kwargs={"enable_thinking": thinks},
        )
        functions = tools and [{"type": "function", "function": each} for each in tools]
        (outputs[name],) = llm.chat(messages, params, tools=functions, use_tqdm=False)
        theirs = tokenizer.apply_chat_template(
            messages, tools=functions, enable_thinking=thinks, add_generation_prompt=True, tokenize=False
        )
        print(f"{name}: the prompt is {'' if theirs == outputs[name].prompt else 'not '}transformers'", flush=True)
    del llm
    gc.collect()

    model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM3, dtype=torch.float32).eval()
    passed = []
    for name, output in outputs.items():
        answer = output.outputs[0]
        with torch.no_grad():
            logits = model(torch.tensor([output.prompt_token_ids + answer.token_ids[:-1]])).logits[0]
        expected = logits[-len(answer.token_ids) :].log_softmax(1)
        rows = zip(answer.token_ids, answer.logprobs, expected.tolist(), strict=True)
        error = max(abs(own[token].logprob - row[token]) for token, own, row in rows)
        is_same = expected.argmax(1).tolist() == answer.token_ids
        print(f"{name}: {len(answer.token_ids)} tokens, {'the same' if is_same else 'others'}, within {error:.1e}")
        print(f"  {answer.text[-200:]!r}")
        passed.append(is_same and error < TOLERANCE and chats[name][-1] in answer.text)
    return all(passed)


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    checks = parser.add_subparsers(dest="check", required=True)
    checks.add_parser("configs").add_argument("path", type=Path)
    checks.add_parser("turns").add_argument("path", type=Path)
    checks.add_parser("smollm3")
    given = parser.parse_args()
    return smollm3() if given.check == "smollm3" else {"configs": configs, "turns": turns}[given.check](given.path)


if __name__ == "__main__":
    sys.exit(not main())
