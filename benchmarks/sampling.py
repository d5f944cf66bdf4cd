"""What sampling, penalties, logprobs and a JSON schema cost against greedy decoding, at 32 streams over HTTP."""

import argparse
import functools
import statistics

from harness import SMOLLM2, Job, alternate, machine, tune_over_http, with_spread

JOB = Job(requests=32, at_once=32, input_len=32, output_len=128)  # short prompts, so that prefill hides little
PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 30},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "role": {"enum": ["admin", "editor", "reader"]},
        "about": {"type": "string"},
        "tags": {"type": "array", "items": {"type": "string"}, "maxItems": 3},
    },
    "required": ["name", "age", "role", "about", "tags"],
    "additionalProperties": False,
}
# More people than fit, so that every request produces the same number of tokens.
SCHEMA = {"type": "array", "items": PERSON, "minItems": 50}
SETTINGS = {
    "greedy": {},
    "temperature 0.8, top_p 0.95": {"temperature": 0.8, "top_p": 0.95},
    "JSON schema": {"response_format": {"type": "json_schema", "json_schema": {"name": "people", "schema": SCHEMA}}},
    "all three penalties": {"repetition_penalty": 1.1, "frequency_penalty": 0.2, "presence_penalty": 0.2},
    "5 logprobs": {"logprobs": 5},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOLLM2)
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    with tune_over_http(options.model) as run:
        runners = {name: functools.partial(run, **fields) for name, fields in SETTINGS.items()}
        alternate(runners, Job(2, 2, 32, 8), 1)
        speeds = alternate(runners, JOB, options.rounds)
    print(
        f"{options.model} on {machine()}.\n\n| settings | tokens a second, median (range) | of greedy |\n|---|---|---|"
    )
    for name, values in speeds.items():
        share = statistics.median(value / greedy for value, greedy in zip(values, speeds["greedy"], strict=True))
        print(f"| {name} | {with_spread(values)} | {share:.0%} |")


if __name__ == "__main__":
    main()
