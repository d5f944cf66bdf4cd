"""The requests of limits.py. Each is at the edge of one stated limit at a scale of 1, and legal at any smaller one."""

from collections.abc import Callable
from dataclasses import dataclass

from tune.engine.frontend.chat import conversation
from tune.engine.frontend.chat import template as chat
from tune.engine.frontend.inputs import prompt_tokenizer
from tune.engine.frontend.params import sampling_params
from tune.engine.server.dialect import fields
from tune.engine.server.limits import admission, cost

CONTEXT = 1 << 17
COMPLETIONS = "/v1/completions"
CHAT = "/v1/chat/completions"
EMBEDDINGS = "/v1/embeddings"
RESPONSES = "/v1/responses"
MESSAGES = "/v1/messages"
# In SmolLM2's vocabulary:
TOKEN = 1000
DASH = 29
HELLO = [{"role": "user", "content": "Hello"}]
ONE_TOKEN = {"max_tokens": 1}


@dataclass(frozen=True)
class Case:
    """A request that tests one limit. `body` makes it at a scale, which is the share of the limit that it uses."""

    path: str
    body: Callable[[float], dict]
    timed_scale: float = 1.0  # below 1 where the engine would take minutes; the soak then leaves before the end


def scaled(limit: float, scale: float) -> int:
    return max(1, int(limit * scale))


def nested(depth: int, inner: object) -> object:
    return {"a": nested(depth - 1, inner)} if depth else inner


def stops(scale: float) -> list[str]:
    """Returns long stop strings that a run of dashes nearly matches at every character."""
    half = scaled(512, scale)
    return ["-" * (half - index % half) + "x" + "-" * (half - 1) for index in range(64)]


def tools(scale: float) -> list[dict]:
    about = {"description": "Looks up <things> " * 20, "parameters": {"type": "object"}}
    return [{"function": {"name": f"f{index}", **about}} for index in range(scaled(conversation.MAX_TOOLS, scale))]


_PAIRS_IN_A_BODY = admission.MAX_BODY_BYTES // 2 - 200
_BLOCKS_IN_A_CONTEXT = CONTEXT - 100  # each adds a line break
_CUT = ONE_TOKEN | {"truncate_prompt_tokens": 16}
_ENDLESS = {"prompt": "a", "ignore_eos": True}

