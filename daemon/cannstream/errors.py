"""Errors as users see them."""


class CommandError(Exception):
    """The command cannot go on. The message is one line for the user."""


def describe(error: Exception) -> str:
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    return str(error) or type(error).__name__
