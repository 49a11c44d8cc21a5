"""Join a script's parts into a manifest for the real `publish`."""

from datetime import UTC, datetime

from calibrant.jobs.steps import CONTROL_QUEUE, Outcome, Step
from calibrant.manifest import Manifest, ManifestFile, QualityReport


def run(task):
    files = {f"part-{part.value['number']}.txt": part.value["file"] for part in task.inputs if not part.error}
    errors = [part.error for part in task.inputs if part.error]
    manifest = Manifest(
        job=task.job,
        name="scripted",
        state="partial" if errors else "succeeded",
        created_at=datetime.now(UTC).isoformat(),
        files=[ManifestFile(path=path, **file) for path, file in files.items()],
        engines=[],
        quality=QualityReport(precision="fp32", measured=False),
        warnings=errors,
        provenance={},
    )
    payload = {"manifest": task.save("manifest.json", manifest).model_dump(), "files": files}
    return Outcome(then=Step(stage="publish", queue=CONTROL_QUEUE, payload=payload))
