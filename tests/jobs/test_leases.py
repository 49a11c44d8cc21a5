import random
import time

import pytest

from calibrant.jobs.leases import new_ticket
from calibrant.jobs.steps import Outcome, Step
from calibrant.record import Problem
from tests.support.desk import DONE, QUEUES, Desk, job_spec, worker_record
from tests.support.messages import lacks

CRASH = Problem(code="child_crashed", message="it died")
V100 = Step(stage="build", queue="build.v100", optional=True, label="v100", needs="a worker with a V100")
T4 = Step(stage="build", queue="calibrate", optional=True, label="t4")


def test_payloads_and_results_arrive_unchanged_and_in_order(desk):
    awkward = {
        "big": 2**63 + 1,
        "small": 5e-324,
        "endless": float("-inf"),
        "third": 1 / 3,
        "list": [],
        "map": {},
        "none": None,
        "é": "\0",
    }
    desk.fan_out([Step(stage="collect", queue="calibrate", payload=awkward | {"n": n}) for n in range(12)])
    leases = [desk.take() for _ in range(12)]
    for lease in reversed(leases):
        assert desk.take() is None
        desk.finish(lease, Outcome(value=lease.step.payload))
    assert [result.value for result in desk.take().inputs] == [awkward | {"n": n} for n in range(12)]


def test_repeating_a_call_whose_reply_was_lost_changes_nothing(desk):
    desk.fan_out(2)
    ticket = new_ticket()
    lease = desk.claim("w", QUEUES, ticket)
    assert desk.claim("w", QUEUES, ticket) == lease
    assert [desk.finish(lease, Outcome()), desk.finish(lease, Outcome())] == [True, False]
    assert desk.claim("w", QUEUES, ticket) is None
    assert desk.take().step.stage == "collect"
    assert desk.take() is None


def test_an_attempt_that_lost_its_lease_can_do_nothing(ledger, desk):
    job = desk.submit()
    stale = desk.take_and_vanish()
    assert desk.reconcile() == [[job, stale.task, "gone"]]

    def accepted():
        calls = [desk.heartbeat(stale), desk.finish(stale, DONE), desk.hand_back(stale)]
        return any([*calls, desk.fail(stale, CRASH), desk.retry(stale, CRASH, "crash")])

    assert not accepted()
    fresh = desk.take()
    assert not accepted()
    assert fresh.attempt == 2
    assert desk.finish(fresh, DONE)
    assert ledger.get(job).state == "succeeded"


def test_attempts_are_bounded_and_handing_back_is_free(ledger, desk):
    job = desk.submit()
    for _ in range(10):
        desk.hand_back(desk.take())
    for _ in range(ledger.settings.max_attempts):
        desk.retry(desk.take(), CRASH, "crash")
    error = ledger.get(job).error
    assert (error.code, lacks(error.message, "plan", "13 attempts", CRASH.message)) == ("child_crashed", [])

    job = desk.submit()
    while desk.take_and_vanish():
        desk.reconcile()
    error = ledger.get(job).error
    assert (error.code, lacks(error.message, "plan", "6 attempts", "gone")) == ("worker_lost", [])


def test_an_interrupted_task_pauses_before_its_next_attempt(ledger, desk):
    ledger.settings = ledger.settings.replace(retry_seconds=600)
    desk.submit()
    Desk(ledger).retry(desk.take(), CRASH, "interruption")
    desk.reconcile()
    assert desk.take() is None
    assert ledger.queues()[0].queued == 1


def test_a_failed_task_fails_its_job_unless_it_is_optional(ledger, desk):
    job = desk.fan_out(2)
    first, second = desk.take(), desk.take()
    desk.fail(first, CRASH)
    assert (ledger.get(job).state, ledger.get(job).error) == ("failed", CRASH)
    assert not desk.heartbeat(second)

    desk.fan_out([T4, T4])
    desk.fail(desk.take(), CRASH)
    desk.finish(desk.take(), Outcome(value={"built": True}))
    assert [(result.value, result.error) for result in desk.take().inputs] == [
        ({}, CRASH),
        ({"built": True}, None),
    ]


