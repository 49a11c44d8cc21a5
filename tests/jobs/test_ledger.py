import hashlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import UTC, datetime, timedelta

import pytest

from calibrant.errors import CalibrantError, SpecError
from calibrant.jobs.ledger import Ledger
from calibrant.jobs.steps import Outcome, Step
from calibrant.record import Problem
from calibrant.sources.boundary import Boundary
from calibrant.system.settings import Settings
from tests.support.desk import DONE, Desk, job_spec, worker_record
from tests.support.servers import RedisServer


def code_of(call, *arguments, **options):
    with pytest.raises(CalibrantError) as caught:
        call(*arguments, **options)
    return caught.value.code


def test_a_job_reads_back_as_it_was_submitted(ledger):
    spec = job_spec(labels={"team": 'é "x" \\ /'}, data=["s3://data/a b/"], deadline_seconds=60)
    job, created = ledger.submit(spec)
    assert created
    assert (job.state, job.name, job.labels) == ("queued", "m", spec.labels)
    assert type(spec).model_validate(job.spec) == spec
    assert (job.deadline_at - job.created_at).total_seconds() == pytest.approx(60)
    assert abs(datetime.now(UTC) - job.created_at) < timedelta(seconds=30)


def test_one_key_makes_one_job_however_many_race_for_it(ledger):
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda _: ledger.submit(job_spec(), idempotency_key="k"), range(16)))
    assert len({job.id for job, _ in results}) == 1
    assert sum(created for _, created in results) == 1
    assert code_of(ledger.submit, job_spec(method="max"), idempotency_key="k") == "idempotency_conflict"


@pytest.mark.parametrize(
    ("stored_by", "asker", "is_limited", "is_repeated"),
    [
        ("search-ci", "search-ci", True, True),
        ("search-ci", "ada", False, False),
        ("ada", "search-ci", True, False),
        (None, "ada", False, True),
        (None, "search-ci", True, False),
    ],
)
def test_a_key_stored_without_an_owner_is_its_submitters(ledger, stored_by, asker, is_limited, is_repeated):
    first = ledger.submit(job_spec(), submitted_by=stored_by)[0].id
    with ledger.database.connection() as redis:
        redis.set(f"calibrant:idempotency:{hashlib.sha256(b'k').hexdigest()}", first)
    boundary = Boundary(token=asker, names=["m"]) if is_limited else None
    job, created = ledger.submit(job_spec(), submitted_by=asker, boundary=boundary, idempotency_key="k")
    assert (job.id == first, created) == (is_repeated, not is_repeated)


def test_submissions_are_found_past_the_first_page(ledger):
    for number in range(230):
        ledger.submit(job_spec(name="search-en" if number % 2 else "ads"), submitted_by=str(number))
    found = [int(each.submitted_by) for each in ledger.submissions(["search-*"])]
    assert found == list(range(229, 0, -2))


def test_the_limit_counts_unfinished_jobs_and_spares_a_repeated_request(ledger):
    with closing(Ledger(ledger.settings.replace(max_queued_jobs=1))) as small:
        job, _ = small.submit(job_spec(), idempotency_key="k")
        assert code_of(small.submit, job_spec()) == "queue_full"
        assert small.submit(job_spec(), idempotency_key="k")[0].id == job.id
        small.cancel(job.id)
        assert small.submit(job_spec())[1]


def test_lists_filter_and_page_newest_first(ledger, desk):
    jobs = [desk.submit(name=f"net-{n % 2}", labels={"third": str(n % 3), "all": "x"}) for n in range(12)]
    ledger.cancel(jobs[6])

    def ids(**filters):
        found, cursor = [], None
        while True:
            page = ledger.list_jobs(cursor=cursor, limit=2, **filters)
            found += [job.id for job in page.jobs]
            if (cursor := page.next_cursor) is None:
                return found[::-1]

    assert ids() == jobs
    assert ids(name="net-1") == ids(search="T-1") == jobs[1::2]
    assert ids(name="net-0", labels={"third": "0", "all": "x"}) == [jobs[0], jobs[6]]
    assert ids(name="net-0", labels={"third": "0"}, state="queued") == ids(search=jobs[0]) == [jobs[0]]
    assert ids(name="net") == ids(search="%") == []
    assert code_of(ledger.list_jobs, cursor="1e3") == "invalid_cursor"


@pytest.mark.parametrize("job", ["nope", "", "a:b", "\udc80", "\0"])
def test_an_unknown_job_is_not_found(ledger, job):
    assert {code_of(call, job) for call in (ledger.get, ledger.events, ledger.cancel)} == {"job_not_found"}


def test_progress_and_events_tell_the_way_of_a_job(ledger, desk):
    desk.announce(worker_record())
    job = desk.fan_out([Step(stage="collect", queue="calibrate", weight=10)] * 2)
    desk.finish(desk.take(), Outcome())
    second = desk.take()
    desk.heartbeat(second, 0.25, ["a line"])
    assert [(s.stage, s.state, s.done, s.total) for s in ledger.get(job).progress] == [
        ("plan", "done", 1, 1),
        ("collect", "running", 12.5, 20),
    ]
    desk.finish(second, Outcome())
    desk.finish(desk.take(), DONE)
    events = ledger.events(job)
    messages = ["queued", "running", "plan", "collect, as 2 tasks", "a line", "merge", "succeeded"]
    assert [event.message for event in events] == messages
    assert [event.final for event in events] == [False] * 6 + [True]
    assert ledger.events(job, after=5) == events[5:]
    assert ledger.events(job, after=7, wait=0.01) == []


