"""`calibrant check`: what planning makes of a model, with no server and no calibration."""

import argparse
import re
from typing import Any

from calibrant.cli.extras import load
from calibrant.cli.job_options import add_job_options, spec_from_args
from calibrant.cli.terminal import format_table, plain, print_json, say
from calibrant.spec import uris
from calibrant.system.settings import Settings

_MOST_TENSORS = 12


def configure(parser: argparse.ArgumentParser) -> None:
    add_job_options(parser)


def run(args: argparse.Namespace) -> int:
    spec = spec_from_args(args)
    settings = Settings.load().replace(allow_local_paths=True, allowed_sources=[uris.S3])
    findings = load("calibrant_workers.pipeline.check").check(spec, settings)
    if args.json:
        print_json(findings)
    else:
        print(plain("\n\n".join(_sections(findings))))
    if findings.error:
        say(f"error: {findings.error.message} [{findings.error.code}]")
    return 0 if findings.ok else 1


def _sections(found: Any) -> list[str]:
    tensors = [*_tensors("input", found.inputs), *_tensors("output", found.outputs)]
    converted = f", converted to {found.converted_opset}" if found.converted_opset != found.opset else ""
    tables = {
        "Would be quantized": [[layer.node, layer.op] for layer in found.quantized],
        "Stays in float": [[name, reason] for name, reason in found.float_layers.items()],
        "TensorRT will refuse": [[refusal.node, refusal.op, refusal.reason] for refusal in found.refused],
        "Not known from this check": [[each] for each in found.unknown],
    }
    sections = [f"Opset {found.opset}{converted}\n{format_table(tensors, '  ')}"]
    sections += [
        f"{title} ({len(rows)})\n{format_table(rows, '  ')}" for title, rows in tables.items() if rows
    ]
    closing = [*found.notes, *(f"warning: {warning.message} [{warning.code}]" for warning in found.warnings)]
    if found.already_quantized:
        closing.append("The model already has Q/DQ, so it would be built as it is.")
    else:
        closing.append(
            f"Layers: {len(found.quantized)} to quantize, {len(found.float_layers)} left in float."
        )
    if found.shards and not found.error:
        closing.append(f"Shards: {found.shards:,} found, and those tried fit the model.")
    if found.ok and not found.refused:
        closing.append("Nothing was found that TensorRT refuses.")
    return [*sections, "\n".join(closing)]


def _tensors(role: str, tensors: list[Any]) -> list[list[str]]:
    """Many that differ only in a number, as a decoder's caches do, share a row."""
    alike: dict[tuple[str, ...], list[Any]] = {}
    for each in tensors:
        name = re.sub(r"\d+", "#", each.name) if len(tensors) > _MOST_TENSORS else each.name
        alike.setdefault((name, each.dtype, each.shown_shape), []).append(each)
    return [
        [role, first.name + f" and {len(rest)} like it" * bool(rest), first.dtype, first.shown_shape]
        for first, *rest in alike.values()
    ]
