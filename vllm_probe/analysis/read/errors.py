"""The errors that a command turns into a message and exit status 2."""

# The PATH that stands for standard input.
STDIN = "-"


def name_of(path: object) -> str:
    """What a message calls a PATH."""
    return "standard input" if str(path) == STDIN else str(path)


class InputError(Exception):
    """Input that cannot be used. The message names the cause and, if there is one, the cure."""


class NoRecordsError(InputError):
    """The input holds no record at all, as when a launch died before its first forward."""


class NotHeldError(InputError):
    """The raw rows of a moment are not there. Its rollups may be."""
