"""The one error that the command line shows without a traceback."""


class UserError(Exception):
    """A mistake that the user can correct. The message names the cause and the fix."""
