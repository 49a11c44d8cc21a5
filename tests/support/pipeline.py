"""Run a job's real stages in the test's own process, in the order that the ledger would."""

import json
import shutil
import uuid
from pathlib import Path

import numpy as np
import pytest

from calibrant.errors import CalibrantError
from calibrant.jobs.steps import CONTROL_QUEUE, Outcome, Step, StepResult
from calibrant.manifest import Manifest
from calibrant.spec import JobSpec
from calibrant.store.folder import FolderStore
from calibrant.system.settings import Settings
from calibrant_workers.pipeline import driver
from calibrant_workers.pipeline.file_cache import FileCache
from calibrant_workers.pipeline.task import Task
from tests.support.models import write_model


def run_job(tmp_path, **spec):
    """Return the manifest and the folder of published files; raise the error of a stage that fails the job.

    Paths may be Path objects, and `model` a ModelProto. Jobs with the same `tmp_path` share a store.
    """
    return InProcessJob(tmp_path, **spec).finish()


def calibrate(tmp_path, model, *shards, method="max", **spec):
    """Run a job on shards that are given as dictionaries of arrays."""
    data = write_shards(tmp_path / f"data-{uuid.uuid4().hex[:8]}", *shards)
    return run_job(tmp_path, model=model, data=data, method=method, **spec)


def write_shards(folder, *shards):
    folder.mkdir(parents=True, exist_ok=True)
    for number, arrays in enumerate(shards):
        np.savez(folder / f"{number:03d}.npz", **arrays)
    return folder


def refusal(tmp_path, **spec):
    """Return the error with which planning refuses a job."""
    job = InProcessJob(tmp_path, **spec)
    with pytest.raises(CalibrantError) as raised:
        job.run_step(job.step)
    return raised.value


def read_ranges(folder):
    return json.loads((folder / "ranges.json").read_text())["tensors"]


class InProcessJob:
    def __init__(self, root, settings=None, **spec):
        self.root, self.id = root, uuid.uuid4().hex[:12]
        if not isinstance(spec["model"], str | Path):
            spec["model"] = write_model(spec["model"], root / "models" / self.id / "model.onnx")
        self.spec = JobSpec.model_validate(json.loads(json.dumps(spec, default=str)))
        self.settings = settings or Settings(
            home=root / "home", store_url=str(root / "store"), allow_local_paths=True, threads=1
        )
        self.store = FolderStore(root / "store")
        self.step = Step(stage="plan", queue=CONTROL_QUEUE)
        self.results = []
        self.attempt = 1
        self.stages = []
        self.steps = []  # Of the search.
        self.log = []

    def run(self, until=None):
        """Run to the end, or stop before the stage `until` and return the state that it would be given."""
        while self.step and self.step.stage != until:
            self.advance()
        return self.step and driver.read_state(self.task(), self.step, self.results)

    def advance(self):
        outcome = self.run_step(self.step, self.results)
        self.results = [self._run_parallel(step) for step in outcome.parallel]
        self.step = outcome.then

    def finish(self):
        self.run()
        folder = self.root / "store" / "jobs" / self.id
        return Manifest.model_validate_json((folder / "manifest.json").read_bytes()), folder

    def run_step(self, step, inputs=()):
        self.stages.append(step.stage)
        task = self.task()
        try:
            outcome = driver.run_step(task, step, list(inputs))
            return Outcome.model_validate_json(outcome.model_dump_json())
        finally:
            shutil.rmtree(task.scratch)

    def task(self):
        name = uuid.uuid4().hex
        scratch = self.root / "scratch" / self.id / name
        scratch.mkdir(parents=True)
        return Task(
            job=self.id,
            id=name,
            attempt=self.attempt,
            spec=self.spec,
            settings=self.settings,
            store=self.store,
            scratch=scratch,
            cache=FileCache(self.root / "cache"),
            progress=lambda share: None,
            log=self.log.append,
            on_step=lambda step, seconds: self.steps.extend(filter(None, [step])),
        )

    def _run_parallel(self, step):
        try:
            return StepResult(value=self.run_step(step).value)
        except CalibrantError as error:
            if not step.optional:
                raise
            return StepResult(error=error.problem)
