"""The two kinds of failure that a user is told about, and their exit codes."""


class Refused(Exception):
    """The request was understood, but could not or must not be carried out."""

    exit_code = 1


class BadInput(Refused):
    """The request, or a file that it names, is wrong in itself."""

    exit_code = 2
