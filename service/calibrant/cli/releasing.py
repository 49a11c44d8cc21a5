"""What the commands that change a model's releases share."""

import argparse

from calibrant.cli.remote import add_server_option
from calibrant.cli.summary import describe_release
from calibrant.cli.terminal import plain, print_json, say
from calibrant.errors import SpecError
from calibrant.releases import Release
from calibrant.spec.names import DEFAULT_ALIAS, split_reference


def add_change_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--note", metavar="TEXT", help="why, for the history")
    add_server_option(parser)


def add_alias_argument(parser: argparse.ArgumentParser, default: str | None = DEFAULT_ALIAS) -> None:
    parser.add_argument("name", metavar="NAME[@ALIAS]", help="the model's name")
    parser.add_argument("--alias", help=f"in place of @ALIAS ({default or 'one of the two is needed'})")
    parser.set_defaults(default_alias=default)


def name_and_alias(args: argparse.Namespace) -> tuple[str, str]:
    name, alias, job = split_reference(args.name, args.alias, None)
    if job or not (alias := alias or args.default_alias):
        raise SpecError("invalid_arguments", f"name an alias, as in {name}@staging")
    return name, alias


def show_release(release: Release, as_json: bool) -> int:
    if as_json:
        print_json(release)
    else:
        print(plain(describe_release(release)))
    for warning in release.warnings:
        say(f"warning: {warning.message} [{warning.code}]")
    return 0
