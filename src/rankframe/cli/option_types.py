"""Option types that several commands use, and groups of options as dataclasses."""

import inspect
from collections.abc import Callable
from dataclasses import is_dataclass
from enum import StrEnum
from functools import wraps
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.models import OptionInfo


def create_option(flag: str, metavar: str, help_text: str) -> OptionInfo:
    """Create an option whose help does not show its default value."""
    return typer.Option(flag, metavar=metavar, help=help_text, show_default=False)


class DuplicateAggregation(StrEnum):
    SUM = "sum"
    MEAN = "mean"
    MAX = "max"


# Typer does not resolve aliases that are defined by the `type` statement.
RepeatedStrings = list[str] | None
OutputPathOption = Annotated[Path, create_option("--out", "DIR", "The output directory.")]
SeedOption = Annotated[int, typer.Option(min=0, metavar="N", help="The random seed.")]
TitleOption = Annotated[str | None, create_option("--title", "TEXT", "The title of the report.")]


def get_enum_value(member: StrEnum | None) -> Any:
    """Convert the value of an optional choice to the plain string that the library takes."""
    return None if member is None else member.value


def expand_option_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Present each dataclass parameter of a command to Typer as one option per field.

    The command receives an instance of the dataclass.
    """
    parameters: list[inspect.Parameter] = []
    groups: dict[str, Any] = {}
    for name, parameter in inspect.signature(command, eval_str=True).parameters.items():
        if is_dataclass(parameter.annotation):
            groups[name] = parameter.annotation
            parameters += inspect.signature(groups[name], eval_str=True).parameters.values()
        else:
            parameters.append(parameter)

    @wraps(command)
    def run_command(**arguments: Any) -> None:
        for name, group in groups.items():
            values = {field: arguments.pop(field) for field in inspect.signature(group).parameters}
            arguments[name] = group(**values)
        command(**arguments)

    # Only keyword-only parameters may mix required and optional ones in any order.
    parameters = [parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in parameters]
    run_command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run_command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run_command
