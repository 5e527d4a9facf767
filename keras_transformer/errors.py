"""The error for a user's mistake."""


class UserError(ValueError):
    """Bad input. The message names the cause and the remedy; the command line prints it with no traceback."""
