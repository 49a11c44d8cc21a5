"""What a server checks and fills in before it records a job."""

from collections.abc import Callable

from calibrant.errors import SpecError
from calibrant.jobs.webhooks import check_webhook
from calibrant.spec import JobSpec, uris
from calibrant.spec.build import check_targets
from calibrant.spec.names import split_reference
from calibrant.spec.outlook import foresee
from calibrant.store.base import Store
from calibrant.store.published import read_manifest
from calibrant.store.registry import Registry, Visible
from calibrant.system.settings import Settings


def admit(
    spec: JobSpec, settings: Settings, store: Store, check_name: Callable[[str], None] = lambda name: None
) -> JobSpec:
    """Return the spec with its name and runtime settled, or refuse it.

    `check_name` is given the model that the job would publish, before anything is said of it.
    """
    if uris.names_alias(spec.model):
        spec = with_alias_resolved(spec, Registry(store), check_name)
    if max(len(spec.data), len(spec.eval_data)) > settings.max_shards:
        raise SpecError(
            "too_many_shards", f"a job may have {settings.max_shards:,} shards; pack them into larger ones"
        )
    for uri in spec.sources:
        uris.check_allowed(uri, settings)
    if spec.webhook:
        check_webhook(spec.webhook, settings)
    runtime = spec.runtime or settings.default_runtime
    check_targets(spec.targets, spec.precision, runtime, spec.builder)
    _check_sources(spec)
    foresee(spec, runtime)
    earlier_name = _earlier_name(spec.model, store)
    name = spec.name or earlier_name or spec.model_name
    check_name(name)
    if spec.baseline and spec.baseline != spec.promote:  # A pipeline's first run makes its own alias.
        _check_baseline(name, spec.baseline, store)
    return spec.model_copy(update={"name": name, "runtime": runtime})


def with_alias_resolved(
    spec: JobSpec, registry: Registry, check_name: Callable[[str], None], visible: Visible = bool
) -> JobSpec:
    """The job is built from what job://NAME@ALIAS names now, wherever the alias goes later."""
    name, alias, job = split_reference(spec.model.removeprefix(uris.JOB), None, None)
    check_name(name)
    model = registry.model(name, visible)
    return spec.model_copy(
        update={"model": uris.JOB + (model.resolve(alias) if alias else model.require(str(job)))}
    )


def reads_store(spec: JobSpec) -> bool:
    """Whether admitting it does."""
    return bool(spec.baseline) or spec.model.startswith(uris.JOB)


def _check_sources(spec: JobSpec) -> None:
    for uri in filter(None, [*spec.model_files.values(), spec.calib]):
        if uri.endswith("/") or (uri.startswith(uris.S3) and uri.count("/") == 2):
            raise SpecError("invalid_source", f"{uri} is a folder, where a file is needed; name the file")
    has_ranges = spec.data or spec.calib or spec.model.startswith(uris.JOB)
    if spec.exports_ranges and not has_ranges:
        raise SpecError("no_data", "exporting ranges needs calibration data; give data")


def _check_baseline(name: str, alias: str, store: Store) -> None:
    model = Registry(store).find(name)
    if alias not in (known := model.standing.named if model else {}):
        raise SpecError(
            "invalid_alias",
            f'baseline: "{name}" has no alias "{alias}" to compare with '
            f"(it has {', '.join(known) or 'none'}); correct it, or promote a job to it first",
        )


def _earlier_name(model: str, store: Store) -> str | None:
    if not model.startswith(uris.JOB):
        return None
    earlier = read_manifest(store, model.removeprefix(uris.JOB))
    if earlier is None:
        raise SpecError(
            "invalid_source",
            f"{model} has published nothing; check the id, wait until it ends, or give NAME@ALIAS",
        )
    return earlier.name
