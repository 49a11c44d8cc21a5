"""`calibrant rebuild`"""

import argparse
import math
import sys
import time
from posixpath import dirname
from typing import Any, get_args

from calibrant.cli.remote import add_server_option, add_wait_options
from calibrant.cli.terminal import format_table, print_json, say
from calibrant.client import ApiError, Client, WaitTimeoutError
from calibrant.hardware.targets import Runtime, WantedPrecision
from calibrant.record import Problem
from calibrant.spec.rebuild import AliasRebuild

_CHANGES = ("add_targets", "drop_targets", "precision", "runtime", "version", "drop_versions", "promote")


def configure(parser: argparse.ArgumentParser) -> None:
    def repeatable(flag: str, metavar: str, text: str) -> None:
        field = f"{flag.removeprefix('--').replace('-', '_')}s"
        parser.add_argument(flag, dest=field, action="append", default=[], metavar=metavar, help=text)

    parser.add_argument("name", nargs="?", metavar="NAME[@ALIAS]", help="the alias is production by default")
    parser.add_argument("--all", action="store_true", help="every alias of every model")
    repeatable("--add-target", "GPU", "build for this GPU too; repeatable")
    repeatable("--drop-target", "GPU", "leave out its engines; repeatable")
    parser.add_argument(
        "--precision", type=str.lower, choices=get_args(WantedPrecision), help="of added targets"
    )
    parser.add_argument("--runtime", type=str.lower, choices=get_args(Runtime))
    parser.add_argument("--version", help="the runtime's, for the added targets or, with none, for all")
    repeatable("--drop-version", "VERSION", "leave out its engines, for each GPU that has another")
    parser.add_argument(
        "--promote", action="store_true", help="move each alias once all its targets are built"
    )
    parser.add_argument("--dry-run", action="store_true", help="only show the plan")
    parser.add_argument("--yes", action="store_true", help="do not ask on a terminal before rebuilding all")
    add_server_option(parser)
    add_wait_options(parser)


def run(args: argparse.Namespace) -> int:
    changes = {field: getattr(args, field) for field in _CHANGES}
    with Client(args.url) as client:
        plan = client.rebuild(args.name, all=args.all, dry_run=True, **changes)
        say(format_table([["ALIAS", "FROM", "BUILDS", "KEEPS", "DROPS"], *map(_cells, plan)]))
        for each in plan:
            for warning in each.warnings:
                say(f"warning: {_reference(each)}: {warning.message} [{warning.code}]")
        if not args.dry_run and _is_agreed(args, sum(each.changes for each in plan)):
            plan = [_start(client, each, changes) if each.changes else each for each in plan]
            if args.wait or args.timeout is not None:
                end = time.monotonic() + (math.inf if args.timeout is None else args.timeout)
                plan = [_finish(client, each, end) if each.job else each for each in plan]
    if args.json:
        print_json({"rebuilds": plan})
    elif started := [[_reference(each), each.job] for each in plan if each.job]:
        print(format_table(started))
    for each in plan:
        if each.error:
            say(f"error: {_reference(each)}: {each.error.message} [{each.error.code}]")
    return int(any(each.error for each in plan))


def _reference(rebuild: AliasRebuild) -> str:
    return "@".join(filter(None, [rebuild.name, rebuild.alias]))


def _cells(rebuild: AliasRebuild) -> list[str]:
    build = [" ".join(filter(None, [t.gpu, t.precision, t.runtime, t.version])) for t in rebuild.build]
    keep, drop = (
        {dirname(each.path): f"{each.gpu} {each.precision} {each.runtime_version}" for each in side}.values()
        for side in (rebuild.keep, rebuild.drop)
    )
    nothing = "(refused)" if rebuild.error else "nothing"
    return [
        _reference(rebuild),
        rebuild.from_job or "",
        ", ".join(build) or nothing,
        *map(", ".join, (keep, drop)),
    ]


def _is_agreed(args: argparse.Namespace, jobs: int) -> bool:
    if args.yes or not (jobs and args.all and sys.stdin.isatty()):
        return True
    say(f"start {jobs} job(s){', and move their aliases' * args.promote}? [y/N]")
    return sys.stdin.readline().strip().lower() in ("y", "yes")


def _start(client: Client, rebuild: AliasRebuild, changes: dict[str, Any]) -> AliasRebuild:
    """One request for each, so that only the aliases that were shown change."""
    try:
        return client.rebuild(_reference(rebuild), **changes)[0]
    except ApiError as error:
        if error.status is None:
            raise
        return rebuild.replace(error=error.problem)


def _finish(client: Client, rebuild: AliasRebuild, end: float) -> AliasRebuild:
    assert rebuild.job is not None
    handle = client.job(rebuild.job)
    for wait in handle.status().waiting_for:
        say(f"{_reference(rebuild)} waits for {wait.needs}")
    try:
        job = handle.wait(max(end - time.monotonic(), 0))
    except WaitTimeoutError as error:
        return rebuild.replace(error=error.problem.replace(message=f"job {handle.id} goes on"))
    is_promoted = bool(job.promotion and job.promotion.release)
    say(f"{_reference(rebuild)}: job {job.id} {job.state}{', and is promoted' * is_promoted}")
    stopped = (
        None if job.state == "succeeded" else Problem(code=job.state, message=f"the job was {job.state}")
    )
    return rebuild.replace(error=job.shortfall or stopped)
