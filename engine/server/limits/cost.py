"""What a request will take from the API server, known before it is admitted, and the limits on that."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TypeVar

from tune.engine.errors import RequestError
from tune.engine.frontend.outputs.generation import Generation
from tune.engine.frontend.params.sampling_params import SamplingParams

MAX_ANSWERS = 2048  # prompts times n
# These are sums over a request's answers.
MAX_PROMPT_TOKENS = 1 << 22
MAX_OUTPUT_TOKENS = 1 << 23
MAX_LOGPROBS_RETURNED = 1 << 22
MAX_ECHOED_CHARACTERS = 1 << 26
MAX_GRAMMAR_CHARACTERS = 1 << 25
MAX_BEAM_PROMPT_TOKENS = 1 << 20  # each round of a search sends them to the core again

# The memory that the API server holds for each of these, rounded up.
_BYTES_PER_ANSWER = 4096
_BYTES_PER_TOKEN = 16
_BYTES_PER_LOGPROB = 8
_BYTES_PER_CHARACTER = 2
_BYTES_PER_RULE_ENTRY = 200
_BYTES_PER_STOP_CHARACTER = 400

_Generation = TypeVar("_Generation", bound=Generation)


@dataclass
class Cost:
    answers: int = 0
    prompt_tokens: int = 0
    output_tokens: int = 0
    logprobs: int = 0
    echoed_characters: int = 0
    grammar_characters: int = 0
    held_bytes: int = 0

    def counted(self, generations: Iterable[_Generation], prompt_field: str) -> list[_Generation]:
        """Adds up a request's generations as they are prepared, and refuses it as soon as one is too many."""
        taken: list[_Generation] = []
        for generation in generations:
            self._add(generation, is_first=not taken)
            self._check(generation, prompt_field)
            taken.append(generation)
        return taken

    def _add(self, generation: Generation, is_first: bool) -> None:
        task, prompt = generation.task, len(generation.prompt_token_ids)
        params, request = task.params, task.request
        per_output = _logprobs_per_token(params.num_logprobs)
        per_prompt = _logprobs_per_token(params.num_prompt_logprobs)
        lists_of_prompt = (params.echo and params.logprobs is not None) + (params.prompt_logprobs is not None)
        grammar = len(request.grammar.source) if request.grammar else 0
        text = len(task.text or "")

        self.answers += params.n
        self.prompt_tokens += params.n * prompt
        self.output_tokens += params.n * request.max_tokens
        self.logprobs += params.n * (request.max_tokens * per_output + prompt * per_prompt * lists_of_prompt)
        self.echoed_characters += params.n * text * params.echo
        self.grammar_characters += params.n * grammar

        # One answer is left out. While it runs, the KV cache bounds it, and then it is sent. So a chat that sets no
        # max_tokens does not reserve a whole context.
        waiting_tokens = (params.n - is_first) * request.max_tokens
        self.held_bytes += params.n * _BYTES_PER_ANSWER + text * _BYTES_PER_CHARACTER + generation.result_bytes
        self.held_bytes += waiting_tokens * (_BYTES_PER_TOKEN + per_output * _BYTES_PER_LOGPROB)
        self.held_bytes += prompt * (_BYTES_PER_TOKEN + per_prompt * _BYTES_PER_LOGPROB)
        if is_first:  # the prompts share these
            self.held_bytes += grammar * _BYTES_PER_CHARACTER + params.num_rule_entries * _BYTES_PER_RULE_ENTRY
            self.held_bytes += sum(map(len, params.stop or ())) * _BYTES_PER_STOP_CHARACTER

    def _check(self, generation: Generation, prompt_field: str) -> None:
        params = generation.task.params
        length_field = "max_completion_tokens" if params.max_completion_tokens else "max_tokens"
        logprobs_field = "logprobs" if params.prompt_logprobs is None else "prompt_logprobs"
        most_prompt_tokens = MAX_BEAM_PROMPT_TOKENS if params.use_beam_search else MAX_PROMPT_TOKENS
        for field, what, count, most in (
            (prompt_field, "prompt tokens", self.prompt_tokens, most_prompt_tokens),
            (length_field, "tokens to generate", self.output_tokens, MAX_OUTPUT_TOKENS),
            (logprobs_field, "logprobs to return", self.logprobs, MAX_LOGPROBS_RETURNED),
            ("echo", "characters to echo", self.echoed_characters, MAX_ECHOED_CHARACTERS),
            (generation.task.rules_field, "characters of grammar", self.grammar_characters, MAX_GRAMMAR_CHARACTERS),
        ):
            if count > most:
                raise RequestError(
                    field,
                    f"{self.answers} answers come to {count} {what}, and the most for one request is {most}; "
                    "ask for less, or split the request",
                )


def longest_default_answer(params: SamplingParams, prompt_len: int) -> int:
    """Returns the most tokens that an answer to one prompt can have within the limits, if no max_tokens is given."""
    most = MAX_OUTPUT_TOKENS // params.n
    if per_output := _logprobs_per_token(params.num_logprobs):
        of_prompt = prompt_len * _logprobs_per_token(params.num_prompt_logprobs)
        most = min(most, (MAX_LOGPROBS_RETURNED // params.n - of_prompt) // per_output)
    return max(most, 1)


def _logprobs_per_token(num_top: int | None) -> int:
    """The token's own, and those of the likeliest."""
    return 0 if num_top is None else 1 + num_top
