"""How a command's --help looks, and what it says to a setting that was typed as a flag."""

import itertools
from typing import Any

from typer.core import TyperCommand

from tune.engine.errors import ConfigError


class PlainHelp(TyperCommand):
    """Rich's tables cut long flags short, and Typer would put brackets around a metavar that has its own."""

    def format_help(self, ctx: Any, formatter: Any) -> None:
        self.rich_markup_mode = None
        super().format_help(ctx, formatter)

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        arguments = (each for each in self.params if each.param_type_name == "argument")
        return ["[OPTIONS]", *(each.metavar or " ".join(each.get_usage_pieces(ctx)) for each in arguments)]

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        if any("[KEY=VALUE]" in piece for piece in self.collect_usage_pieces(ctx)):
            own = {name for each in self.get_params(ctx) for name in (*each.opts, *each.secondary_opts)}
            for word in itertools.takewhile("--".__ne__, args):
                flag = word.partition("=")[0]
                if flag.startswith("--") and flag not in own and (key := _setting_for(flag[2:])):
                    raise ConfigError(f"`{ctx.command_path}` has no {flag}; write the setting as {key}=VALUE")
        return super().parse_args(ctx, args)


def _setting_for(name: str) -> str | None:
    """The name is a setting's own, or vLLM's for it."""
    from tune.tuner.recipe.schema import declared_knobs
    from tune.tuner.recipe.vllm import CARRIED

    keys = {flag: key for flag, (key, _) in CARRIED.items()} | {key.replace("_", "-"): key for key in declared_knobs()}
    return keys.get(name.replace("_", "-"))