CASES = {
    "body, as text to truncate": Case(COMPLETIONS, lambda s: {"prompt": "1 " * scaled(_PAIRS_IN_A_BODY, s), **_CUT}),
    "body, as ids to truncate": Case(COMPLETIONS, lambda s: {"prompt": [5] * scaled(_PAIRS_IN_A_BODY, s), **_CUT}),
    "characters of a chat": Case(
        CHAT,
        lambda s: {
            "messages": [
                {"role": "user", "content": "<|im_end|> a < b" * scaled(prompt_tokenizer.MAX_TEXT_BYTES / 16 - 9, s)}
            ],
            **_CUT,
        },
    ),
    "brackets": Case(
        COMPLETIONS, lambda s: {"prompt": "a", "metadata": [{"a": 1}] * scaled(fields.MAX_BRACKETS - 2, s), **ONE_TOKEN}
    ),
    "context, as U+FFFD echoed": Case(
        COMPLETIONS, lambda s: {"prompt": "\ufffd" * scaled(CONTEXT / 3 - 9, s), "echo": True, "stream": True}
    ),
    "tokens to tokenize": Case(
        "/tokenize",
        lambda s: {"prompt": "1 " * scaled(prompt_tokenizer.MAX_TEXT_TOKENS / 2, s), "return_token_strs": True},
    ),
    "bytes to tokenize": Case(
        "/tokenize", lambda s: {"prompt": ("-" * 63 + " ") * scaled(prompt_tokenizer.MAX_TEXT_BYTES / 64, s)}
    ),
    "tokens to detokenize": Case(
        "/detokenize", lambda s: {"tokens": [TOKEN] * scaled(prompt_tokenizer.MAX_TEXT_TOKENS, s)}
    ),
    "messages": Case(
        CHAT,
        lambda s: {"messages": [{"role": "user", "content": "<"}] * scaled(conversation.MAX_MESSAGES, s), **ONE_TOKEN},
    ),
    "tools": Case(CHAT, lambda s: {"messages": HELLO, "tools": tools(s), **ONE_TOKEN}),
    "items of a response": Case(
        RESPONSES,
        lambda s: {
            "input": [{"role": "user", "content": "<"}] * scaled(conversation.MAX_MESSAGES, s),
            "max_output_tokens": 1,
        },
    ),
    "tools of a response": Case(
        RESPONSES,
        lambda s: {
            "input": "Hello",
            "tools": [{"type": "function", **tool["function"]} for tool in tools(s)],
            "max_output_tokens": 1,
            "stream": True,
        },
    ),
    "blocks of a message": Case(
        MESSAGES,
        lambda s: {
            "messages": [{"role": "user", "content": [{"type": "text", "text": ""}] * scaled(_BLOCKS_IN_A_CONTEXT, s)}],
            **ONE_TOKEN,
        },
    ),
    "messages to count": Case(
        f"{MESSAGES}/count_tokens",
        lambda s: {"messages": [{"role": "user", "content": "<"}] * scaled(conversation.MAX_MESSAGES, s)},
    ),
    "values for a template": Case(
        CHAT,
        lambda s: {
            "messages": HELLO,
            "chat_template_kwargs": nested(1, ["<"] * scaled(chat.MAX_TEMPLATE_VALUES / 3 - 20, s)),
            **ONE_TOKEN,
        },
    ),
    "answers": Case(COMPLETIONS, lambda s: {"prompt": ["a"] * scaled(cost.MAX_CHOICES_PER_REQUEST, s), "stream": True}),
    "texts to embed": Case(EMBEDDINGS, lambda s: {"input": ["A cat."] * scaled(cost.MAX_CHOICES_PER_REQUEST, s)}),
    "prompt tokens": Case(
        COMPLETIONS,
        lambda s: {
            "prompt": [TOKEN] * scaled(cost.MAX_PROMPT_TOKENS / 128, s),
            "n": 128,
            "return_token_ids": True,
            **ONE_TOKEN,
        },
    ),
    "prompt tokens of beams": Case(
        COMPLETIONS,
        lambda s: {
            "prompt": [TOKEN] * scaled(cost.MAX_BEAM_PROMPT_TOKENS / 128, s),
            "n": 128,
            "use_beam_search": True,
            "max_tokens": 4,
        },
    ),
    "tokens to generate": Case(
        COMPLETIONS, lambda s: {"n": 128, "max_tokens": scaled(cost.MAX_OUTPUT_TOKENS / 128, s), **_ENDLESS}, 1 / 64
    ),
    "logprobs of a prompt": Case(
        COMPLETIONS,
        lambda s: {"prompt": [TOKEN] * scaled(cost.MAX_LOGPROBS_RETURNED / 65, s), "prompt_logprobs": 64, **ONE_TOKEN},
    ),
    "logprobs echoed in a stream": Case(
        COMPLETIONS,
        lambda s: {
            "prompt": [TOKEN] * scaled(cost.MAX_LOGPROBS_RETURNED / 128 / 2 - 1, s),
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
            "max_tokens": scaled(cost.MAX_LOGPROBS_RETURNED / 128 / 65, s),
        },
    ),
    "characters to echo": Case(
        COMPLETIONS,
        lambda s: {"prompt": "-" * scaled(cost.MAX_ECHOED_CHARACTERS / 128, s), "n": 128, "echo": True, **ONE_TOKEN},
    ),
    "stop strings": Case(
        COMPLETIONS,
        lambda s: {"n": 60, "max_tokens": scaled(1000, s), "stop": stops(s), "allowed_token_ids": [DASH], **_ENDLESS},
    ),
    "bad words": Case(
        COMPLETIONS,
        lambda s: {"prompt": "a", "bad_words": [f"{index:04} " * 51 for index in range(scaled(1024, s))]},
    ),
    "biases": Case(
        COMPLETIONS,
        lambda s: {
            "prompt": "a",
            "n": 8,
            "logit_bias": dict.fromkeys(range(scaled(sampling_params.MAX_RULE_ENTRIES / 8, s)), 1),
        },
    ),
    "characters of grammar": Case(
        COMPLETIONS,
        lambda s: {
            "prompt": ["a"] * scaled(cost.MAX_CHOICES_PER_REQUEST, s),
            "guided_json": {"type": "boolean", "description": "a" * (cost.MAX_GRAMMAR_CHARACTERS // 2048 - 400)},
        },
    ),
}
