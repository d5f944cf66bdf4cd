"""The `tune` command: parse, call the tuner, print. Each command imports what it needs, so --help is quick."""

import contextlib
import resource
import signal
import sys
import time
from pathlib import Path
from typing import Annotated

import typer

from tune.engine.errors import ConfigError, EngineError
from tune.tuner.report.terminal import print_json, progress_bar, say

FAILED, BAD_INPUT, SLO_MISSED, INCONCLUSIVE, INTERRUPTED = 1, 2, 3, 4, 130

app = typer.Typer(
    help="Serve a language model from a YAML recipe, measure it, and tune it to a latency target.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
bench = typer.Typer(help="Measure a server.", no_args_is_help=True)
app.add_typer(bench, name="bench")

RecipeArguments = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[RECIPE] [KEY=VALUE]...",
        help="A file, a built-in recipe or a model, then overrides such as scheduler.max_num_seqs=8. "
        "The default is ./recipe.yaml, else the only running deployment's recipe, else smollm2.",
        show_default=False,
    ),
]
JsonFlag = Annotated[bool, typer.Option("--json", help="Print only JSON on stdout.")]
SeedOption = Annotated[int, typer.Option(min=0, max=2**31, help="Seeds the arrival times. Prompts are always fresh.")]


def _seconds(flag: str, text: str) -> float:
    from tune.tuner.recipe.slo import parse_duration_s

    try:
        return parse_duration_s(text)
    except ValueError as error:
        raise ConfigError(f"{flag} {text}: {error}") from None


@app.command()
def up(arguments: RecipeArguments = None) -> None:
    """Start the engine and an OpenAI-compatible server, until Ctrl-C."""
    started = time.monotonic()
    from tune.tuner.deploy import registry, supervisor
    from tune.tuner.recipe import files
    from tune.tuner.report.deployment import show_ready, show_recipe

    loaded = files.load(arguments or [])
    show_recipe(loaded)
    with (
        contextlib.suppress(KeyboardInterrupt),
        supervisor.deploy(loaded.recipe, say) as deployment,
        registry.registered(deployment.url, files.dump(loaded.recipe)),
    ):
        show_ready(deployment, time.monotonic() - started)
        deployment.watch()
    say("Stopped.")


@app.command()
def chat(
    question: Annotated[
        str | None, typer.Argument(help="Ask just this. Without it, each line of the input is a turn.")
    ] = None,
    system: Annotated[str | None, typer.Option(metavar="TEXT", help="The system message.")] = None,
    temperature: Annotated[float | None, typer.Option(help="0 is greedy.", show_default="the model's")] = None,
    max_tokens: Annotated[int | None, typer.Option(min=1, help="The longest answer.")] = None,
    seed: Annotated[int | None, typer.Option(help="Makes the answers repeatable.")] = None,
    base_url: Annotated[str | None, typer.Option(metavar="URL", help="The default is the running deployment.")] = None,
) -> None:
    """Talk to the running deployment."""
    from tune.tuner.chat import Chat, find_server

    session = Chat(find_server(base_url), system, {"temperature": temperature, "max_tokens": max_tokens, "seed": seed})
    if question is None:
        session.converse()
    else:
        session.ask(question)


