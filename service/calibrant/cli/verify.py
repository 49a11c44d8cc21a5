"""`calibrant verify`"""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, get_args

from calibrant.artifacts.out_folder import MANIFEST_NAME, checked, parse_manifest
from calibrant.catalog import EngineQuery, Verification, choose_engine, choose_parts
from calibrant.cli import extras
from calibrant.cli.remote import add_server_option
from calibrant.cli.terminal import plain, print_json, say
from calibrant.client import ApiError, Client
from calibrant.hardware import deployer
from calibrant.hardware.gpu_names import card_of
from calibrant.hardware.targets import Precision, Runtime
from calibrant.store.index import entry_of
from calibrant.system.settings import Settings

if TYPE_CHECKING:
    from calibrant.catalog import PublishedEngine
    from calibrant.manifest import Manifest
    from calibrant.runtime.device import Device


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME[@ALIAS]", help="or NAME@JOB, or a folder of a job's files")
    parser.add_argument("--engine", type=Path, metavar="FILE", help="run this in place of the published one")
    parser.add_argument("--part", help="of a model of several graphs")
    parser.add_argument("--device", type=int, default=0, metavar="N", help="the GPU's number (0)")
    parser.add_argument("--runtime", type=str.lower, choices=get_args(Runtime))
    parser.add_argument("--precision", type=str.lower, choices=get_args(Precision))
    parser.add_argument("--no-fp16", action="store_true", help="do not time it against an FP16 engine")
    parser.add_argument("--no-record", action="store_true", help="do not tell the server of the result")
    add_server_option(parser)


def run(args: argparse.Namespace) -> int:
    try:
        from calibrant.runtime.device import Device

        proofs = extras.load("calibrant_workers.engines.proof")
    except ImportError as error:
        raise deployer.lacking(error) from None
    device, is_local = Device(args.device), Path(args.name, MANIFEST_NAME).is_file()
    with Client(args.url) as client:
        manifest, chosen, read = (
            _from_folder(args, device) if is_local else _from_server(client, args, device)
        )
        engine = next(each for each in manifest.engines if each.path == chosen.path)
        say(f"verifying {args.engine or chosen.kind} as job {manifest.job} on this {device}")
        library, plugin_dir = proofs.Library(chosen.runtime), Settings.load().plugin_dir
        plan = args.engine.read_bytes() if args.engine else read(chosen.path)
        result = proofs.Proof(manifest, engine, read, library, device, plugin_dir).run(
            plan, against_fp16=not args.no_fp16
        )
        is_wanted = not (is_local or args.no_record) and result.sha256 == chosen.sha256
        recorded = _record(client, manifest.name, result) if is_wanted else None
    _show(recorded or result, bool(recorded), as_json=args.json)
    return 0 if result.passed else 1


Found = tuple["Manifest", "PublishedEngine", Callable[[str], bytes]]


def _from_server(client: Client, args: argparse.Namespace, device: "Device") -> Found:
    from calibrant.runtime.published import find_published

    _, chosen = find_published(client, args.name, device, args.runtime, args.precision, args.part)
    manifest = (job := client.job(chosen.job)).manifest()
    return manifest, chosen, lambda path: job.read(path, manifest.file(path))


def _from_folder(args: argparse.Namespace, device: "Device") -> Found:
    from calibrant.runtime.library import usable_runtimes

    manifest = parse_manifest(Path(args.name, MANIFEST_NAME).read_bytes())
    entry = entry_of(manifest)
    usable = [each for each in usable_runtimes() if any(each == own.runtime for own in entry.engines)]
    query = EngineQuery(
        capability=device.capability,
        card=card_of(device.name),
        runtime=args.runtime or next(iter(usable), None),
        precision=args.precision,
    )

    def read(path: str) -> bytes:
        return b"".join(checked([Path(args.name, path).read_bytes()], manifest.file(path)))

    chosen = choose_engine(args.name, [entry], query)
    return manifest, choose_parts(chosen, entry, args.part)[0] if chosen.part or args.part else chosen, read


def _record(client: Client, name: str, result: Verification) -> Verification | None:
    try:
        return client.record_verification(name, result)
    except ApiError as error:
        say(f"the result is not recorded: {error}")
        return None


def _show(result: Verification, is_recorded: bool, *, as_json: bool) -> None:
    if as_json:
        print_json(result.model_dump(mode="json") | {"recorded": is_recorded})
    else:
        print(plain(f"{result}{', recorded' * is_recorded}"))
    if result.no_speedup_because:
        say(f"not timed against FP16: {result.no_speedup_because}")
    if result.passed and not result.samples:
        say("warning: it ran, but the job has no reference sample to compare it on [profile_not_gated]")
    if not result.passed:
        say(f"error: {'; '.join(result.misses)} [verification_failed]")
