"""The flags that describe a job, shared by `run`, `submit` and `demo`. Flags override the spec file."""

import argparse
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from calibrant.cli.arguments import parse_pairs
from calibrant.errors import SpecError
from calibrant.spec import JobSpec
from calibrant.spec.documents import read_yaml
from calibrant.spec.files import read_spec_file, resolve_local_paths
from calibrant.spec.metrics import METRIC_SOURCES
from calibrant.spec.parsing import parse_spec
from calibrant.spec.shapes import profiles_from_flags

# A flag that sets a field has the field's path as its destination, after this mark.
_FIELD = "spec."


def add_job_options(parser: argparse.ArgumentParser, *, sources: bool = True) -> None:
    """Add the flags. Without `sources`, the command supplies the model and the data itself."""

    def field(flag: str, metavar: str | None, text: str, path: str | None = None, **options: Any) -> None:
        destination = _FIELD + (path or flag.removeprefix("--").replace("-", "_"))
        named: dict[str, Any] = {"metavar": metavar} if metavar else {"action": "store_const", "const": True}
        group.add_argument(flag, dest=destination, help=text, **named, **options)

    group = parser.add_argument_group("model and data")
    if sources:
        many = {"action": "extend", "nargs": "+"}
        group.add_argument(
            f"{_FIELD}model",
            nargs="?",
            metavar="MODEL",
            help="an ONNX file or its folder, s3://, hf:// or job://",
        )
        field("--data", "SHARDS", "calibration data: files, folders, globs or s3:// prefixes", **many)
        field("--eval-data", "SHARDS", "held-out data to measure quality on", **many)
        field("--calib", "CACHE", "take the scales from a TensorRT calibration cache")
        field("--label-key", "ARRAY", "the array or column that holds labels, or `folder`")
        field("--class-names", "FILE", "for labels that are words: one name a line, or a config.json")
        field("--tokenizer", "FILE", "a Hugging Face tokenizer.json, for text", "preprocess.tokenizer")
        field("--column", "NAME", "a table's column; twice for pairs", "preprocess.column", action="append")
        field("--sample-rate", "HZ", "what WAV and FLAC clips are resampled to", "preprocess.sample_rate")
        field("--preprocess", "FILE", "a Hugging Face preprocessor_config.json", "preprocess.config")
    field("--batch-size", "N", "samples in each forward pass")
    field("--max-bad-share", "SHARE", "fail past this share of unusable data (0.2)")
    field("--keep-outlier-shards", None, "keep shards whose values are far larger than the others'")

    group = parser.add_argument_group("quantization")
    field(
        "--precision",
        "int8|fp8|int4|fp16|fp32|auto",
        "auto is the fastest that passes the gate (int8, or fp16 where int8 is not worth having)",
    )
    field("--method", "auto|max|percentile:P|mse|entropy", "how ranges are chosen (auto)")
    field("--observe", "quantized|all", "which tensors get statistics (quantized)")
    field("--keep-float", "PATTERN", "leave matching layers in float; repeatable", action="append")
    field("--min-sqnr-db", "DB", "the least signal-to-noise ratio of any output", "quality.min_sqnr_db")
    field(
        "--min-agreement",
        "PERCENT",
        "the least top-1 agreement with the float model",
        "quality.min_agreement",
    )
    field("--min-accuracy", "PERCENT", "the least accuracy on labelled data", "quality.min_accuracy")
    group.add_argument(
        "--metric",
        action="append",
        default=[],
        metavar="TYPE[,FIELD=VALUE...]",
        help="a task metric, such as ctc,max_drop=0.5; repeatable",
    )
    field("--min-speedup", "FACTOR", "fail a target that gains less over FP16", "quality.min_speedup")
    field("--max-candidates", "N", "the most candidates that auto tries", "search.max_candidates")

    group = parser.add_argument_group("engines")
    field("--target", "GPU", "such as t4, rtx3080 or sm86; repeatable", "targets", action="append")
    field("--runtime", "tensorrt|tensorrt-rtx", "(the server's default)")
    for bound in ("min", "opt", "max"):
        group.add_argument(
            f"--{bound}-shapes",
            f"--{bound}Shapes",
            action="append",
            default=[],
            metavar="S",
            help="as for trtexec: x:1x3x224x224,y:1x8; repeat all three for more profiles" * (bound == "min"),
        )
    field("--context-length", "TOKENS", "the most that a decoder's engines take (the model's own)")
    field("--workspace-mib", "N", "scratch memory that a layer may use", "builder.workspace_mib")
    field(
        "--optimization-level", "0..5", "TensorRT's builder optimization level", "builder.optimization_level"
    )
    field(
        "--export",
        "trt-cache|ort-table|triton",
        "files for other tools; repeatable",
        "exports",
        action="append",
    )

    group.add_argument(
        "--no-reference",
        dest=f"{_FIELD}reference",
        action="store_const",
        const=False,
        help="publish no samples as reference.npz",
    )

    group = parser.add_argument_group("job")
    field("--name", "NAME", "what deployers ask for (from the model's file name)")
    group.add_argument("--label", action="append", default=[], metavar="KEY=VALUE", help="repeatable")
    field("--baseline", "ALIAS", "fail unless the job is as good as the one that this alias names")
    field("--max-baseline-drop", "POINTS", "how much worse it may be", "quality.max_baseline_drop")
    field("--promote", "ALIAS", "move this alias to the job if it succeeds")
    field("--webhook", "URL", "where to report the job's end")
    field("--deadline", "SECONDS", "fail the job if it has not ended by then (86400)", "deadline_seconds")
    group.add_argument("--spec", type=Path, metavar="FILE", help="a YAML or JSON spec, which flags override")
    group.add_argument(
        "--set",
        action="append",
        default=[],
        metavar="FIELD=VALUE",
        help="any field, such as quality.samples=64",
    )