@pytest.mark.parametrize("steps", [[V100, T4], [T4, V100], [V100, V100]])
def test_with_fixed_queues_an_unservable_step_fails_alone_at_once(ledger, desk, steps):
    ledger.submit(job_spec(), only_queues=QUEUES)
    desk.finish(desk.take(), Outcome(parallel=steps, then=Step(stage="assemble", queue="control")))
    while (lease := desk.take()).parallel:
        desk.finish(lease, Outcome())
    assert [bool(result.error) for result in lease.inputs] == [step is V100 for step in steps]
    assert V100.needs in lease.inputs[steps.index(V100)].error.message


def test_at_the_deadline_late_targets_fail_alone_and_anything_else_fails_the_job(ledger, desk):
    desk.fan_out([T4, V100], deadline_seconds=0.001)
    desk.finish(desk.take(), Outcome())
    late = desk.submit(deadline_seconds=0.001)
    time.sleep(0.002)
    desk.reconcile()
    desk.reconcile()
    built, missed = desk.take().inputs
    assert built.error is None
    assert (missed.error.code, V100.needs in missed.error.message) == ("deadline_exceeded", True)
    assert (ledger.get(late).state, ledger.get(late).error.code) == ("failed", "deadline_exceeded")


def test_a_huge_job_does_not_starve_a_small_one_nor_the_other_way_round(desk):
    huge = desk.fan_out(500)
    for _ in range(100):
        desk.finish(desk.take(), Outcome())
    small = desk.fan_out(3)
    assert [desk.take().job for _ in range(7)] == [huge, small, huge, small, huge, small, huge]


def test_a_stream_of_one_task_jobs_does_not_starve_the_second_task_of_another(desk):
    pair, served = desk.fan_out(2), []
    for _ in range(6):
        desk.fan_out(1)
        served.append(desk.take(["calibrate"]).job)
    assert served.count(pair) == 2


def test_tokens_are_topped_up_to_one_a_worker_and_no_further(ledger, desk):
    def tokens():
        ledger.dispatcher.top_up()
        with ledger.database.connection() as redis:
            return redis.llen("calibrant:tokens:calibrate")

    desk.fan_out(50)
    assert tokens() == 0
    for name in "abc":
        desk.announce(worker_record(name))
    assert [tokens(), tokens()] == [3, 3]


def test_a_planning_task_learns_who_calibrates(desk):
    for worker in (worker_record("a"), worker_record("b", device="cuda"), worker_record("c", ["control"])):
        desk.announce(worker)
    desk.submit()
    assert desk.take().calibrators == ["cpu", "cuda"]


@pytest.mark.parametrize("seed", range(5))
def test_any_order_of_faults_ends_each_job_once_and_leaves_no_task(ledger, desk, seed):
    chance = random.Random(seed)
    jobs = [desk.submit() for _ in range(8)]
    leases = []

    def finish(lease):
        fan_out = Outcome(parallel=[T4, T4.model_copy(update={"optional": False})], then=T4)
        desk.finish(lease, fan_out if lease.step.stage == "plan" else DONE)

    faults = [desk.hand_back, lambda lease: desk.retry(lease, CRASH, "crash"), desk.heartbeat]
    while ledger.active_jobs():
        leases += filter(None, [chance.choice([desk.take, desk.take, desk.take_and_vanish])()])
        if leases:
            chance.choice([finish, finish, *faults])(chance.choice(leases))  # Often a stale one.
        if chance.random() < 0.3:
            desk.reconcile()
        if chance.random() < 0.01:
            ledger.cancel(chance.choice(jobs))
    assert [sum(event.final for event in ledger.events(job)) for job in jobs] == [1] * 8
    assert {(queue.queued, queue.running) for queue in ledger.queues()} == {(0, 0)}
    assert not [
        name for name in desk.stored_keys() if name.startswith(("task", "results", "ready", "leases"))
    ]
