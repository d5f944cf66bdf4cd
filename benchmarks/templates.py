"""Checks tool calls against real chat templates, such as those in llama.cpp's models/templates.

Each template writes a turn with calls, rendered by transformers alone. That text is the reply. The template passes if

  - the reply parses to the same names and arguments, whole, character by character, and at every split in two;
  - what was parsed renders again, with its results, as a next turn that holds every argument.

The script also says where the grammar of a forced call would make the model spell the reply differently.

Some templates have no tools, or list them but write no calls. Then the reply is written in the format that tune found
or teaches, and the template is counted apart. The models' tokenizers are not at hand, so each gets one of bytes, with
its tags as tokens. It exits with 1 if fewer than 90% of the templates that write calls pass.
"""

import argparse
import contextlib
import itertools
import json
import re
import sys
import tempfile
from collections import Counter
from pathlib import Path

import tokenizers
from transformers import PreTrainedTokenizerFast

from tune.engine import RequestError, SamplingParams
from tune.engine.config.model import ModelConfig
from tune.engine.frontend.chat.conversation import Conversation
from tune.engine.frontend.chat.formats.reply import ReplyFormat
from tune.engine.frontend.chat.formats.writing import write_calls
from tune.engine.frontend.chat.parsing.reply_parser import ReplyParser, calls_in, joined, parse_reply
from tune.engine.frontend.chat.template import ChatPrompt, ChatRenderer
from tune.engine.frontend.inputs.guidance.guide import Chat, guide_for
from tune.engine.frontend.text.tokenizer import Tokenizer
from tune.engine.grammar import matcher
from tune.engine.grammar.vocabulary import GrammarVocabulary

TARGET = 0.9
# What a checkpoint's generation_config.json would name. A template gets those that it holds.
END_TOKENS = (
    *("</s>", "<|im_end|>", "<|ifm|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|eot|>", "<|END_OF_TURN_TOKEN|>"),
    *("<｜end▁of▁sentence｜>", "<|end_of_text|>", "<|role_end|>", "<|end_of_msg|>", "<end_of_sentence>", "[e~["),
    *("<|return|>", "<|call|>", "<|calls|>", "<|observation|>", "<end_of_turn>", "<turn|>", "<|tool_response>"),
    *("<seed:eos>", "<|assistant_end|>", "<|content_model_end_sampling|>", "<|message_sep|>", "</assistant>"),
)
TAG = re.compile(
    r"<[|｜][^<>\s{}]{1,40}[|｜]>|<\|\w+>|<\w+\|>|</?(?:think|tool_call|arg_key|arg_value)>|\[/?[A-Z][A-Z_]{3,}\]|｜DSML｜"
)
CONFIG = {"model_type": "llama", "vocab_size": 512, "hidden_size": 8, "intermediate_size": 8}
CONFIG |= {"num_hidden_layers": 1, "num_attention_heads": 1}


def function(name: str, description: str, **types: dict) -> dict:
    properties = {key: schema | {"description": f"The {key}"} for key, schema in types.items()}
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


TEXT = {"type": "string"}
NUMBER = {"type": "number"}
TOOLS = [
    function("write_file", "Writes a file", code=TEXT, path=TEXT, version=TEXT),
    function(
        "plan_trip",
        "Plans a trip",
        budget={"type": "object", "properties": {"euros": NUMBER}, "additionalProperties": NUMBER},
        days={"type": "integer"},
        rail={"type": "boolean"},
        stops={"type": "array", "items": TEXT},
    ),
]
CODE = '    if a < b and name == "Zoë":\n\tprint(f"{a}")  \n\n    return {1: [2]}\n'
CALLS = [
    ("write_file", {"code": CODE, "path": "a b.py", "version": "1.10"}),
    ("plan_trip", {"budget": {"euros": 12.5}, "days": 3, "rail": True, "stops": ["Oslo", "Köln"]}),
]
ASK = [{"role": "user", "content": "Please do it."}]
RESULT = "It worked."


class Failed(Exception):
    """A check that a template did not pass."""


