"""Reading a job's hashes in Redis back into a record."""

import json
from collections import defaultdict
from collections.abc import Container
from typing import Any

from calibrant.errors import CalibrantError
from calibrant.jobs.records import JOB_FORMAT, Job
from calibrant.jobs.steps import Activity
from calibrant.spec.defaults import with_defaults

Tallies = dict[str, dict[str, str]]


def is_readable(stored: dict[str, Any]) -> bool:
    return int(stored["fields"]["format"]) <= JOB_FORMAT


def parse_job(job_id: str, stored: dict[str, Any], served_queues: Container[str]) -> Job:
    fields = stored["fields"]
    if not is_readable(stored):
        raise CalibrantError(
            "newer_format", f"job {job_id} was stored by a newer Calibrant; upgrade this one"
        )
    tallies = group_tallies(stored["progress"] or {})
    stages = sorted(tallies["order"], key=lambda stage: int(tallies["order"][stage]))
    return Job.model_validate(
        {
            "id": job_id,
            "name": fields.get("name"),
            "state": fields["state"],
            "labels": json.loads(fields["labels"]),
            "submitted_by": fields.get("submitted_by"),
            "spec": with_defaults(json.loads(stored.get("spec", "null"))),
            "created_at": fields["created"],
            "started_at": fields.get("started"),
            "finished_at": fields.get("finished"),
            "deadline_at": fields["deadline"],
            "stage": fields.get("stage"),
            "progress": [row for stage in stages for row in _with_steps(stage, tallies, fields)],
            "waiting_for": [
                {"queue": queue, "needs": tallies["needs"][queue], "tasks": int(tasks)}
                for queue, tasks in sorted(tallies["ready"].items())
                if int(tasks) and queue not in served_queues and "only_queues" not in fields
            ],
            "error": json.loads(fields.get("error", "null")),
            "published": "published" in fields,
            "webhook": _delivery(fields),
            "promotion": json.loads(fields.get("promotion", "null")),
        }
    )


def group_tallies(fields: dict[str, str]) -> Tallies:
    """Group fields named "<measure> <subject>" by measure."""
    tallies: Tallies = defaultdict(dict)
    for field, value in fields.items():
        measure, _, subject = field.partition(" ")
        tallies[measure][subject] = value
    return tallies


def _with_steps(stage: str, tallies: Tallies, fields: dict[str, str]) -> list[dict[str, Any]]:
    """The stage's row, and after it one for each step that its tasks have of their own."""
    own, rows = _stage_progress(stage, tallies, fields), dict[str, dict[str, Any]]()
    for task, text in sorted(tallies["activity"].items()):
        if not task.startswith(f"{stage} "):
            continue
        activity, share = Activity.model_validate_json(text), float(tallies["running"].get(task, 0))
        for step in dict.fromkeys([*activity.seconds, activity.step]):
            if step:
                seconds = activity.seconds.get(step, 0)
                row = rows.setdefault(
                    step, {"stage": step, "state": "done", "done": 0, "total": 0, "seconds": 0}
                )
                row |= {"state": own["state"]} if step == activity.step else {}
                row["done"] += round(share, 3) if step == activity.step else 1
                row["total"] += 1
                row["seconds"] = round(row["seconds"] + seconds, 3)
                own["seconds"] = round(max(own["seconds"] - seconds, 0), 3)
        own["done"] = round(max(own["done"] - share, 0), 3)  # That share is a step's.
    return [own, *rows.values()]


def _stage_progress(stage: str, tallies: Tallies, fields: dict[str, str]) -> dict[str, Any]:
    total, done, failed = (int(tallies[measure].get(stage, 0)) for measure in ("total", "done", "failed"))
    running = [float(units) for task, units in tallies["running"].items() if task.startswith(f"{stage} ")]
    if running:
        state = "running"
    elif done + failed >= total:
        state = "failed" if failed and (not done or fields["stage"] == stage) else "done"
    elif "finished" in fields:
        state = "cancelled" if fields["state"] == "cancelled" else "failed"
    else:
        state = "queued" if "unannounced" in fields else "running"
    return {
        "stage": stage,
        "state": state,
        "done": round(done + sum(running), 3),
        "total": total,
        "failed": failed,
        "seconds": round(float(tallies["seconds"].get(stage, 0)), 3),
    }


def _delivery(fields: dict[str, str]) -> dict[str, Any] | None:
    if "webhook_state" not in fields:
        return None
    return {
        "state": fields["webhook_state"],
        "attempts": fields.get("webhook_attempts", 0),
        "error": fields.get("webhook_error") or None,
    }
