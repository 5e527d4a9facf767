"""How users hear of a mistake, or of a choice made for them."""


class UserError(ValueError):
    """Bad input. The message names the cause and the remedy; the command line prints it with no traceback."""


class Adapted(UserWarning):
    """The input did not fit a setting, and work goes on in the way that the message says."""
