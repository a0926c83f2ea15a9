"""The argument parsing that benchmarks and studies share."""

from typing import Annotated

import typer

JsonFlag = Annotated[bool, typer.Option("--json", help="Print JSON instead of the table.")]


def make_app() -> typer.Typer:
    """Returns an application that leaves surplus arguments to `collect_only_values`."""
    settings = {"help_option_names": ["-h", "--help"], "allow_extra_args": True, "max_content_width": 120}
    return typer.Typer(
        add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False, context_settings=settings
    )


def collect_only_values(context: typer.Context, first_value: str | None) -> list[str]:
    """Returns all values of `--only A B ...`. Typer has no variadic option, and parses only the first."""
    if first_value is None and context.args:
        raise typer.BadParameter(f"unexpected arguments: {' '.join(context.args)}")
    return [] if first_value is None else [first_value, *context.args]