def turns_of(calls: list[tuple[str, object]], content: str | None = "", **fields: str) -> list[dict]:
    """Returns the assistant's turn with these calls, and their results."""
    made = [
        {"id": f"abcdefgh{index}", "type": "function", "function": {"name": name, "arguments": arguments}}
        for index, (name, arguments) in enumerate(calls)
    ]
    results = [
        {"role": "tool", "tool_call_id": each["id"], "name": each["function"]["name"], "content": RESULT}
        for each in made
    ]
    return [{"role": "assistant", "content": content, "tool_calls": made, **fields}, *results]


def save_tokenizer(template: str, folder: Path) -> PreTrainedTokenizerFast:
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    inner = tokenizers.Tokenizer(tokenizers.models.BPE({each: index for index, each in enumerate(alphabet)}, []))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = tokenizers.decoders.ByteLevel()
    ends = [each for each in END_TOKENS if each in template or each == "</s>"]
    if "<|end|>" in template and not {"<|return|>", "<|calls|>"} & set(ends):  # elsewhere it ends only a channel
        ends.append("<|end|>")
    inner.add_special_tokens(["<s>", *ends, *sorted(set(TAG.findall(template)))])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=inner, bos_token="<s>", eos_token="</s>")
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    (folder / "config.json").write_text(json.dumps(CONFIG | {"eos_token_id": tokenizer.convert_tokens_to_ids(ends)}))
    return tokenizer


class Subject:
    """One template, in transformers and in tune."""

    def __init__(self, template: str, folder: Path) -> None:
        self.theirs = save_tokenizer(template, folder)
        self.ours = Tokenizer(ModelConfig(name=str(folder)), folder)
        self.renderer = ChatRenderer(self.ours)

    def their_prompt(self, messages: list[dict], new_turn: bool) -> str:
        with contextlib.suppress(Exception):
            return self.theirs.apply_chat_template(messages, TOOLS, add_generation_prompt=new_turn, tokenize=False)
        return ""

    def our_prompt(self, messages: list[dict], **fields: object) -> ChatPrompt:
        return self.renderer.render(Conversation(messages=messages, tools=TOOLS, **fields), SamplingParams(), 1 << 20)

    def written(self, calls: list[tuple[str, dict]]) -> str | None:
        """Returns the reply that the template writes for some calls, if it writes them."""
        end = re.compile("|".join(map(re.escape, self.ours.end_marks)))
        # Some templates add a turn of instructions after the last message.
        trailer = end.split(self.their_prompt(ASK, new_turn=False).partition(ASK[0]["content"])[2], maxsplit=1)[-1]
        trailer = trailer if end.search(trailer) else ""
        prompt = self.their_prompt(ASK, new_turn=True).replace(trailer, "")
        as_text = [(name, json.dumps(arguments, ensure_ascii=False)) for name, arguments in calls]
        styles = itertools.product(({}, {"reasoning_content": ""}), (calls, as_text), ("", None), (1, None))
        for fields, given, content, count in styles:
            whole = self.their_prompt(ASK + turns_of(given, content, **fields)[:count], new_turn=False)
            reply = _after_prompt(whole.replace(trailer, ""), prompt)
            has_all = all(name in reply for name, _ in calls) and ("Oslo" in reply or "a b.py" in reply)
            if has_all and "'path':" not in reply and "'days':" not in reply:  # as Python prints an object
                return end.split(reply)[0]
        return None

    def check(self, calls: list[tuple[str, dict]], text: str) -> str:
        """Raises Failed, or returns what the grammar would respell."""
        reply = self.our_prompt(ASK).reply
        close = reply.format.reasoning.close
        if reply.in_reasoning:  # the model thinks first, although the template leaves that out of earlier turns
            text = f"Hm.{close}{text.partition(close.strip())[2] or text}"
        parsed = _check_parsing(reply, text, calls)
        following = self.our_prompt(ASK + turns_of(parsed)).text
        if "Plans a trip" not in following:
            raise Failed("the tools do not reach the prompt")
        if RESULT not in following or not all(word in following for word in _words_of(calls)):
            raise Failed("the next turn lacks an argument or the result")
        return self._respelt(text)

    def _respelt(self, text: str) -> str:
        conversation = Conversation(messages=ASK, tools=TOOLS, tool_choice="required")
        reply = self.our_prompt(ASK, tool_choice="required").reply
        grammar = guide_for(SamplingParams(), "", Chat(conversation, reply), self.ours).grammar
        definition = self.theirs.backend_tokenizer.to_str().encode()
        vocabulary = GrammarVocabulary(definition, len(self.theirs), grammar.eos_token_ids).load()
        compiled = matcher.build(vocabulary.tokenizer, grammar.source)
        token_ids = self.theirs.encode(text.rstrip(), add_special_tokens=False)
        taken = compiled.try_consume_tokens(token_ids)
        if taken < len(token_ids) or not compiled.is_accepting():
            before, after = (self.theirs.decode(part) for part in (token_ids[:taken], token_ids[taken:]))
            return f"; the grammar respells {after[:30]!r} after {before[-30:]!r}"
        return ""


