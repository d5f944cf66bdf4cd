"""Makes the prompts of one run. They are never seeded, so that no run hits another's prompts in a prefix cache."""

import secrets
import zlib
from typing import Any

import numpy as np

from tune.tuner.workload.sample import Sample

# For servers that are sent text. After a space, each of these is one token in the common tokenizers.
_WORDS = """
the of and to in is that it for on with as was at by this be from or an are not but they his her had have one all we
can out up so if about who get which go me when make like time no just him know take people into year your good some
could them see other than then now look only come its over think also back after use two how our work first well way
even new want any these give day most us water long little very own old right big high small next early young few
public bad same able house world school state family group hand part place case week number night point home room area
money story fact month book job
""".split()  # noqa: SIM905

Prompt = str | list[int] | list[dict[str, Any]]  # a text, token ids, or messages


class Prompts:
    """Makes the prompt of each sample in one run.

    Random prompts are token ids where the size of the vocabulary is known, and otherwise words.
    """

    def __init__(self, vocab_size: int | None) -> None:
        self._vocab_size = vocab_size
        self._run_id = secrets.randbits(32)
        self._unseeded = np.random.default_rng()

    def salt(self, sample: Sample) -> str:
        """Returns a cache salt that keeps a text apart from its use in another run, or earlier in this one."""
        return f"{self._run_id:x}.{sample.repeat}"

    def make(self, sample: Sample) -> Prompt:
        """Returns a sample's own text, or else its shared prefix followed by fresh random tokens."""
        if sample.content is not None:
            return sample.content
        vocab_size = self._vocab_size or len(_WORDS)
        ids: list[int] = []
        for block, prefix_id in enumerate(sample.prefix_ids, 1):
            block_end = min(round(block * sample.block_len), sample.input_len)
            if block_end > len(ids):
                # Within one pass of one run, a block's tokens depend only on its position and its id.
                seed = [self._run_id, sample.repeat, block, zlib.crc32(str(prefix_id).encode())]
                ids += np.random.default_rng(seed).integers(vocab_size, size=block_end - len(ids)).tolist()
        ids += self._fresh_ids(sample.input_len - len(ids))
        return ids if self._vocab_size else _words_of(ids)

    def make_texts(self, sample: Sample) -> list[str]:
        """Returns the texts of a request to embed, rerank or classify. A query comes first."""
        parts = (sample.query, *sample.texts) if sample.query else sample.texts
        return [str(self.make(part)) for part in parts]

    def make_later_turn(
        self, sample: Sample, previous: Sample, history: Prompt, *, answer: str, answer_ids: list[int]
    ) -> Prompt:
        """Returns the `previous` turn's prompt, which is the `history`, with its answer and what this turn adds."""
        earlier: Any = history
        if sample.has_own_history:
            return self.make(sample)
        if isinstance(earlier[0], int):
            kept = [*earlier, *answer_ids][: sample.input_len - 1]
            return kept + self._fresh_ids(sample.input_len - len(kept))
        if sample.content is None and sample.input_len <= previous.input_len:  # the trace's client dropped its history
            return self.make(sample)
        added = sample.content or _words_of(self._fresh_ids(sample.tokens_added_to(previous)))
        if isinstance(history, str) and isinstance(added, str):
            return f"{history}{answer} {added}"
        earlier = as_messages(earlier)
        return [*earlier, {"role": "assistant", "content": answer}, *as_messages(added)]

    def _fresh_ids(self, count: int) -> list[int]:
        ids: list[int] = self._unseeded.integers(self._vocab_size or len(_WORDS), size=count).tolist()
        return ids


def as_messages(content: str | list[dict[str, Any]]) -> list[dict[str, Any]]:
    return [{"role": "user", "content": content}] if isinstance(content, str) else content


def _words_of(ids: list[int]) -> str:
    return " ".join(_WORDS[index] for index in ids)


def with_salt_prefix(prompt: Prompt, salt: str) -> Prompt:
    """Puts a salt in front of a text, for a server that has no field for it."""
    if isinstance(prompt, str):
        return f"[{salt}] {prompt}"
    first: Any = prompt[0]
    content = first.get("content") or ""
    content = f"[{salt}] {content}" if isinstance(content, str) else [{"type": "text", "text": f"[{salt}]"}, *content]
    return [first | {"content": content}, *prompt[1:]]
