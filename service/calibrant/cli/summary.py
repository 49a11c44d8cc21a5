"""The closing summary of a job: its quality, engines and warnings, and where the files are."""

from pathlib import Path

from calibrant.artifacts.figures import baseline_facts, engine_facts, headline
from calibrant.artifacts.out_folder import manifest_in
from calibrant.cli.terminal import format_size, format_table, plain, print_json, say
from calibrant.jobs.records import Job
from calibrant.manifest import Manifest, QualityReport
from calibrant.releases import Release

_MOST_WARNINGS = 12
_MARGIN = 10


def show_result(job: Job, manifest: Manifest | None, out: Path | None, *, as_json: bool = False) -> int:
    """Print how a job ended, and return the exit status."""
    if as_json:
        print_json(result_document(job, manifest, out))
    else:
        print(f"\n{describe_result(job, manifest, out)}", flush=True)
    if fault := job.shortfall:
        say(f"error: {fault.message} [{fault.code}]")
    elif job.state == "cancelled":
        say(f"error: job {job.id} was cancelled")
    return 0 if job.state == "succeeded" and not fault else 1


def result_document(job: Job, manifest: Manifest | None, out: Path | None = None) -> dict[str, object]:
    saved = str(out.absolute()) if out and manifest else None
    return job.model_dump(mode="json") | {"manifest": manifest, "out": saved}


def describe_result(job: Job, manifest: Manifest | None, out: Path | None = None) -> str:
    took = f" in {(job.finished_at - job.created_at).total_seconds():.1f} s" if job.finished_at else ""
    outcome = {"partial": "succeeded for some targets only", "cancelled": "was cancelled"}.get(
        job.state, job.state
    )
    by = f", submitted by {job.submitted_by}" if job.submitted_by else ""
    sections = {"Job": [f"{job.name} ({job.id}) {outcome}{took}{by}"]}
    if manifest:
        reports = manifest.quality_by_precision.values() or [manifest.quality]
        sections["Quality"] = [line for report in reports for line in _quality(report)]
        for name, part in manifest.parts.items():
            own = (line for report in part.quality_by_precision.values() for line in _quality(report))
            sections["Quality"] += [f"{name} alone", *(f"  {line}" for line in own)]
        sections["Baseline"] = baseline_facts(manifest)
        sections["Engines"] = _engines(manifest)
        sections["Warnings"] = _warnings(manifest)
    if promotion := job.promotion:
        release = promotion.release
        sections["Release"] = [f"not promoted to {job.name}@{promotion.alias}"]
        if release:
            sections["Release"] = [describe_release(release), *(each.message for each in release.warnings)]
    sections["Files"] = _files(job, manifest, out)
    return "\n".join(
        f"{title * (number == 0):<{_MARGIN}}{plain(line)}"
        for title, lines in sections.items()
        for number, line in enumerate("\n".join(lines).splitlines())
    )


def describe_release(release: Release) -> str:
    alias, already = f"{release.name}@{release.alias}", "already " * (release.number is None)
    if release.alias is None:
        return f"job {release.job} is {already}{'withdrawn' if release.action == 'withdraw' else 'on offer'}"
    if release.job is None:
        return f"{alias} is removed; it named {release.previous}"
    before = f", in place of {release.previous}" if release.previous and not already else ""
    return f"{alias} {already}names {release.job}{before}"


def _quality(report: QualityReport) -> list[str]:
    lines = []
    if report.measured:
        figures = headline(report)
        samples = "held-out samples" if report.held_out else "calibration samples, not held out"
        samples += ", which also guided the search" * report.chosen_on_same_samples
        words = [f"{each.shown} {each.title}" for each in figures] + ["below the gate"] * (
            report.passed is False
        )
        lines.append(f"{report.precision}: {', '.join(words)} on {report.samples:,} {samples}")
        lines += [f"{each.title}: {each.details}" for each in figures if each.details]
    else:
        lines.append(f"{report.precision}: not measured" + (f" ({report.reason})" if report.reason else ""))
    if report.quantized_layers:
        lines.append(f"{report.quantized_layers} of {report.layers} weighted layers quantized")
    if report.method:
        lines.append(f"method: {report.method}")
    return lines


def _engines(manifest: Manifest) -> list[str]:
    sizes = {file.path: format_size(file.size) for file in manifest.files}
    rows = []
    for engine in manifest.engines:
        runtime = f"{engine.runtime} {engine.runtime_version or ''}"
        result = ["", "FAILED", ""]
        if engine.state == "succeeded" and engine.path:
            result = [sizes[engine.path], "executed" if engine.executed else "not executed", engine.path]
        rows.append(
            [engine.gpu, engine.target, *filter(None, [engine.part]), engine.precision, runtime, *result]
        )
    if not rows:
        return ["none" if manifest.error else "none: the job names no target"]
    unexecuted = any(engine.state == "succeeded" and not engine.executed for engine in manifest.engines)
    lines = []
    for engine, line in zip(manifest.engines, format_table(rows).splitlines(), strict=True):
        lines += [line, *(f"  {fact}" for fact in engine_facts(engine))]
    return [*lines, *["An engine is executed only by a worker that has its GPU."] * unexecuted]


def _warnings(manifest: Manifest) -> list[str]:
    lines = [f"{warning.message} [{warning.code}]" for warning in manifest.warnings[:_MOST_WARNINGS]]
    more = len(manifest.warnings) - _MOST_WARNINGS
    return [*lines, f"and {more} more in manifest.json"] if more > 0 else lines


def _files(job: Job, manifest: Manifest | None, out: Path | None) -> list[str]:
    if manifest is None:
        earlier = out and manifest_in(out)
        return [f"none; what is in {out} is from the earlier job {earlier.job}"] if earlier else []
    if out is None:
        return [f"calibrant download --job {job.id} --out DIR"]
    top = dict.fromkeys("".join(file.path.partition("/")[:2]) for file in manifest.files)
    return [str(out.absolute()), "  ".join(["manifest.json", *top])]
