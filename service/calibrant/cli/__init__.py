"""The command line. A command is a module here with `configure(parser)` and `run(args) -> int`."""

import sys
from collections.abc import Sequence

_INTERRUPTED = 130


def main(argv: Sequence[str] | None = None) -> int:
    try:
        # Imported here, since a Ctrl-C can come during the imports too.
        from calibrant.cli.frame import run_command

        return run_command(list(sys.argv[1:] if argv is None else argv))
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return _INTERRUPTED
