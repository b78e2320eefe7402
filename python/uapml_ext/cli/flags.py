"""Command-line flags that derive from settings."""

import inspect
import json
from collections.abc import Callable, Mapping
from typing import Annotated, Any

import typer

from uapml_ext.errors import UapmlError
from uapml_ext.settings import Settings, Spec

Command = Callable[..., None]


def with_flags(settings: type[Settings]) -> Callable[[Command], Command]:
    """Give a command one flag for each setting, to arrive in its `**flags`.

    A flag that is not given arrives as None, so that a recipe or a resumed run can decide.
    """

    def decorate(command: Command) -> Command:
        signature = inspect.signature(command)
        own = [p for p in signature.parameters.values() if p.kind is not p.VAR_KEYWORD]
        derived = [_parameter(spec) for spec in settings.specs().values()]
        command.__signature__ = signature.replace(parameters=own + derived)  # type: ignore[attr-defined]
        command.__annotations__ = {p.name: p.annotation for p in own + derived}
        return command

    return decorate


def given_settings(flags: Mapping[str, Any], assignments: list[str] | None) -> dict[str, Any]:
    """The flags that were given, together with each `--set NAME=VALUE`."""
    given = {name: value for name, value in flags.items() if value is not None}
    for assignment in assignments or []:
        name, equals, text = assignment.partition("=")
        name = name.strip().replace("-", "_")
        if not equals:
            raise UapmlError(f"--set {assignment} has no value; write --set NAME=VALUE")
        if name in given:
            raise UapmlError(f"{name} is given twice; keep one")
        if name in ("data", "out", "run", "resume", "device", "graph", "progress"):
            raise UapmlError(f"{name} is not a setting of a method; see --help")
        try:
            given[name] = json.loads(text)
        except ValueError:
            given[name] = text
    return given


def _parameter(spec: Spec) -> inspect.Parameter:
    option = typer.Option(
        help=spec.help + ("" if spec.default is None else f" Default: {spec.default}."),
        metavar="|".join(spec.choices) or None,
        show_default=False,
    )
    annotation = Annotated[spec.kind | None, option]  # type: ignore[name-defined]
    return inspect.Parameter(
        spec.name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation
    )