def test_a_job_says_what_it_waits_for_until_such_a_worker_comes(ledger, desk):
    job = desk.fan_out([Step(stage="build", queue="build.tensorrt.sm70", needs="a worker with a V100")])
    assert [(wait.needs, wait.tasks) for wait in ledger.get(job).waiting_for] == [("a worker with a V100", 1)]
    event = ledger.events(job)[-1]
    assert (event.kind, "V100" in event.message) == ("waiting", True)
    worker = worker_record(queues=["build.tensorrt.sm70"])
    assert desk.announce(worker).ready_tasks == 1
    assert (ledger.get(job).waiting_for, ledger.workers()) == ([], [worker])
    desk.leave(worker)
    assert ledger.get(job).waiting_for
    assert ledger.workers() == []


def test_cancel_takes_every_task_away_but_cannot_stop_publishing(ledger, desk):
    job = desk.fan_out(3)
    lease = desk.take()
    assert ledger.cancel(job).state == ledger.cancel(job).state == "cancelled"
    assert not desk.heartbeat(lease)
    assert desk.take() is None
    assert {(queue.queued, queue.running) for queue in ledger.queues()} == {(0, 0)}

    job = desk.submit()
    desk.finish(desk.take(), Outcome(then=Step(stage="publish", queue="control")))
    lease = desk.take()
    assert code_of(ledger.cancel, job) == "job_publishing"
    desk.finish(lease, DONE)
    assert (ledger.cancel(job).state, ledger.get(job).published) == ("succeeded", True)


def test_the_autoscaler_sees_queued_plus_running_tasks(ledger, desk):
    desk.fan_out(3)
    desk.finish(desk.take(), Outcome())
    desk.take()
    assert [(queue.name, queue.queued, queue.running) for queue in ledger.queues()][1] == ("calibrate", 1, 1)
    with ledger.database.connection() as redis:
        assert redis.zcard("calibrant:queue:calibrate") == 2


def test_counters_add_up(ledger, desk):
    desk.fan_out(2)
    desk.retry(desk.take(), Problem(code="child_crashed", message=""), "crash")
    desk.fail(desk.take(), Problem(code="bad_data", message=""))
    desk.submit()
    counters = ledger.counters()
    assert (counters.jobs_submitted, counters.jobs_ended) == (2, {"failed": 1})
    assert (counters.jobs["queued"], counters.jobs["failed"]) == (1, 1)
    assert counters.tasks == {"plan": {"succeeded": 1}, "collect": {"retried": 1, "failed": 1}}
    assert counters.task_seconds["collect"] > 0


def test_deleting_a_job_leaves_nothing_of_it(ledger, desk):
    spec = job_spec(labels={"a": "b"}, webhook="http://unused.invalid/hook")
    job = ledger.submit(spec, idempotency_key="k")[0].id
    assert not ledger.delete(job)
    desk.finish(desk.take(), DONE)
    assert list(ledger.ended_before(datetime.now(UTC) - timedelta(minutes=1))) == []
    assert list(ledger.ended_before(datetime.now(UTC) + timedelta(minutes=1))) == [job]
    assert not ledger.delete(job), "its webhook has yet to be sent"
    ledger.database.run("record_delivery", job=job, state="delivered", attempts=1, pause=0)
    assert ledger.delete(job)
    left = [name for name in desk.stored_keys() if not name.startswith("ticket:")]
    assert left == ["counters", "due:sweeps", "queues", "running", "sequence", "turns"]


def test_a_redis_that_is_away_or_full_is_one_error(ledger, tmp_path):
    with closing(Ledger(Settings(redis_url=f"unix://:hunter2@{tmp_path}/absent"))) as absent:
        with pytest.raises(CalibrantError, match="Redis") as caught:
            absent.ping()
        assert "hunter2" not in caught.value.message
    with ledger.database.connection() as redis:
        redis.config_set("maxmemory", 1)
        try:
            assert code_of(ledger.submit, job_spec()) == code_of(ledger.ping) == "ledger_unavailable"
        finally:
            redis.config_set("maxmemory", 0)
    with pytest.raises(SpecError, match="CALIBRANT_REDIS_URL"):
        Ledger(Settings(redis_url="no-scheme"))


def test_a_password_needs_no_escaping(tmp_path):
    password = "p/@ss#:%41?"
    with RedisServer(tmp_path) as server, closing(Ledger(Settings(redis_url=server.url))) as ledger:
        with ledger.database.connection() as redis:
            redis.config_set("requirepass", password)
        with closing(Ledger(Settings(redis_url=server.url, redis_password=password))) as secured:
            Desk(secured).announce(worker_record())
            secured.submit(job_spec())
            with secured.database.connection() as redis:
                assert redis.llen("calibrant:tokens:control") == 1