def spec_from_args(args: argparse.Namespace, defaults: Mapping[str, Any] | None = None) -> JobSpec:
    """Return the spec, with its local paths made absolute and known to exist."""
    fields = dict(defaults or {}) | (read_spec_file(args.spec) if args.spec else {})
    given = {
        name.removeprefix(_FIELD): value
        for name, value in vars(args).items()
        if name.startswith(_FIELD) and value is not None
    }
    for name in ("data", "eval_data"):  # These take many values, and so swallow a MODEL that follows them.
        if (
            "model" not in given
            and len(given.get(name, [])) > 1
            and given[name][-1].lower().endswith(".onnx")
        ):
            *given[name], given["model"] = given[name]
    for path, value in given.items():
        _assign(fields, path.split("."), value)
    if args.min_shapes or args.opt_shapes or args.max_shapes:
        fields["profiles"] = profiles_from_flags(args.min_shapes, args.opt_shapes, args.max_shapes)
    if args.metric:
        _assign(fields, ["quality", "metrics"], [_read_metric(text) for text in args.metric])
    for key, value in parse_pairs("--label", args.label).items():
        _assign(fields, ["labels", key], value)
    for path, value in parse_pairs("--set", args.set).items():
        _assign(fields, path.split("."), _read_value(path, value))
    if not fields.get("model"):
        raise SpecError("invalid_arguments", "name a MODEL, or give a --spec that does")
    return resolve_local_paths(parse_spec(fields))


def _read_metric(text: str) -> dict[str, Any]:
    kind, *pairs = re.split(r",\s*(?=[\w.]+=)", text)
    metric: dict[str, Any] = {"type": kind}
    for path, value in parse_pairs("--metric", pairs).items():
        _assign(metric, path.split("."), value if path in METRIC_SOURCES else _read_value(path, value))
    return metric


def _read_value(path: str, text: str) -> Any:
    try:
        return read_yaml(text)
    except SpecError as error:
        raise SpecError(error.code, f"--set {path}: {error}") from None


def _assign(fields: dict[str, Any], path: list[str], value: Any) -> None:
    for name in path[:-1]:
        inner = fields.get(name) or {}
        if not isinstance(inner, dict):
            raise SpecError("invalid_spec", f"{'.'.join(path)} cannot be set, since {name} is not a mapping")
        fields[name] = dict(inner)
        fields = fields[name]
    fields[path[-1]] = value
