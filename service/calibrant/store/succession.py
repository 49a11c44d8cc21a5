"""What stands in the way of an alias moving from one job to another, for those who pull it."""

from collections.abc import Iterator, Mapping
from typing import Any

from calibrant.artifacts.interface import changed_tensors, dropped_engines, narrowed_profiles, profiles_of
from calibrant.catalog import Version
from calibrant.errors import CalibrantError
from calibrant.manifest import Manifest
from calibrant.record import Problem
from calibrant.store.preprocessing import changed_preprocessing

COMPARISONS = "comparisons"  # In a provenance: by job, why this one is not shown to be as good, or null.
_SAFE_DB = 20
_CHANCE_DB = 1


def obstacles(before: Manifest, after: Manifest, *, served_before: bool) -> Iterator[Problem]:
    """A job that the alias has named before needs no proof of its quality."""
    old, new = before.provenance, after.provenance
    are_kin = bool({*lineage(before)} & {*lineage(after)})  # Then they have the same graphs.
    if not are_kin and (changed := "; ".join([*changed_tensors(old, new), *changed_preprocessing(old, new)])):
        yield Problem(code="interface_changed", message=f"it is not called as {before.job} is: {changed}")
    if dropped := ", ".join(dropped_engines(before, after)):
        yield Problem(code="targets_dropped", message=f"it has no engine for {dropped}")
    if narrowed := "; ".join(narrowed_profiles(profiles_of(before.engines), profiles_of(after.engines))):
        yield Problem(code="profiles_changed", message=narrowed)
    if not (served_before or are_kin) and (doubt := _doubt(before, after)):
        yield Problem(
            code="quality_unproven", message=f"it is not shown to be as good as {before.job}: {doubt}"
        )


def failures(version: Version) -> Iterator[Problem]:
    for engine in version.engines:
        for result in (each for each in version.verdicts(engine) if not each.passed):
            message = f"its engine for {engine.gpu} failed on {result.gpu}: {'; '.join(result.misses)[:500]}"
            yield Problem(code="verification_failed", message=message)


def require_proof(version: Version) -> None:
    """Each engine has to have passed on a GPU, when it was built or since."""
    if failed := "; ".join(each.message for each in failures(version)):
        raise CalibrantError("verification_failed", f"job {version.job} is not promoted, since {failed}")
    if waiting := [each.gpu for each in version.engines if not (each.executed or version.verdicts(each))]:
        raise CalibrantError(
            "not_verified",
            f"job {version.job} is not verified on {', '.join(dict.fromkeys(waiting))} yet; "
            f"on each such GPU, run `calibrant verify {version.name}@{version.job}` or a worker",
        )


def lineage(manifest: Manifest) -> list[str]:
    """The job, and those whose graphs it was built from."""
    known = manifest.provenance
    return [manifest.job, *known.get("from_jobs", filter(None, [known.get("from_job")]))]


def is_same_model(one: Mapping[str, Any], other: Mapping[str, Any]) -> bool:
    """By the provenance of two jobs."""
    models = [each.get("model") for each in (one, other)]
    files = [{file["sha256"] for file in (each, *each["external_data"])} for each in models if each]
    return len(files) == 2 and files[0] == files[1]


def _doubt(before: Manifest, after: Manifest) -> str | None:
    compared: dict[str, str | None] = after.provenance.get(COMPARISONS, {})
    if job := next((job for job in lineage(before) if job in compared), None):
        return compared[job]
    if is_same_model(before.provenance, after.provenance) and _is_faithful(after, before):
        return None
    return "they were not compared; submit it with eval_data, its labels and a baseline"


def _is_faithful(job: Manifest, beside: Manifest) -> bool:
    """Whether every graph that it built is near its float model, or as near as the other job's."""
    least_db = min(_SAFE_DB, (beside.quality.sqnr_db or _SAFE_DB) - _CHANCE_DB)
    built = {engine.precision for engine in job.engines if engine.path}
    for quality in (job.quality_by_precision.get(each, job.quality) for each in built):
        has_defaults = quality.limits is not None and quality.limits.source == "default"
        is_unquantized = quality.precision in ("fp16", "fp32") and not quality.measured
        if not (has_defaults or is_unquantized or (quality.sqnr_db or 0) >= least_db):
            return False
    return True
