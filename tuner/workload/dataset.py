"""A workload's samples: drawn for a rate of one's own, or replayed at their own times."""

import itertools
import json
import math
import random
import statistics
from collections.abc import Callable, Iterator

from msgspec.structs import replace

from tune.engine.config.schema import ModelConfig
from tune.engine.errors import ConfigError, EngineError
from tune.engine.models.loading import hub
from tune.tuner.recipe.schema import Workload
from tune.tuner.workload.formats import read_file
from tune.tuner.workload.sample import Sample

# About what a chat template adds for each message, counting the default system message and the reply's opening.
_TOKENS_PER_MESSAGE, _TOKENS_PER_CHAT = 8, 32


class Dataset:
    """Reads its file at once. `model` names the tokenizer that measures text, and `say` hears what was read."""

    def __init__(self, workload: Workload, model: ModelConfig, say: Callable[[str], None] = lambda _: None) -> None:
        self._workload = workload
        self._rows: list[Sample] = []
        self._too_long: set[int] = set()
        if workload.dataset != "random":
            contents = read_file(workload)
            self._rows = contents.samples
            empty = f"; left out {contents.num_empty:,} without a prompt or an answer" * bool(contents.num_empty)
            say(f"Read {workload.dataset} as {contents.description}: {_sum_up(self._rows)}{empty}")
            if contents.fields_left_out:
                listed = ", ".join(f"{name} in {count:,}" for name, count in contents.fields_left_out.items())
                say(f"Each request gets one answer of its length, so these fields are not replayed: {listed}.")
        self._count_tokens = _token_counter(model, say) if self.has_text else len

    @property
    def has_times(self) -> bool:
        return bool(self._rows) and self._rows[0].time_s is not None

    @property
    def has_text(self) -> bool:
        return bool(self._rows) and self._rows[0].content is not None

    @property
    def has_messages(self) -> bool:
        return any(isinstance(row.content, list) for row in self._rows)

    @property
    def num_too_long(self) -> int:
        """The rows that have been passed over, since they exceed the context."""
        return len(self._too_long)

    def draw(self, seed: int, context_len: int | None, from_anywhere: bool = False) -> Iterator[Sample]:
        """Goes on without end. A trace keeps its order, and with it its shared prefixes; texts are shuffled.

        With `from_anywhere`, the seed also picks where in a trace to begin.
        """
        generator = random.Random(seed)
        if not self._rows:
            return self._random(generator, context_len)
        order = list(range(len(self._rows)))
        if self.has_text:
            generator.shuffle(order)
        elif from_anywhere:
            first = generator.randrange(len(order))
            order = order[first:] + order[:first]
        return (
            replace(row, repeat=repeat) for repeat in itertools.count() for row in self._fitting(order, context_len)
        )

    def replay(self, context_len: int | None, until_s: float = math.inf) -> Iterator[Sample]:
        order = [index for index, row in enumerate(self._rows) if (row.time_s or 0) < until_s]
        return self._fitting(order, context_len)

    def _fitting(self, order: list[int], context_len: int | None) -> Iterator[Sample]:
        fitted = False
        for index in order:
            row = self._measured(self._rows[index])
            room = _TOKENS_PER_CHAT if self.has_text else 0
            if row.input_len + row.output_len + room <= (context_len or math.inf):
                fitted = True
                yield row
            else:
                self._too_long.add(index)
        if not fitted:
            raise ConfigError(
                f"all {len(order):,} rows exceed the context of {context_len} tokens; try workload.length_scale=0.1"
            )

    def _measured(self, row: Sample) -> Sample:
        if isinstance(row.content, str) and not row.input_len:
            row.input_len = self._count_tokens(row.content)
        elif isinstance(row.content, list) and not row.input_len:
            texts = [message.get("content") or message.get("tool_calls") or "" for message in row.content]
            texts += (row.fields or {}).get("tools") or ()
            row.input_len = sum(
                _TOKENS_PER_MESSAGE + self._count_tokens(text if isinstance(text, str) else json.dumps(text))
                for text in texts
            )
        if row.answer is not None:
            row.output_len, row.answer = (
                max(1, round(self._count_tokens(row.answer) * self._workload.length_scale)),
                None,
            )
        return row

    def _random(self, generator: random.Random, context_len: int | None) -> Iterator[Sample]:
        workload, shared = self._workload, self._workload.prefix_len
        inputs, outputs = (
            (max(1, math.floor(scaled * (1 - workload.range_ratio))), math.ceil(scaled * (1 + workload.range_ratio)))
            for length in (workload.input_len, workload.output_len)
            for scaled in [max(1, round(length * workload.length_scale))]
        )
        if context_len and (longest := shared + inputs[1] + outputs[1]) > context_len:
            raise ConfigError(f"the workload's requests have up to {longest} tokens, and the context is {context_len}")
        return (
            Sample(shared + generator.randint(*inputs), generator.randint(*outputs), prefix_ids=(0,), block_len=shared)
            for _ in itertools.count()
        )


def _sum_up(rows: list[Sample]) -> str:
    parts = [f"{len(rows):,} requests"]
    if span_s := rows[-1].time_s:
        parts[0] += f" over {span_s:,.1f} s ({(len(rows) - 1) / span_s:.3g}/s)"
    for name, lengths in (("in", [row.input_len for row in rows]), ("out", [row.output_len for row in rows])):
        if all(lengths):
            parts.append(f"tokens {name}: mean {statistics.fmean(lengths):,.1f}, most {max(lengths):,}")
    if shared := sum(bool(row.prefix_ids) for row in rows):
        parts.append(f"{shared:,} with a prefix id")
    if models := sorted({str(row.fields["model"]) for row in rows if row.fields and "model" in row.fields}):
        parts.append(f"for {', '.join(models):.200}, or else for the model under test")
    return "; ".join(parts)


def _token_counter(model: ModelConfig, say: Callable[[str], None]) -> Callable[[str], int]:
    from tokenizers import Tokenizer

    try:
        tokenizer = Tokenizer.from_file(str(hub.tokenizer_file(model)))
    except (ConfigError, EngineError) as error:
        say(f"Taking four characters for a token, since there is no tokenizer: {str(error).splitlines()[0]}")
        return lambda text: len(text) // 4 + 1
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return lambda text: max(1, len(tokenizer.encode(text, add_special_tokens=False)))
