"""A fleet follows Redis's primary, wherever and however it is reached."""

from contextlib import closing, suppress

import httpx
import pytest
import redis

from calibrant.errors import CalibrantError
from calibrant.jobs.connection import connection_class
from calibrant.jobs.dispatch import WAKE_TASK, create_celery
from calibrant.jobs.ledger import Ledger
from calibrant.system.settings import Settings
from tests.support.failover import RedisPair, Sentinel, command, make_certificate
from tests.support.fleet import Fleet, scripted
from tests.support.servers import RedisServer, free_port, wait_for

# With leases this long a worker never looks for itself, so only Celery can wake it.
BY_CELERY_ALONE = {"lease_seconds": 3600}


def start(folder, url, **settings):
    return Fleet(folder, url, allowed_sources=["s3://unused/"], **settings)


def run_over_http(fleet, server):
    request = {"json": scripted(tasks=2).model_dump(mode="json")}
    accepted = wait_for(lambda: httpx.post(f"{server.url}/v1/jobs", **request, timeout=30).json().get("id"))
    return fleet.wait(accepted).state


def answers_celery(fleet):
    with closing(create_celery(fleet.settings)) as app:
        # A worker is listed a moment before it listens, and a ping is sent only once.
        return len(wait_for(lambda: app.control.ping(timeout=2, limit=1)))


def test_all_leave_a_demoted_primary_behind_a_stable_address(tmp_path, gate):
    with RedisPair(tmp_path) as pair, start(tmp_path, pair.url) as fleet:
        server = fleet.start_server()
        fleet.start_workers(1, "--queues", "control")
        fleet.start_workers(1, "--queues", "calibrate")
        job = fleet.submit(scripted(gate))
        gate.arrival()
        pair.cut()
        pair.fail_over()
        gate.open()
        assert (fleet.wait(job).state, run_over_http(fleet, server)) == ("succeeded", "succeeded")
        assert httpx.get(f"{server.url}/readyz").status_code == 200

        def listening():
            return sum(each["cmd"] == "brpop" for each in command(pair.primary, "CLIENT LIST")) == 2

        wait_for(listening, what="both workers to listen to the new primary's broker")


def test_a_token_taken_just_before_a_failover_does_not_block_the_next(tmp_path):
    with RedisPair(tmp_path) as pair, closing(create_celery(Settings(redis_url=pair.url))) as app:
        app.send_task(WAKE_TASK, queue="tokens")
        with app.connection_for_read() as connection:
            channel = connection.default_channel
            channel.basic_qos(prefetch_count=1)
            token = channel.basic_get("tokens")
            pair.cut()
            pair.fail_over()
            with suppress(redis.ConnectionError):  # Celery only logs it.
                token.ack()
            assert channel.qos.can_consume()


def test_a_script_in_a_transaction_leaves_a_demoted_primary(tmp_path):
    with RedisPair(tmp_path) as pair:
        kind = connection_class(Settings(redis_url=pair.url))
        with redis.Redis.from_pool(redis.ConnectionPool(connection_class=kind, protocol=2)) as client:
            client.ping()
            pair.cut()
            pair.fail_over()
            with suppress(redis.ConnectionError):
                client.pipeline().eval("return redis.call('SET', 'a', 1)", 0).execute()
            assert client.role()[0] == b"master"


def test_a_reader_leaves_a_demoted_primary_that_is_no_longer_kept_up_to_date(tmp_path):
    with RedisPair(tmp_path) as pair, start(tmp_path, pair.url) as fleet:
        job = fleet.submit(scripted())
        pair.cut()
        pair.fail_over()
        command(pair.replica, "REPLICAOF", "127.0.0.1", free_port())
        with closing(Ledger(fleet.settings)) as other:
            other.cancel(job)
        assert fleet.wait(job).state == "cancelled"


def test_all_follow_sentinel_when_the_primary_dies(tmp_path, gate):
    with RedisPair(tmp_path) as pair:
        pair.wait_for_replica()
        with Sentinel(tmp_path / "sentinel", pair.primary) as sentinel:
            sentinel.secure()
            addresses = [f"127.0.0.1:{free_port()}", sentinel.address]
            reached = {"redis_sentinels": addresses, "redis_sentinel_password": sentinel.PASSWORD}
            with start(tmp_path, f"redis://{sentinel.NAME}/3", **reached) as fleet:
                server = fleet.start_server()
                fleet.start_workers()
                job = fleet.submit(scripted(gate))
                gate.arrival()
                pair.wait_for_replica()
                pair.primary.kill()
                gate.open()
                wait_for(lambda: httpx.get(f"{server.url}/readyz", timeout=30).is_success)
                assert (fleet.wait(job).state, run_over_http(fleet, server)) == ("succeeded", "succeeded")
                assert answers_celery(fleet) == 1


def test_tls_is_checked_against_the_given_authority(tmp_path):
    (certificate, key), port = make_certificate(tmp_path), free_port()
    options = ["--tls-port", port, "--tls-cert-file", certificate, "--tls-key-file", key]
    with RedisServer(tmp_path / "redis", [*options, "--tls-auth-clients", "no"]):
        url = f"rediss://127.0.0.1:{port}/1"
        with start(tmp_path, f"{url}?ssl_ca_certs={certificate}", **BY_CELERY_ALONE) as fleet:
            fleet.start_workers()
            assert (fleet.run(scripted()).state, answers_celery(fleet)) == ("succeeded", 1)
        with (
            closing(Ledger(Settings(redis_url=url))) as trusting_others,
            pytest.raises(CalibrantError, match="CERTIFICATE_VERIFY_FAILED"),
        ):
            trusting_others.ping()


@pytest.mark.parametrize("address", ["redis://127.0.0.1:{port}", "unix://{folder}/socket"])
def test_a_url_with_parameters_serves_the_ledger_and_celery_alike(tmp_path_factory, address):
    folder = tmp_path_factory.mktemp("url")
    query = "retry_on_timeout=true&db=2&health_check_interval=10&client_name=ours&protocol=3&socket_timeout=9"
    with RedisServer(folder / "redis", ["--unixsocket", folder / "socket"]) as redis:
        url = f"{address.format(port=redis.port, folder=folder)}?{query}"
        with start(folder, url, **BY_CELERY_ALONE) as fleet:
            fleet.start_workers()
            assert (fleet.run(scripted()).state, answers_celery(fleet)) == ("succeeded", 1)
        assert list(command(redis, "INFO", "keyspace")) == ["db2"]


@pytest.mark.parametrize(
    ("url", "words"),
    [("redis://127.0.0.1/0?colour=red", "colour"), ("sentinel://127.0.0.1", "CALIBRANT_REDIS_SENTINELS")],
)
def test_a_url_that_cannot_work_is_refused_at_once(url, words):
    with pytest.raises(CalibrantError, match=words):
        Ledger(Settings(redis_url=url))
