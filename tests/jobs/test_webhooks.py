import base64
import hashlib
import hmac
import json
import socket
import threading
from contextlib import closing
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from pydantic import SecretStr
from standardwebhooks import Webhook

from calibrant.embedded.local_job import local_job
from calibrant.errors import SpecError
from calibrant.jobs.ledger import Ledger
from calibrant.jobs.reconciler import Reconciler
from calibrant.jobs.webhooks import check_webhook
from calibrant.spec import JobSpec
from calibrant.store import open_store
from calibrant.system.settings import Settings
from tests.support.desk import job_spec
from tests.support.servers import wait_for


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        self.server.requests.append((self.path, self.headers, body))
        status = self.server.answers.pop(0)
        if status is not None:
            self.send_response(status)
            self.send_header("Location", "/elsewhere")
            self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture
def receiver():
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests = []
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def end_a_job(redis_url, tmp_path, receiver):
    """Cancel a job with a webhook, and return it once the delivery is settled."""

    def end(answers, **changes):
        receiver.answers = answers
        address = f"127.0.0.1:{receiver.server_port}"
        quick = {"lease_seconds": 0.1, "retry_seconds": 0.001, "webhook_attempts": 4}
        settings = Settings(redis_url=redis_url, webhook_hosts=[address], webhook_secret="shared", **quick)
        with closing(Ledger(settings.replace(**changes))) as ledger, Reconciler(ledger, open_store(tmp_path)):
            job = ledger.submit(job_spec(webhook=f"http://{address}/hook?key=hush", labels={"run": "7"}))[
                0
            ].id
            ledger.cancel(job)
            wait_for(lambda: ledger.get(job).webhook.state != "pending")
            return ledger.get(job), ledger.counters().webhooks

    return end


def test_a_signed_request_is_repeated_until_it_is_taken(end_a_job, receiver):
    job, counted = end_a_job([500, None, 204])
    assert (job.webhook.state, job.webhook.attempts, job.webhook.error) == ("delivered", 3, None)
    assert counted == {"retried": 2, "delivered": 1}
    assert len(receiver.requests) == 3
    for path, headers, body in receiver.requests:
        signed = f"{job.id}.{headers['webhook-timestamp']}.".encode() + body
        signature = base64.b64encode(hmac.new(b"shared", signed, hashlib.sha256).digest()).decode()
        assert (path, headers["webhook-id"], headers["webhook-signature"]) == (
            "/hook?key=hush",
            job.id,
            f"v1,{signature}",
        )
        data = json.loads(body)["data"]
        assert (data["id"], data["state"], data["labels"]) == (job.id, "cancelled", {"run": "7"})
        assert b"hush" not in body


def test_a_redirect_is_not_followed_and_attempts_are_bounded(end_a_job, receiver):
    job, _ = end_a_job([307] * 4)
    assert (job.webhook.state, "307" in job.webhook.error) == ("failed", True)
    assert [path for path, *_ in receiver.requests] == ["/hook?key=hush"] * 4


def test_a_host_that_is_no_longer_allowed_gets_nothing(end_a_job, receiver):
    job, _ = end_a_job([204], webhook_hosts=[])
    assert (job.webhook.state, receiver.requests) == ("failed", [])
    assert "CALIBRANT_WEBHOOK_HOSTS" in job.webhook.error


@pytest.mark.parametrize(
    ("url", "allowed"),
    [
        ("https://CI.invalid:9/a", True),
        ("https://ports.invalid/", True),
        ("https://a.b.team.invalid/", True),
        ("http://ports.invalid/", False),
        ("https://team.invalid/", False),
        ("https://otherteam.invalid/", False),
        ("https://ci.invalid.other.invalid/", False),
        ("https://ci.invalid@other.invalid/", False),
        ("ftp://ci.invalid/", False),
        ("https://ci.invalid:port/", False),
        ("ci.invalid", False),
    ],
)
def test_which_urls_an_allow_list_lets_through(url, allowed):
    settings = Settings(webhook_hosts="ci.invalid, ports.invalid:443, *.team.invalid", webhook_secret="s")
    if allowed:
        check_webhook(url, settings)
        settings = settings.replace(webhook_secret=None)
    with pytest.raises(SpecError) as refusal:
        check_webhook(url, settings)
    assert ("CALIBRANT_WEBHOOK_SECRET" in refusal.value.message) == allowed


def test_the_standards_own_library_verifies_a_request(end_a_job, receiver):
    secret = "whsec_" + base64.b64encode(bytes(range(200, 232))).decode()
    job, _ = end_a_job([204], webhook_secret=SecretStr(secret))
    ((_, headers, body),) = receiver.requests
    assert Webhook(secret).verify(body, dict(headers))["data"]["id"] == job.id


@pytest.fixture
def hooked(redis_url, receiver):
    receiver.answers = [204] * 9
    settings = Settings(redis_url=redis_url, webhook_hosts=["127.0.0.1"], webhook_secret="s", lease_seconds=1)
    with closing(Ledger(settings)) as ledger:
        yield ledger


def end_one(ledger, port):
    return ledger.cancel(ledger.submit(job_spec(webhook=f"http://127.0.0.1:{port}/"))[0].id).id


def test_a_receiver_that_never_answers_holds_up_no_other(hooked, receiver, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        stuck = [end_one(hooked, silent.getsockname()[1]) for _ in range(40)]
        job = end_one(hooked, receiver.server_port)
        with Reconciler(hooked, open_store(tmp_path)):
            wait_for(lambda: hooked.get(job).webhook.state == "delivered")
            assert {hooked.get(each).webhook.attempts for each in stuck} == {0}


def test_a_run_that_joins_a_fleet_leaves_its_webhooks_alone(hooked, receiver, tmp_path):
    job, store = end_one(hooked, receiver.server_port), str(tmp_path / "store")
    guest = Settings(home=tmp_path, redis_url=hooked.settings.redis_url, store_url=store, lease_seconds=0.1)
    open_store(store).write("m.onnx", b"")
    with local_job(JobSpec(model="store://m.onnx", deadline_seconds=1), guest, workers=0) as running:
        wait_for(lambda: running.get().ended)
    assert (hooked.get(job).webhook.state, hooked.get(job).webhook.attempts) == ("pending", 0)
    with Reconciler(hooked, open_store(store)):
        wait_for(lambda: hooked.get(job).webhook.state == "delivered")