def _after_prompt(whole: str, prompt: str) -> str:
    """Returns what follows the part of the prompt that a longer chat keeps. Whitespace need not be alike."""
    question = ASK[0]["content"]
    own, other = (
        re.findall(rf"\s*(?:{TAG.pattern}|<[^<>\s]+>|\w+|\S)", text.partition(question)[2]) for text in (whole, prompt)
    )
    pairs = zip(own, other, strict=False)
    shared = len(list(itertools.takewhile(lambda pair: pair[0].strip() == pair[1].strip(), pairs)))
    return "".join(own[shared:]).removeprefix(prompt.removeprefix(prompt.rstrip()))


def _check_parsing(reply: ReplyFormat, text: str, calls: list[tuple[str, dict]]) -> list[tuple[str, str]]:
    whole = parse_reply(reply, text)
    parsed = calls_in(whole)
    with contextlib.suppress(ValueError):
        if [(name, json.loads(arguments)) for name, arguments in parsed] == calls:
            calls = []
    if calls:
        raise Failed(f"{text!r} is parsed as {whole}")
    if content := "".join(piece.text for piece in whole if piece.kind == "content").strip():
        raise Failed(f"{content!r} is left over as content")
    for parts in (list(text), *((text[:cut], text[cut:]) for cut in range(len(text)))):
        parser = ReplyParser(reply)
        pieces = [piece for part in parts for piece in parser.feed(part, is_last=False)] + parser.feed("", is_last=True)
        if joined(pieces) != whole:
            raise Failed(f"it is parsed differently when cut after {parts[0][-40:]!r}")
    return parsed


def _words_of(calls: list[tuple[str, dict]]) -> list[str]:
    return [word for word in ("a b.py", "1.10", "Oslo", "12.5") if word in json.dumps(calls)]


def outcome(subject: Subject) -> tuple[str, str]:
    """Returns how a template counts, and a line about it."""
    replies = [(calls, subject.written(calls)) for calls in ([CALLS[0]], [CALLS[1]], CALLS)]
    writes_calls = replies[0][1] is not None
    listing = subject.their_prompt(ASK, new_turn=True)
    if not listing:
        return "fails in transformers", ""
    kind = "writes calls" if writes_calls else "writes no calls" if "Plans a trip" in listing else "has no tools"
    profile = subject.renderer.profile(has_tools=True)
    if not writes_calls:
        replies = [([call], write_calls(profile.format.calls[0], [call])) for call in CALLS]
    try:
        notes = [subject.check(calls, text) for calls, text in replies if text is not None]
    except (Failed, RequestError) as error:
        return f"{kind}, fails", f"{profile.format.name} ({profile.source}): {error!s:.900}"
    return f"{kind}, passes", f"{profile.format.name} ({profile.source}){next(filter(None, notes), '')}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("templates", type=Path, nargs="+", help=".jinja files")
    counts = Counter()
    for file in parser.parse_args().templates:
        with tempfile.TemporaryDirectory() as folder:
            kind, line = outcome(Subject(file.read_text(), Path(folder)))
        counts[kind] += 1
        print(f"{file.stem}: {kind}. {line}", flush=True)
    print("; ".join(f"{kind}: {count}" for kind, count in sorted(counts.items())))
    passed = counts["writes calls, passes"]
    return int(passed < TARGET * (passed + counts["writes calls, fails"]))


if __name__ == "__main__":
    sys.exit(main())
