"""The errors that a user can put right. Each message names the cause and the remedy."""

from collections.abc import Sequence

_NAMED_FAILURES = 10


class UapmlError(ValueError):
    """Bad settings, data or saved files. The command line prints it without a traceback."""


class DivergedError(UapmlError):
    """Training stopped because the loss or the weights were no longer finite."""


def unreadable(failures: Sequence[str], among: str) -> UapmlError:
    """One error for all the images that could not be read, naming the first few."""
    return UapmlError(
        f"cannot read {len(failures)} of {among}; remove or convert them:\n  "
        + "\n  ".join(failures[:_NAMED_FAILURES])
    )
