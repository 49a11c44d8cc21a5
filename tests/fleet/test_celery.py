"""Workers as Celery's own tools see them."""

import json
import subprocess
import sys
from contextlib import closing, suppress

import httpx

from calibrant.jobs.dispatch import WAKE_TASK, broker_queue, create_celery
from calibrant.system.liveness import workers_folder
from calibrant.system.tether import tethered
from tests.support.fleet import Fleet, environment_for, scripted
from tests.support.servers import free_port, wait_for

CELERY = [sys.executable, "-m", "celery", "-A", "calibrant_workers"]


def celery(fleet, *arguments):
    done = subprocess.run(
        [*CELERY, *arguments], env=environment_for(fleet.settings), capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def names(fleet):
    return {f"calibrant@{worker.id}" for worker in fleet.ledger.workers()}


def listeners(fleet):
    with fleet.ledger.database.connection() as redis:
        return sum(client["cmd"] == "brpop" for client in redis.client_list())


def test_ping_and_status_see_idle_and_busy_workers_and_shutdown_hands_work_back(fleet, gate):
    workers = fleet.start_workers(2)
    wait_for(lambda: listeners(fleet) == 2)
    job = fleet.submit(scripted(gate))
    gate.arrival()
    replies = celery(fleet, "inspect", "ping", "--json", "--timeout", "3")
    assert json.loads(replies) == {name: {"ok": "pong"} for name in names(fleet)}
    status = celery(fleet, "status", "--timeout", "3")
    assert [name for name in names(fleet) if f"{name}: OK" not in status] == []

    celery(fleet, "control", "shutdown", "--timeout", "3")
    assert [worker.wait(30) for worker in workers] == [0, 0]
    assert set(fleet.retries(job)) == {"handed_back"}


def test_it_is_the_celery_message_that_wakes_an_idle_worker(tmp_path, redis_url, monkeypatch):
    # With no reconciler and a lease this long, nothing else tells the worker of the job.
    with (
        Fleet(tmp_path, redis_url, lease_seconds=3600) as fleet,
        closing(create_celery(fleet.settings)) as app,
    ):
        fleet.start_workers()
        wait_for(lambda: listeners(fleet) == 1)
        # It looks for tasks when its checkup ends.
        wait_for(lambda: any(workers_folder(fleet.settings).glob("held-*/ready")))
        assert len(app.control.ping(timeout=1)) == 1
        monkeypatch.setattr(fleet.ledger.dispatcher, "top_up", lambda: None)
        job = fleet.submit(scripted())
        assert len(app.control.ping(timeout=1)) == 1  # Which leaves it a second in which to look.
        assert fleet.ledger.get(job).state == "queued"
        app.send_task(WAKE_TASK, queue=broker_queue("control"))
        assert fleet.wait(job).state == "succeeded"


def test_a_busy_worker_leaves_tokens_to_the_others(fleet, gate):
    fleet.start_workers()
    wait_for(lambda: listeners(fleet) == 1)
    fleet.submit(scripted(gate))
    gate.arrival()
    fleet.submit(scripted())
    with closing(create_celery(fleet.settings)) as app, fleet.ledger.database.connection() as redis:
        assert list(app.control.inspect(timeout=1).reserved().values()) == [[]]
        assert redis.llen(broker_queue("control")) == 1


def test_flower_shows_workers_and_their_tasks(fleet):
    port = free_port()
    command = tethered([*CELERY, "flower", "--address=127.0.0.1", f"--port={port}"])
    environment = environment_for(fleet.settings) | {"FLOWER_UNAUTHENTICATED_API": "true"}
    flower = fleet.enter_context(subprocess.Popen(command, env=environment, stderr=subprocess.DEVNULL))
    fleet.callback(flower.kill)

    def shown(path):
        with suppress(httpx.TransportError):
            return httpx.get(f"http://127.0.0.1:{port}/api/{path}", trust_env=False).json()
        return {}

    (worker,) = fleet.start_workers()
    (name,) = names(fleet)
    wait_for(lambda: shown("workers?status=true") == {name: True})

    def woken_for_a_job():
        """A worker that is announcing itself may find a job before that job's message reaches it."""
        fleet.run(scripted())
        return [task for task in shown("tasks").values() if "/0002-act" in str(task["result"])]

    task = wait_for(woken_for_a_job)[0]
    assert (task["worker"], task["state"]) == (name, "SUCCESS")
    worker.terminate()
    assert worker.wait(30) == 0
    wait_for(lambda: shown("workers?status=true").get(name) is False)
