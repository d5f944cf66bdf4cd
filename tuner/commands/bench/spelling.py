"""Lets the bench commands take flags as `vllm bench` does: shortened, with underscores, and with several values."""

from collections.abc import Iterator
from typing import Any

from tune.engine.errors import ConfigError
from tune.tuner.report.help import PlainHelp

_TEXT_ONLY = "tune sends only text"
_FROM_THE_HUB = "it chooses among the rows of a dataset on the hub; save the rows that you want as JSONL"
_RAMP = "a run has one rate; `tune bench sweep --qps 1,2,4` measures several"
_ADAPTERS = "choose one adapter with --served-model-name, or give each row of a file of prompts its `model`"
# The flags of `vllm bench` that would change a measurement in a way that tune does not have, by how they begin.
_REFUSED = {
    "--random-mm-": _TEXT_ONLY,
    "--asr-": _TEXT_ONLY,
    "--enable-multimodal-chat": _TEXT_ONLY,
    "--custom-ensure-client-side-data": _TEXT_ONLY,
    "--blazedit-": _FROM_THE_HUB,
    "--bfcl-": _FROM_THE_HUB,
    "--ramp-up-": _RAMP,
    "--lora-": _ADAPTERS,
    "--probe-request-rate": "run a second `tune bench serve --output-len 1` beside this one",
    "--use-beam-search": "a run measures one streamed answer to each request",
    "--profile": "tune does not start a server's profiler",
    "--insecure": "certificates are always checked; set SSL_CERT_FILE to the server's own",
    "--append-result": "each result has a file of its own; leave out --result-filename to get a new name each time",
}
_DRAWN_IN_THE_REPORT = "--report FILE.html draws the run"
_A_FILE_IS_READ_WHOLE = "tune reads the whole of a file"
_NO_TOKENIZER_CODE = "tune counts tokens with tokenizer.json, and takes a result's counts from the server"
# The flags of `vllm bench` that change no measurement here, with the reason. Each is dropped with a note.
_IGNORED_SWITCHES = {
    "--disable-tqdm": "a progress bar is drawn only on a terminal",
    "--no-stream": _A_FILE_IS_READ_WHOLE,
    "--plot-timeline": _DRAWN_IN_THE_REPORT,
    "--plot-dataset-stats": _DRAWN_IN_THE_REPORT,
    "--skip-tokenizer-init": _NO_TOKENIZER_CODE,
}
_IGNORED_WITH_A_VALUE = {
    "--hf-name": _A_FILE_IS_READ_WHOLE,
    "--hf-split": _A_FILE_IS_READ_WHOLE,
    "--hf-subset": _A_FILE_IS_READ_WHOLE,
    "--request-id-prefix": "the server chooses the requests' ids",
    "--timeline-itl-thresholds": _DRAWN_IN_THE_REPORT,
    "--tokenizer-mode": _NO_TOKENIZER_CODE,
}
_IGNORED = _IGNORED_SWITCHES | _IGNORED_WITH_A_VALUE
_TAKE_SEVERAL_VALUES = ("--header", "--metadata")  # every word up to the next flag


class BenchCommand(PlainHelp):
    """A command whose flags may be spelt in all the ways that vLLM's parser takes."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        options = [each for each in self.get_params(ctx) if each.param_type_name == "option"]
        by_flag = {flag: each for each in options for flag in (*each.opts, *each.secondary_opts)}
        return super().parse_args(ctx, list(_spelt_out(iter(args), by_flag)))


def _spelt_out(words: Iterator[str], options: dict[str, Any]) -> Iterator[str]:
    """Yields the words with each flag in full, and repeated before each of its further values."""
    flag = ""  # the latest
    for word in words:
        if word == "--":
            yield from (word, *words)
        elif word.startswith("--"):
            typed, equals, value = word.partition("=")
            flag = _full_name(typed.replace("_", "-"), options) or typed
            if flag in _IGNORED:
                _say_ignored(flag)
                if flag in _IGNORED_WITH_A_VALUE and not equals:
                    next(words, None)
                continue
            yield flag + equals + value
            takes_the_next_word = flag in options and not options[flag].is_flag and not equals
            if takes_the_next_word and (following := next(words, None)) is not None:
                yield following
        elif flag in _TAKE_SEVERAL_VALUES:
            yield from (flag, word)
        else:
            yield word


def _say_ignored(flag: str) -> None:
    from tune.tuner.report.terminal import say  # slow to import, and --help does without

    say(f"{flag} has no effect: {_IGNORED[flag]}.")


def _full_name(typed: str, options: dict[str, Any]) -> str | None:
    """Returns the flag that begins like this, if there is one. Raises ConfigError if there are several."""
    if typed in options or typed in _IGNORED:
        return typed
    for beginning, reason in _REFUSED.items():
        if typed.startswith(beginning):
            raise ConfigError(f"{typed} is not supported: {reason}")
    candidates = {options[flag].name: flag for flag in options if flag.startswith(typed)}  # one name for each option
    candidates |= {flag: flag for flag in _IGNORED if flag.startswith(typed)}
    if len(candidates) > 1:
        raise ConfigError(f"{typed} is ambiguous; it could be {', '.join(sorted(candidates.values()))}")
    return next(iter(candidates.values()), None)
