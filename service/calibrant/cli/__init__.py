"""The command line. A command is a module here with `configure(parser)` and `run(args) -> int`."""

from calibrant.cli.frame import main

__all__ = ["main"]
