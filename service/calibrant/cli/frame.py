"""Choosing the command, and turning its failures into one line and an exit status."""

import argparse
import difflib
import importlib
import io
import os
import sys
from types import ModuleType
from typing import NoReturn

from calibrant import __version__
from calibrant.cli.extras import missing_extra
from calibrant.cli.terminal import print_json, say
from calibrant.errors import CalibrantError, SpecError

# Only the chosen command's module is imported, so that each starts quickly.
COMMANDS = {
    "run": "Calibrate a model and build its engines on this machine",
    "demo": "Run a real model from start to finish",
    "check": "Say what would be quantized in a model, and what TensorRT would refuse",
    "submit": "Send a job to a server, uploading its local files",
    "status": "Show a job, or list jobs",
    "logs": "Print a job's events",
    "cancel": "Stop a job",
    "download": "Fetch the engine that fits a GPU, or any of a job's files",
    "verify": "Run an engine on this machine's GPU, hold it to its job's limits, and time it",
    "promote": "Point a model's alias at a job",
    "rebuild": "Add or drop an alias's targets, or build them with another version",
    "rollback": "Point an alias back at the job that it named before",
    "withdraw": "Stop offering a job's engines to deployers",
    "unalias": "Remove an alias",
    "history": "Show who promoted, rolled back or withdrew what, and when",
    "compare": "Show how ranges and quality moved between two jobs",
    "serve": "Serve the HTTP API and the console",
    "worker": "Take tasks from the queues",
    "gc": "Remove old job records, uploads and cached statistics",
    "doctor": "Check Redis, the store and the GPU, then build a small engine",
}
FAILED, WRONG_USAGE, PIPE_CLOSED = 1, 2, 141


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise SpecError("invalid_arguments", f"{message}; see `{self.prog} --help`")


def run_command(arguments: list[str]) -> int:
    as_json = "--json" in arguments
    _replace_closed_streams()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        status = _dispatch(arguments)
        sys.stdout.flush()
    except CalibrantError as error:
        return _report(error, as_json)
    except BrokenPipeError:
        # Or Python complains once more when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return PIPE_CLOSED
    except OSError as error:
        cause = f"{error.filename}: {error.strerror}" if error.filename else str(error)
        return _report(CalibrantError("system_error", cause), as_json)
    return status


def _replace_closed_streams() -> None:
    """A caller may close these rather than redirect them. In this order, each gets its number back."""
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            descriptor = os.open(os.devnull, os.O_RDWR)
            os.set_inheritable(descriptor, True)
            setattr(sys, name, os.fdopen(descriptor, mode, errors="backslashreplace", closefd=False))


def _dispatch(arguments: list[str]) -> int:
    if arguments[:1] == ["--json"]:
        arguments = [*arguments[1:], "--json"]
    command = arguments[0] if arguments else ""
    if command in ("", "help"):
        _parser(command).print_help(sys.stdout if command else sys.stderr)
        return 0 if command else WRONG_USAGE
    try:
        args = parse_arguments(command, arguments[1:])
        return int(_module(command).run(args))
    except ModuleNotFoundError as error:
        raise missing_extra(command, error.name) from None


def _module(command: str) -> ModuleType:
    return importlib.import_module(f"calibrant.cli.{command}")


def _parser(command: str) -> argparse.ArgumentParser:
    about = "Checked, reduced-precision TensorRT engines from an ONNX model and sample data."
    parser = _Parser(prog="calibrant", description=about, allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"calibrant {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND")
    for name, summary in COMMANDS.items():
        own = commands.add_parser(name, help=summary, description=f"{summary}.", allow_abbrev=False)
        if name == command:
            _module(command).configure(own)
            own.add_argument("--json", action="store_true", help="print the result as JSON")
            own.set_defaults(known_flags=list(own._option_string_actions))
    return parser


def parse_arguments(command: str, arguments: list[str]) -> argparse.Namespace:
    if command not in (*COMMANDS, "-h", "--help", "--version"):
        raise SpecError(
            "invalid_arguments", f'unknown command "{command}"{_suggest(command, list(COMMANDS))}'
        )
    args, unknown = _parser(command).parse_known_args([command, *arguments])
    if flag := next((word.partition("=")[0] for word in unknown if word.startswith("-")), None):
        raise SpecError("invalid_arguments", f"unknown option {flag}{_suggest(flag, args.known_flags)}")
    if unknown:
        raise SpecError(
            "invalid_arguments", f'unexpected argument "{unknown[0]}"; see `calibrant {command} --help`'
        )
    return args


def _suggest(word: str, choices: list[str]) -> str:
    close = difflib.get_close_matches(word, choices, n=1)
    return f"; did you mean {close[0]}?" if close else "; see --help"


def _report(error: CalibrantError, as_json: bool) -> int:
    say(f"error: {error.message} [{error.code}]")
    if as_json:
        print_json({"error": error.problem})
    return WRONG_USAGE if isinstance(error, SpecError) else FAILED
