"""The errors that users meet. Each message names the cause and, where there is one, the cure."""


class CalibError(Exception):
    """The root of this package's errors. The command line prints it and exits with status 1."""

    exit_status = 1


class InputError(CalibError):
    """A file or argument that cannot be used."""

    exit_status = 2