@bench.command()
def serve(
    arguments: RecipeArguments = None,
    qps: Annotated[float, typer.Option(help="Requests a second, on average; inf sends all at once.")] = 10,
    burstiness: Annotated[
        float | None, typer.Option(help="1 is Poisson, less is burstier. The default is the recipe's.")
    ] = None,
    num_prompts: Annotated[int | None, typer.Option(min=1, help="Send this many, instead of for a time.")] = None,
    duration: Annotated[str | None, typer.Option(metavar="TIME", help="How long to send.", show_default="30s")] = None,
    drain: Annotated[str, typer.Option(metavar="TIME", help="How long to wait after the last send.")] = "30s",
    base_url: Annotated[
        str | None,
        typer.Option(
            metavar="URL", help="The default is the recipe's running deployment, else one started for the run."
        ),
    ] = None,
    seed: SeedOption = 0,
    json: JsonFlag = False,
) -> None:
    """Send the recipe's workload at a fixed rate, and report latency and throughput."""
    from tune.tuner.bench.serve import Load, measure, server_for
    from tune.tuner.recipe import files
    from tune.tuner.report.bench import show_summary
    from tune.tuner.report.deployment import show_recipe

    loaded = files.load([*(arguments or []), *([] if burstiness is None else [f"workload.burstiness={burstiness}"])])
    recipe = loaded.recipe
    duration_s = None if duration is None else _seconds("--duration", duration)
    load = Load(qps, num_prompts, duration_s, _seconds("--drain", drain), seed)
    arrivals = load.arrivals(recipe.workload.burstiness)
    show_recipe(loaded)
    with server_for(recipe, base_url, say) as target:
        say(f"Sending {len(arrivals)} requests over {arrivals[-1]:.0f} s")
        with progress_bar("Requests", len(arrivals)) as tick:
            summary = measure(target, recipe, arrivals, load.drain_s, tick)
    if json:
        print_json(summary.to_json() | {"model_id": target.model, "request_rate": qps, **recipe.workload.model_dump()})
    else:
        show_summary(summary, recipe.slos)
    if not summary.completed:
        raise typer.Exit(FAILED)


@app.command()
def search(
    arguments: RecipeArguments = None,
    slo: Annotated[
        list[str] | None,
        typer.Option(
            metavar="STAT_METRIC=TIME", help="A target such as p99_e2e=500ms; repeatable. Replaces the recipe's."
        ),
    ] = None,
    budget: Annotated[str, typer.Option(metavar="TIME", help="How long the search may take.")] = "5m",
    out: Annotated[
        Path | None, typer.Option(help="Where the tuned recipe goes.", show_default="NAME.tuned.yaml")
    ] = None,
    seed: SeedOption = 0,
    json: JsonFlag = False,
) -> None:
    """Find the settings that carry the most traffic within the SLOs, and write them as a recipe."""
    from tune.engine.models import hub
    from tune.tuner.deploy import registry
    from tune.tuner.recipe import files
    from tune.tuner.report.deployment import show_recipe
    from tune.tuner.report.search import SearchProgress, show_outcome
    from tune.tuner.search import job
    from tune.tuner.search.study import Search

    loaded = files.load(arguments or [])
    recipe, budget_s = job.with_slos(loaded.recipe, slo or []), _seconds("--budget", budget)
    out = job.output_path(loaded, out)
    show_recipe(loaded)
    say(f"Goal: the highest rate with {', '.join(map(str, recipe.slos))}, within {budget}")
    for deployment in registry.running():
        say(
            f"The search starts its own servers. Traffic to {deployment.url} meanwhile will lower the result.", "yellow"
        )
    hub.locate(recipe.model)  # a download is not charged to the budget
    outcome = Search(recipe, budget_s, seed, SearchProgress()).run()
    commands = job.write_result(recipe, outcome, out)
    show_outcome(recipe, outcome, out, commands, stderr=json)
    if json:
        print_json(job.to_json(outcome, out, commands))
    code = {"met": 0, "missed": SLO_MISSED, "inconclusive": INCONCLUSIVE}[outcome.verdict]
    raise typer.Exit(INTERRUPTED if outcome.interrupted else FAILED if outcome.error else code)


def main() -> None:
    for number in (signal.SIGINT, signal.SIGTERM):  # so that both unwind through every clean-up
        signal.signal(number, signal.default_int_handler)
    # Each stream is a socket, in this process or in the server that inherits the limit.
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 65536) if hard > 0 else 10240), hard))
    try:
        app(prog_name="tune")
    except (ConfigError, EngineError) as error:
        from tune.engine.models.hub import ModelUnavailable
        from tune.tuner.report.deployment import WAYS_WITHOUT_ACCESS

        say(f"error: {error}", "red")
        if isinstance(error, ModelUnavailable):
            say(WAYS_WITHOUT_ACCESS)
        sys.exit(BAD_INPUT if isinstance(error, ConfigError) else FAILED)


if __name__ == "__main__":
    main()
