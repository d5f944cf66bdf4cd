"""The requests of limits.py. Each is at the edge of one stated limit at a scale of 1, and legal at any smaller one."""

from collections.abc import Callable
from dataclasses import dataclass

from tune.engine.frontend.chat import conversation
from tune.engine.frontend.chat import template as chat
from tune.engine.frontend.inputs import prompt_reader
from tune.engine.frontend.params import sampling_params
from tune.engine.server.limits import admission, cost
from tune.engine.server.openai import bodies

CONTEXT = 1 << 17
COMPLETIONS, CHAT, EMBEDDINGS = "/v1/completions", "/v1/chat/completions", "/v1/embeddings"
TOKEN, DASH = 1000, 29  # in SmolLM2's vocabulary
HELLO = [{"role": "user", "content": "Hello"}]
ONE_TOKEN = {"max_tokens": 1}


@dataclass(frozen=True)
class Case:
    path: str
    body: Callable[[float], dict]
    timed_scale: float = 1.0  # below 1 where the engine would take minutes; the soak then leaves before the end


def part(limit: float, scale: float) -> int:
    return max(1, int(limit * scale))


def nested(depth: int, inner: object) -> object:
    return {"a": nested(depth - 1, inner)} if depth else inner


def stops(scale: float) -> list[str]:
    half = part(512, scale)
    return ["-" * (half - index % half) + "x" + "-" * (half - 1) for index in range(64)]


def tools(scale: float) -> list[dict]:
    about = {"description": "Looks up <things> " * 20, "parameters": {"type": "object"}}
    return [{"function": {"name": f"f{index}", **about}} for index in range(part(conversation.MAX_TOOLS, scale))]


_PAIRS_IN_A_BODY = admission.MAX_BODY_BYTES // 2 - 200
_CUT = ONE_TOKEN | {"truncate_prompt_tokens": 16}
_ENDLESS = {"prompt": "a", "ignore_eos": True}

CASES = {
    "body, as text to truncate": Case(COMPLETIONS, lambda s: {"prompt": "1 " * part(_PAIRS_IN_A_BODY, s), **_CUT}),
    "body, as ids to truncate": Case(COMPLETIONS, lambda s: {"prompt": [5] * part(_PAIRS_IN_A_BODY, s), **_CUT}),
    "characters of a chat": Case(
        CHAT,
        lambda s: {
            "messages": [
                {"role": "user", "content": "<|im_end|> a < b" * part(prompt_reader.MAX_TEXT_BYTES / 16 - 9, s)}
            ],
            **_CUT,
        },
    ),
    "brackets": Case(
        COMPLETIONS, lambda s: {"prompt": "a", "metadata": [{"a": 1}] * part(bodies.MAX_BRACKETS - 2, s), **ONE_TOKEN}
    ),
    "context, as U+FFFD echoed": Case(
        COMPLETIONS, lambda s: {"prompt": "\ufffd" * part(CONTEXT / 3 - 9, s), "echo": True, "stream": True}
    ),
    "tokens to tokenize": Case(
        "/tokenize", lambda s: {"prompt": "1 " * part(prompt_reader.MAX_TEXT_TOKENS / 2, s), "return_token_strs": True}
    ),
    "bytes to tokenize": Case(
        "/tokenize", lambda s: {"prompt": ("-" * 63 + " ") * part(prompt_reader.MAX_TEXT_BYTES / 64, s)}
    ),
    "tokens to detokenize": Case("/detokenize", lambda s: {"tokens": [TOKEN] * part(prompt_reader.MAX_TEXT_TOKENS, s)}),
    "messages": Case(
        CHAT,
        lambda s: {"messages": [{"role": "user", "content": "<"}] * part(conversation.MAX_MESSAGES, s), **ONE_TOKEN},
    ),
    "tools": Case(CHAT, lambda s: {"messages": HELLO, "tools": tools(s), **ONE_TOKEN}),
    "values for a template": Case(
        CHAT,
        lambda s: {
            "messages": HELLO,
            "chat_template_kwargs": nested(1, ["<"] * part(chat.MAX_TEMPLATE_VALUES / 3 - 20, s)),
            **ONE_TOKEN,
        },
    ),
    "answers": Case(COMPLETIONS, lambda s: {"prompt": ["a"] * part(cost.MAX_ANSWERS, s), "stream": True}),
    "texts to embed": Case(EMBEDDINGS, lambda s: {"input": ["A cat."] * part(cost.MAX_ANSWERS, s)}),
    "prompt tokens": Case(
        COMPLETIONS,
        lambda s: {
            "prompt": [TOKEN] * part(cost.MAX_PROMPT_TOKENS / 128, s),
            "n": 128,
            "return_token_ids": True,
            **ONE_TOKEN,
        },
    ),
    "prompt tokens of beams": Case(
        COMPLETIONS,
        lambda s: {
            "prompt": [TOKEN] * part(cost.MAX_BEAM_PROMPT_TOKENS / 128, s),
            "n": 128,
            "use_beam_search": True,
            "max_tokens": 4,
        },
    ),
    "tokens to generate": Case(
        COMPLETIONS, lambda s: {"n": 128, "max_tokens": part(cost.MAX_OUTPUT_TOKENS / 128, s), **_ENDLESS}, 1 / 64
    ),
    "logprobs of a prompt": Case(
        COMPLETIONS,
        lambda s: {"prompt": [TOKEN] * part(cost.MAX_LOGPROBS_RETURNED / 65, s), "prompt_logprobs": 64, **ONE_TOKEN},
    ),
    "logprobs echoed in a stream": Case(
        COMPLETIONS,
        lambda s: {
            "prompt": [TOKEN] * part(cost.MAX_LOGPROBS_RETURNED / 128 / 2 - 1, s),
            "n": 128,
            "echo": True,
            "logprobs": 1,
            "stream": True,
            **ONE_TOKEN,
        },
    ),
    "logprobs of answers": Case(
        CHAT,
        lambda s: {
            "messages": HELLO,
            "n": 128,
            "logprobs": True,
            "top_logprobs": 64,
            "ignore_eos": True,
            "max_tokens": part(cost.MAX_LOGPROBS_RETURNED / 128 / 65, s),
        },
    ),
    "characters to echo": Case(
        COMPLETIONS,
        lambda s: {"prompt": "-" * part(cost.MAX_ECHOED_CHARACTERS / 128, s), "n": 128, "echo": True, **ONE_TOKEN},
    ),
    "stop strings": Case(
        COMPLETIONS,
        lambda s: {"n": 60, "max_tokens": part(1000, s), "stop": stops(s), "allowed_token_ids": [DASH], **_ENDLESS},
    ),
    "bad words": Case(
        COMPLETIONS,
        lambda s: {"prompt": "a", "bad_words": [f"{index:04} " * 51 for index in range(part(1024, s))]},
    ),
    "biases": Case(
        COMPLETIONS,
        lambda s: {
            "prompt": "a",
            "n": 8,
            "logit_bias": dict.fromkeys(range(part(sampling_params.MAX_RULE_ENTRIES / 8, s)), 1),
        },
    ),
    "characters of grammar": Case(
        COMPLETIONS,
        lambda s: {
            "prompt": ["a"] * part(cost.MAX_ANSWERS, s),
            "guided_json": {"type": "boolean", "description": "a" * (cost.MAX_GRAMMAR_CHARACTERS // 2048 - 400)},
        },
    ),
}
