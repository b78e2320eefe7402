"""The `uapml` command. Each subcommand is one call of the Python interface."""

import sys

from uapml_ext.cli.commands import app
from uapml_ext.errors import UapmlError


def main(arguments: list[str] | None = None) -> None:
    try:
        app(arguments, prog_name="uapml")
    except (UapmlError, OSError, MemoryError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(1)
