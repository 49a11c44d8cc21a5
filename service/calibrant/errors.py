"""Errors that reach users. Each has a stable code and a message that names the cause and the fix."""

from calibrant.record import Problem


class CalibrantError(Exception):
    """The root error. Raised in a stage, it ends the task without another attempt."""

    def __init__(self, code: str, message: str) -> None:
        self.code = code
        self.message = printable(message)
        super().__init__(code, self.message)

    def __str__(self) -> str:
        return self.message

    @property
    def problem(self) -> Problem:
        return Problem(code=self.code, message=self.message)


class SpecError(CalibrantError):
    """The command line or the spec is wrong: exit status 2, or a 4xx over HTTP."""


class TransientError(CalibrantError):
    """Another attempt may succeed."""


def printable(text: str) -> str:
    """A file name or an argument that is not UTF-8 holds surrogates, which JSON cannot carry."""
    return text.encode(errors="backslashreplace").decode()
