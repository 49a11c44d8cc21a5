"""`calibrant download`"""

import argparse
import hashlib
import os
from datetime import datetime
from pathlib import Path, PurePosixPath
from typing import get_args

from calibrant.artifacts.figures import headline
from calibrant.artifacts.out_folder import MANIFEST_NAME, parse_manifest, save_file
from calibrant.catalog import ALL_PARTS, PublishedEngine, Version
from calibrant.cli.remote import add_server_option
from calibrant.cli.terminal import (
    format_labels,
    format_size,
    format_table,
    format_time,
    plain,
    print_json,
    say,
)
from calibrant.client import Client, JobHandle
from calibrant.errors import SpecError
from calibrant.hardware import deployer
from calibrant.hardware.gpu_names import parse_gpu
from calibrant.hardware.targets import Precision, Runtime
from calibrant.manifest import ManifestFile
from calibrant.spec.job_ids import ISSUED_JOB_ID
from calibrant.spec.names import split_reference

_WANTED = ("runtime", "version", "os", "architecture", "precision")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", nargs="?", metavar="NAME[@ALIAS]", help="without an alias, the newest job")
    parser.add_argument("--gpu", help="such as t4; without it, this machine's GPU, runtime and system")
    parser.add_argument("--runtime", type=str.lower, choices=get_args(Runtime))
    parser.add_argument("--version", help="the runtime's version, or its first numbers, such as 10.4")
    parser.add_argument("--os", help="such as linux")
    parser.add_argument("--architecture", help="such as x86_64")
    parser.add_argument("--precision", type=str.lower, choices=get_args(Precision))
    parser.add_argument("--part", help="of a model of several graphs; by default all, into a folder")
    parser.add_argument("--alias", help="in place of @ALIAS")
    parser.add_argument("--job", metavar="JOB", help="this job's engine or, without a NAME, all of its files")
    files = parser.add_mutually_exclusive_group()
    files.add_argument(
        "--all-files", action="store_true", help="all of the job's files, in place of one engine"
    )
    files.add_argument("--file", metavar="PATH", help="one of them, or a folder of them such as triton")
    parser.add_argument("--list", action="store_true", help="list what is published, and fetch nothing")
    parser.add_argument(
        "-o",
        "--out",
        "--output",
        metavar="PATH",
        help="a file or a folder (./NAME.plan, or ./NAME/ or ./JOB/ for several files)",
    )
    add_server_option(parser)


def run(args: argparse.Namespace) -> int:
    with Client(args.url) as client:
        if args.list:
            _list(client, args)
        elif args.job and not args.name and args.alias is None:
            _fetch_files(job := client.job(args.job), job.id, args)
        elif args.name and ISSUED_JOB_ID.fullmatch(args.name) and not args.gpu:
            _fetch_files(client.job(args.name), args.name, args)
        elif args.name and (args.all_files or args.file):
            job = client.find_job(args.name, alias=args.alias, job=args.job)
            _fetch_files(job, args.name.partition("@")[0], args)
        elif args.name:
            _fetch_engine(client, args.name, args)
        else:
            raise SpecError(
                "invalid_arguments", "give a model's NAME or --job JOB; --list shows what there is"
            )
    return 0


def _fetch_engine(client: Client, name: str, args: argparse.Namespace) -> None:
    wanted = {field: value for field in _WANTED if (value := getattr(args, field))}
    name, alias, job = split_reference(name, args.alias, args.job)
    gpu = args.gpu or deployer.local_gpu()
    parse_gpu(gpu)
    wanted = wanted if args.gpu else deployer.complete(wanted)
    engine = client.find_engine(name, gpu, alias=alias, job=job, part=args.part or ALL_PARTS, **wanted)
    if engine.parts:
        changed = client.save_parts(engine, path := Path(args.out or name))
    else:
        changed = client.save_engine(engine, path := _file_path(args.out, f"{engine.part or name}.plan"))
    if engine.withdrawn:
        say(f"warning: job {engine.job} is withdrawn; `calibrant history {name}` says why")
    if args.json:
        print_json(engine.model_dump() | {"out": str(path.absolute()), "changed": changed})
    else:
        for each in engine.parts or [engine]:
            facts = [each.kind, format_size(each.size), "executed" if each.executed else "not executed"]
            print(plain(", ".join([*facts, f"from job {each.job}", *["already up to date"] * (not changed)])))
        print(plain(str(path)))


def _fetch_files(job: JobHandle, folder: str, args: argparse.Namespace) -> None:
    manifest, under = parse_manifest(content := job.read(MANIFEST_NAME)), args.file or ""
    itself = ManifestFile(path=MANIFEST_NAME, sha256=hashlib.sha256(content).hexdigest(), size=len(content))
    files = [itself] if under == MANIFEST_NAME else manifest.files_under(under)
    if [file.path for file in files] == [under]:
        out = _file_path(args.out, PurePosixPath(under).name)
        save_file(job.stream(under), files[0], out)
    else:
        manifest = job.download(out := Path(args.out or folder), under)
    if args.json:
        print_json({"manifest": manifest, "out": str(out.absolute())})
    else:
        print(plain(f"{under or f'{len(files) + 1} files'} of job {manifest.job} ({manifest.state})\n{out}"))


def _file_path(out: str | None, name: str) -> Path:
    is_folder = not out or Path(out).is_dir() or out.endswith(("/", os.sep))
    return Path(out or ".", name if is_folder else "")


def _list(client: Client, args: argparse.Namespace) -> None:
    if args.name:
        name, alias, job = split_reference(args.name, args.alias, args.job)
        versions = [v for v in client.versions(name) if job in (None, v.job) and alias in (None, *v.aliases)]
    else:
        versions = [model.latest for model in client.models()]
    rows = [
        [*(cell * (number == 0) for cell in _version_cells(version)), *_engine_cells(version, engine)]
        for version in versions
        for number, engine in enumerate(version.engines)
    ]
    if args.json:
        print_json({"published": versions})
    else:
        heading = [
            "NAME",
            "JOB",
            "ALIASES",
            "SUBMITTED",
            "BY",
            "QUALITY",
            "LABELS",
            "GPU",
            "SPEED-UP",
            "VERIFIED",
            "ENGINE",
        ]
        print(format_table([heading, *rows]) if rows else "nothing has been published")


def _version_cells(version: Version) -> list[str]:
    figures = headline(version.quality) if version.quality else []
    return [
        version.name,
        version.job,
        "(withdrawn)" if version.withdrawn else ",".join(version.aliases),
        format_time(version.submitted_at or datetime.fromisoformat(version.created_at)),
        version.submitted_by or "",
        ", ".join(each.shown + f" {each.title}" * (each.unit == "%") for each in figures) or "not measured",
        format_labels(version.labels),
    ]


def _engine_cells(version: Version, engine: PublishedEngine) -> list[str]:
    speedup = engine.speedup or {}
    cards = [f"{'' if each.passed else 'FAILED on '}{each.gpu}" for each in version.verdicts(engine)]
    return [
        engine.gpu,
        f"{speedup['value']:.2f} {speedup['basis']}" if speedup.get("value") else "",
        ", ".join(cards) or ("when built" if engine.executed else "no"),
        engine.kind,
    ]
