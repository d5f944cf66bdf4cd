"""How a command's --help looks, and what it says to a setting that was typed as a flag."""

import itertools
from typing import Any

from typer.core import TyperCommand

from tune.engine.errors import ConfigError


class PlainHelp(TyperCommand):
    """A Typer command with plain-text help, which also recognises a setting that was typed as a flag.

    Rich's tables would cut long flags short, and Typer would put brackets around a metavar that has its own.
    """

    def format_help(self, ctx: Any, formatter: Any) -> None:
        self.rich_markup_mode = None
        super().format_help(ctx, formatter)

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        arguments = (each for each in self.params if each.param_type_name == "argument")
        return ["[OPTIONS]", *(each.metavar or " ".join(each.get_usage_pieces(ctx)) for each in arguments)]

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        takes_settings = any("[KEY=VALUE]" in piece for piece in self.collect_usage_pieces(ctx))
        if takes_settings:
            self._refuse_settings_as_flags(ctx, args)
        return super().parse_args(ctx, args)

    def _refuse_settings_as_flags(self, ctx: Any, args: list[str]) -> None:
        own_flags = {name for each in self.get_params(ctx) for name in (*each.opts, *each.secondary_opts)}
        for word in itertools.takewhile(lambda word: word != "--", args):
            flag = word.partition("=")[0]
            if not flag.startswith("--") or flag in own_flags:
                continue
            if key := _setting_for(flag.removeprefix("--")):
                raise ConfigError(f"`{ctx.command_path}` has no {flag}; write the setting as {key}=VALUE")


def _setting_for(name: str) -> str | None:
    """Returns the dotted key that a flag means, whether it has the key's own name or vLLM's."""
    from tune.tuner.recipe.schema import declared_knobs
    from tune.tuner.recipe.vllm.flags import CARRIED

    keys = {flag: key for flag, (key, _) in CARRIED.items()} | {key.replace("_", "-"): key for key in declared_knobs()}
    return keys.get(name.replace("_", "-"))
