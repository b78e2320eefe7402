"""The errors that a user can put right. Each message names the cause and the remedy."""


class UapmlError(ValueError):
    """Bad settings, data or saved files. The command line prints it without a traceback."""


class DivergedError(UapmlError):
    """Training stopped because the loss or the weights were no longer finite."""
