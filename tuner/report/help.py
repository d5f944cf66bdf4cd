"""How a command's --help looks."""

from typing import Any

from typer.core import TyperCommand


class PlainHelp(TyperCommand):
    """Rich's tables cut long flags short, and Typer would put brackets around a metavar that has its own."""

    def format_help(self, ctx: Any, formatter: Any) -> None:
        self.rich_markup_mode = None
        super().format_help(ctx, formatter)

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        arguments = (each for each in self.params if each.param_type_name == "argument")
        return ["[OPTIONS]", *(each.metavar or " ".join(each.get_usage_pieces(ctx)) for each in arguments)]
