"""`calibrant run`: one job on the embedded stack."""

import argparse
from datetime import datetime
from pathlib import Path

from calibrant.artifacts.out_folder import check_out_folder
from calibrant.cli.job_options import add_job_options, spec_from_args
from calibrant.cli.local_workers import add_workers_option, require_worker_packages
from calibrant.cli.progress import follow
from calibrant.cli.summary import show_result
from calibrant.cli.terminal import say, warn
from calibrant.embedded.local_job import local_job
from calibrant.spec import JobSpec
from calibrant.spec.outlook import foresee
from calibrant.store.published import export_job
from calibrant.system.settings import Settings

_EXPLAINED_IN_LOG = {"internal_error", "child_crashed", "child_hung", "worker_lost"}


def configure(parser: argparse.ArgumentParser) -> None:
    add_job_options(parser)
    parser.add_argument("--out", type=Path, metavar="DIR", help="where to put the results (NAME-DATE-TIME)")
    add_workers_option(parser, least=1)


def run(args: argparse.Namespace) -> int:
    spec = spec_from_args(args)
    out = args.out or Path(f"{spec.model_name}-{datetime.now():%Y%m%d-%H%M%S}")
    return run_spec(spec, out, workers=args.workers, as_json=args.json)


def run_spec(spec: JobSpec, out: Path, *, workers: int = 1, as_json: bool = False) -> int:
    """Run a job with live progress, save its files, print its summary, and return the exit status."""
    require_worker_packages("run")
    out = out.expanduser()
    check_out_folder(out)
    with local_job(spec, Settings.load(), workers) as local:
        warn(foresee(spec, local.default_runtime))
        follow(local.get, local.events, poll_seconds=0.05)
        local.dismiss_workers()
        manifest = export_job(local.store, local.id, out, inputs=spec.local_paths)
        job = local.await_webhook()
    status = show_result(job, manifest, out, as_json=as_json)
    if job.webhook and job.webhook.state != "delivered":
        say(f"warning: the webhook was not delivered: {job.webhook.error or 'the receiver did not answer'}")
    errors = [job.error, *(engine.error for engine in (manifest.engines if manifest else []))]
    if any(error and error.code in _EXPLAINED_IN_LOG for error in errors):
        say(f"The workers' log is {local.log}")
    return status
